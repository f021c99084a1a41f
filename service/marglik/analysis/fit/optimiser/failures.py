"""The ways in which a local search ends without a maximum. A search from another start may succeed."""

import numpy as np


class SearchError(Exception):
    pass


class InfeasiblePointError(SearchError):
    """The objective has no value at a point. `__cause__` holds the reason."""


class InaccurateValueError(InfeasiblePointError):
    """The objective may have a value at a point, but could not compute it to the required accuracy."""


class NotConvergedError(SearchError):
    """The search stopped at a point that is not a maximum."""

    def __init__(self, next_step: np.ndarray, gradient: np.ndarray, iteration_count: int) -> None:
        super().__init__()
        self.next_step, self.iteration_count = next_step, iteration_count
        self.gradient_norm = float(np.linalg.norm(gradient))


class NoUniqueMaximumError(SearchError):
    """The objective has no unique finite maximum where the search went, so more iterations would not help."""


class DivergenceError(NoUniqueMaximumError):
    """The objective keeps increasing along the axes marked in `is_diverging`, beyond `point`."""

    def __init__(self, point: np.ndarray, is_diverging: np.ndarray) -> None:
        super().__init__()
        self.point, self.is_diverging = point, is_diverging


class RidgeError(NoUniqueMaximumError):
    """The objective is constant along a curve that changes the reported parameters marked in `is_undetermined`."""

    def __init__(self, is_undetermined: np.ndarray) -> None:
        super().__init__()
        self.is_undetermined = is_undetermined
