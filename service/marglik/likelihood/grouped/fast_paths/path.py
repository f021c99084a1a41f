"""The interface of a fast path."""

from collections.abc import Callable
from dataclasses import dataclass

from marglik.likelihood.block_problem import BlockProblem, BlockSolution
from marglik.likelihood.grouped.fast_paths.features import SupportedFeatures


@dataclass(frozen=True, eq=False)
class FastPath:
    """An algorithm that gives the general path's result sooner, for models that have only `supported_features`."""

    name: str
    supported_features: SupportedFeatures
    # Returns None for a problem that it declines: for its random terms, size, parameter values, tolerance or order.
    solve: Callable[[BlockProblem], BlockSolution | None]
