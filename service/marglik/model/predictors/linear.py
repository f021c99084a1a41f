"""The linear predictor of a generalized linear mixed model."""

from collections.abc import Mapping, Sequence
from typing import override

import numpy as np

from marglik.design.design import Design
from marglik.model.effects.layout import EffectLayout
from marglik.model.links import Link, SymbolicPredictor
from marglik.model.parameter import Parameter
from marglik.model.predictors.base import Predictor
from marglik.numerics.symbolic import Expr


class LinearPredictor(Predictor):
    """link(E[Y | b]) = x'beta + offset + z'b"""

    is_linear = True
    can_be_undefined = False
    link: Link

    def __init__(self, name: str, coefficient_names: Sequence[str], link: Link) -> None:
        super().__init__(name, [Parameter(coefficient, "A fixed effect.") for coefficient in coefficient_names])
        self.link = link

    @override
    def build_value(self, layout: EffectLayout, centred: tuple[int, ...]) -> SymbolicPredictor:
        return SymbolicPredictor(self.link, self.build_fixed_part(), layout.build_random_part())

    def build_fixed_part(self) -> Expr:
        """Return the conditional predictor at zero effects."""
        return self.column

    @override
    def compute_columns(
        self, design: Design, coefficients: np.ndarray, inputs: Mapping[Expr, np.ndarray | float]
    ) -> dict[Expr, np.ndarray]:
        product = design.fixed.multiply(coefficients)
        return {self.column: product if design.offset is None else product + design.offset}
