"""Plot the population mean, the typical subject's mean and individual subjects' means along one covariate."""

from collections.abc import Mapping

from marglik.analysis.options import ParameterCovariance
from marglik.language.spec import ModelSpec
from marglik.plots.curves.figure import draw_curves
from marglik.plots.curves.panels import compute_curves
from marglik.plots.options import CurvesOptions
from marglik.tables.table import Table


def plot_curves(
    table: Table,
    spec: ModelSpec,
    parameters: Mapping[str, float],
    options: CurvesOptions,
    covariance: ParameterCovariance | None = None,
    confidence: float = 0.95,
) -> str:
    return draw_curves(compute_curves(table, spec, parameters, options, covariance, confidence), options, confidence)
