"""The range of a mean, and a transformation of it to the real line, on which confidence intervals are symmetric."""

import functools
from dataclasses import dataclass

import numpy as np

from marglik.model.links import Link
from marglik.model.marginalized.location import apply_link_to_log_tail
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import differentiate_by
from marglik.numerics.symbolic import Expr, symbol

TRANSFORMED_MEAN = symbol("column", "marginal", "transformed mean")


@dataclass(frozen=True)
class MeanScale:
    """mean = lower_bound + width * h(transformed mean), where h is the inverse link."""

    link: Link
    lower_bound: float = 0.0
    width: float = 1.0

    @property
    def is_bounded(self) -> bool:
        return self.link.name not in ("identity", "log")

    def compute_mean(self, transformed: np.ndarray) -> np.ndarray:
        mean = self.lower_bound + self.width * self.link.inverse(TRANSFORMED_MEAN)
        return evaluate_expressions([mean], {TRANSFORMED_MEAN: transformed})[0]

    def compute_slope(self, transformed: np.ndarray) -> np.ndarray:
        """Return d mean / d transformed."""
        slope = build_inverse_link_slope(self.link)
        return self.width * evaluate_expressions([slope], {TRANSFORMED_MEAN: transformed})[0]

    def compute_fractions(self, transformed: np.ndarray) -> np.ndarray:
        """Return the row h and, if bounded, the row 1 - h. Averaging both preserves precision near either bound."""
        complement = [sym.exp(self.link.log_complement(TRANSFORMED_MEAN))] * self.is_bounded
        return evaluate_expressions([self.link.inverse(TRANSFORMED_MEAN), *complement], {TRANSFORMED_MEAN: transformed})

    def transform_fractions(self, fractions: np.ndarray) -> np.ndarray:
        """Invert `compute_fractions`."""
        if not self.is_bounded:
            return evaluate_expressions([self.link.forward(TRANSFORMED_MEAN)], {TRANSFORMED_MEAN: fractions[0]})[0]
        with np.errstate(divide="ignore"):
            return apply_link_to_log_tail(self.link, np.log(fractions.min(axis=0)), fractions[1] < fractions[0])


@functools.cache
def build_inverse_link_slope(link: Link) -> Expr:
    """Return h'(TRANSFORMED_MEAN), with 0 in place of the NaN at an infinite argument."""
    slope = differentiate_by(link.inverse(TRANSFORMED_MEAN), TRANSFORMED_MEAN)
    return sym.where(sym.equal(slope, slope), slope, 0)
