"""The marginal moments of rows, and the checks that they are finite and accurate."""

from dataclasses import dataclass, fields

import numpy as np

from marglik.errors import MarglikError


@dataclass(frozen=True)
class RowMoments:
    mean: np.ndarray  # E[Y]
    transformed_mean: np.ndarray  # E[Y] on its MeanScale
    typical: np.ndarray  # E[Y | b = 0]
    variance: np.ndarray
    error: np.ndarray  # the absolute error of `mean`
    probabilities: np.ndarray  # (categories, rows); zero categories unless the response is ordinal

    @staticmethod
    def allocate(row_count: int, category_count: int) -> RowMoments:
        return RowMoments(*np.empty((5, row_count)), np.empty((category_count, row_count)))  # type: ignore[call-arg]

    def set_rows(self, rows: slice, moments: RowMoments) -> None:
        for field in fields(self):
            getattr(self, field.name)[..., rows] = getattr(moments, field.name)


def require_finite(quantity: str, values: np.ndarray, row_numbers: np.ndarray) -> None:
    if not np.isfinite(values).all():
        row = row_numbers[~np.isfinite(values).reshape(-1, len(row_numbers)).all(axis=0)].min()
        detail = (
            f"The {quantity} in row {row} is undefined or exceeds the largest float. Check the parameters and that row."
        )
        raise MarglikError("invalid_parameters", detail, "/parameters")


def require_tolerance(quantity: str, relative_errors: np.ndarray, tolerance: float, row_numbers: np.ndarray) -> None:
    if (failed := ~(relative_errors <= tolerance)).any():
        max_error, row = relative_errors[failed].max(), row_numbers[failed].min()
        outcome = f"the estimated error is {max_error:.2g}" if max_error < 1 else "no error bound was reached"
        detail = f"The relative tolerance {tolerance:g} was not met for the {quantity} in row {row}: {outcome}."
        raise MarglikError("tolerance_not_met", detail, "/integration/tolerance")
