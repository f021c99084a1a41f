"""Blocks on a cluster. Each worker builds its blocks from the saved design, and caches them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marglik.design.cache import estimate_design_bytes
from marglik.design.saved import SavedDesign, UnusableDesignError, delete_if_damaged
from marglik.errors import MarglikError
from marglik.execution.cluster import map_on_cluster
from marglik.execution.context import get_execution_context
from marglik.execution.file_cache import FileDependentCache
from marglik.model.block import Block
from marglik.model.model import Model, get_model

# Estimates for the cache's size limit.
_OPEN_DESIGN_BYTES = 2**16  # the Python objects of a mapped design and its model
_DERIVED_COLUMN_COUNT = 4  # what a block adds to its columns: step kinds, step ranges and prepared data

_worker_cache = FileDependentCache()


@dataclass(frozen=True)
class RemoteBlocks:
    path: Path  # of the saved design
    construction: str
    subject_ranges: Sequence[tuple[int, int]]

    def map_blocks[Result](
        self, function: Callable[..., Result], args: tuple[Any, ...], block_args: Sequence[tuple[Any, ...]]
    ) -> list[Result]:
        """Return `function(block, *args, *block_args[i])` for each block i. `function` must be importable."""
        task = functools.partial(_call_on_block, self.path.name, self.construction, function, args)
        try:
            return map_on_cluster(task, list(zip(self.subject_ranges, block_args, strict=True)))
        except UnusableDesignError:
            # This process has mapped the same file, so the whole request is retried.
            delete_if_damaged(self.path)
            raise
        except FileNotFoundError:
            # If the design or its table was deleted, the retry rebuilds it or returns not_found.
            detail = "A worker cannot find the stored tables. Give it the same MARGLIK_DATA_DIR."
            raise UnusableDesignError(MarglikError("busy", detail)) from None


def _call_on_block[Result](
    file_name: str,
    construction: str,
    function: Callable[..., Result],
    args: tuple[Any, ...],
    item: tuple[tuple[int, int], tuple[Any, ...]],
) -> Result:
    subject_range, block_args = item
    path = get_execution_context().settings.data_dir / file_name

    def open_design() -> tuple[tuple[SavedDesign, Model], int]:
        saved = SavedDesign(path)
        return (saved, get_model(saved.outline, construction)), _OPEN_DESIGN_BYTES

    def build_block() -> tuple[Block, int]:
        saved, model = _worker_cache.get_or_build((file_name, construction), path, open_design)
        block = Block(model, saved.read_subjects(*subject_range))
        column_bytes = 8 * len(block.kinds) * (len(block.columns) + _DERIVED_COLUMN_COUNT)
        return block, estimate_design_bytes(block.design) + column_bytes

    block = _worker_cache.get_or_build((file_name, construction, subject_range), path, build_block)
    return function(block, *args, *block_args)
