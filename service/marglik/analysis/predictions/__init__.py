"""Population-averaged and subject-specific predictions, with their confidence intervals."""

from marglik.analysis.predictions.analysis import compute_predictions

__all__ = ["compute_predictions"]
