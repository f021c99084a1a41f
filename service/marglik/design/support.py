"""The set of values that a response can take, which determines how it is read from a table."""

import math
from dataclasses import dataclass

import numpy as np

_MAX_EXACT_INTEGER = 2**53  # in double precision


@dataclass(frozen=True, kw_only=True)
class Support:
    """The integers from `minimum` to `maximum` if `is_discrete`, and otherwise the open interval between them."""

    description: str  # completes "A <family> response is ..."
    minimum: float = -math.inf
    maximum: float = math.inf
    is_discrete: bool = False
    # The response counts successes: cbind(successes, failures), or one trial given as 0 or 1 or as two levels.
    # The bounds and the family's mean are then those of one trial.
    has_trials: bool = False
    # The response is a factor, coded from 0. The thresholds between its levels replace the intercept.
    has_ordered_categories: bool = False
    allows_censoring: bool = False  # a response may also be a censoring limit, or be truncated

    @property
    def is_real_line(self) -> bool:
        return self.minimum == -math.inf and self.maximum == math.inf

    def contains(self, y: np.ndarray) -> np.ndarray:
        if self.is_discrete:
            return (y >= self.minimum) & (y <= self.maximum) & (y == np.floor(y))
        return (y > self.minimum) & (y < self.maximum)


REAL_LINE = Support(description="a finite number")
POSITIVE_REALS = Support(description="above 0", minimum=0)
UNIT_INTERVAL = Support(description="strictly between 0 and 1", minimum=0, maximum=1)
COUNTS = Support(description="a whole number from 0 to 2^53", minimum=0, maximum=_MAX_EXACT_INTEGER, is_discrete=True)
SUCCESSES = Support(
    description="0 or 1. List two other values in `levels`, or give counts as cbind(successes, failures)",
    minimum=0,
    maximum=1,
    is_discrete=True,
    has_trials=True,
)
ORDERED_CATEGORIES = Support(description="an ordered level", minimum=0, is_discrete=True, has_ordered_categories=True)
