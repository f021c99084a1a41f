"""A GEE fit (Liang and Zeger 1986), from the table to the response's fields."""

from dataclasses import replace
from typing import Any

import numpy as np

from marglik.analysis import options
from marglik.analysis.cluster_leverage import build_leverage_finding, find_determined_coefficients
from marglik.analysis.clusters import build_count_fields, find_counted_rows, prepare_clustered_design
from marglik.analysis.estimates import SmallSampleCorrection, build_estimate_fields
from marglik.analysis.gee.autoregressive import Autoregressive
from marglik.analysis.gee.batches import ClusterBatch, build_cluster_batches
from marglik.analysis.gee.correlation import CorrelationStructure, Exchangeable, Independence
from marglik.analysis.gee.equations import solve_estimating_equations
from marglik.analysis.gee.fixed_formula import remove_random_terms
from marglik.analysis.gee.mean_model import MeanModel
from marglik.analysis.gee.sandwich import compute_robust_covariance
from marglik.analysis.gee.satterthwaite import require_cr2_size
from marglik.analysis.gee.unstructured import Unstructured
from marglik.design.design import Design
from marglik.errors import Finding, MarglikError
from marglik.execution.context import get_execution_context
from marglik.language.spec import ModelSpec
from marglik.model.families import FAMILIES
from marglik.tables.table import Table

_FAMILY_NAMES = tuple(name for name, family in FAMILIES.items() if family.variance_function)
# A common rule of thumb for when the sandwich estimator with normal quantiles needs no small-sample correction.
MIN_ASYMPTOTIC_CLUSTER_COUNT = 40
# GEE holds the design's matrix, a transformed copy, and several copies of its largest cluster.
_MATRIX_COPIES = 8
_TIME_INDEXED_CORRELATIONS = {"ar1": Autoregressive, "unstructured": Unstructured}


def fit_gee(
    table: Table,
    spec: ModelSpec,
    *,
    working_correlation: options.WorkingCorrelation,
    time: str | None,
    variance_estimator: options.VarianceEstimator,
    confidence: float,
) -> dict[str, Any]:
    if working_correlation in _TIME_INDEXED_CORRELATIONS and time is None:
        raise MarglikError(
            "invalid_request", f"{working_correlation} needs `time`, the column of each row's time.", "/time"
        )
    if spec.family not in _FAMILY_NAMES:
        detail = f"GEE takes the family {' or '.join(_FAMILY_NAMES)}, not {spec.family}; /v1/fit takes other models."
        raise MarglikError("unsupported_model", detail, "/model/family")
    design = prepare_clustered_design(table, spec, "GEE")
    _require_size(design, variance_estimator)
    is_used, count_fields = find_counted_rows(design), build_count_fields(design)
    if working_correlation in _TIME_INDEXED_CORRELATIONS and time is not None:
        times = _read_times(table, design, time)
        has_time = ~np.isnan(times)
        count_fields = build_count_fields(design, has_time)
        batches = [
            _sort_by_time(batch, times, design, time) for batch in build_cluster_batches(design, is_used & has_time)
        ]
    else:
        batches = build_cluster_batches(design, is_used)
    model = MeanModel(design, batches)

    findings = []
    correlation: CorrelationStructure = Independence()
    if all(batch.rows.shape[1] == 1 for batch in batches):
        detail = "Every cluster has one row, so no correlation was estimated. Check the grouping column."
        findings.append(Finding("one_row_per_subject", detail))
    elif working_correlation in _TIME_INDEXED_CORRELATIONS:
        correlation = _TIME_INDEXED_CORRELATIONS[working_correlation](batches, times)
    elif working_correlation == "exchangeable":
        correlation = Exchangeable()

    solution = solve_estimating_equations(model, correlation)
    robust = compute_robust_covariance(model, correlation, solution, variance_estimator)
    determined = _find_determined_coefficient_names(design, batches) if robust.unit_leverage_clusters else []
    if determined:
        findings.append(build_leverage_finding(determined, robust.unit_leverage_clusters))
    correction = None
    if robust.satterthwaite is not None:
        correction = SmallSampleCorrection(
            robust.satterthwaite.compute_degrees_of_freedom(design.fixed_names, determined)
        )
    fields = build_estimate_fields(
        design.fixed_names,
        solution.coefficients @ model.basis,
        robust.covariance,
        confidence,
        correction=correction,
        scales=dict.fromkeys(determined, "none"),
    )
    fields["parameters"] |= model.estimate_family_parameters(solution.scale)
    return {
        **fields,
        "estimand": "population_averaged",
        "working_correlation": working_correlation,
        "variance_estimator": variance_estimator,
        **correlation.get_response_fields(),
        "scale": solution.scale,
        **count_fields,
        "model": _serialise_marginal_model(design.spec),
        "findings": findings + correlation.get_findings() + _build_cluster_count_findings(model, variance_estimator),
    }


def _require_size(design: Design, estimator: options.VarianceEstimator) -> None:
    """Raise `too_large` before the factors with many levels, which are stored as codes, are expanded to columns."""
    column_count = design.fixed.width - len(design.fixed.dense_columns)
    limit = get_execution_context().settings.max_design_cells // _MATRIX_COPIES
    if (cell_count := column_count * len(design.y)) > limit:
        detail = (
            f"GEE would expand the factors to {column_count:,} columns of {len(design.y):,} rows, which is "
            f"{cell_count:,} cells; the limit is {limit:,}. Merge levels, or raise MARGLIK_MAX_DESIGN_CELLS."
        )
        raise MarglikError("too_large", detail, "/model/formula")
    if estimator == "cr2":
        require_cr2_size(design.fixed.width)


def _find_determined_coefficient_names(design: Design, batches: list[ClusterBatch]) -> list[str]:
    """Return the names of the coefficients that one cluster determines."""
    rows = np.concatenate([batch.rows.ravel() for batch in batches])
    clusters = np.concatenate([batch.subjects.repeat(batch.rows.shape[1]) for batch in batches])
    is_determined, _ = find_determined_coefficients(design.x.take(rows, axis=1), clusters)
    return [design.fixed_names[index] for index in np.flatnonzero(is_determined)]


def _read_times(table: Table, design: Design, column: str) -> np.ndarray:
    """Return each row's time. It is NaN where the cell is missing and `model.missing` is "drop"."""
    times = table.read_numbers(column)[design.rows - 1]
    is_invalid = np.isinf(times) if design.spec.missing == "drop" else ~np.isfinite(times)
    if is_invalid.any():
        raise MarglikError(
            "invalid_data",
            f"Column '{column}' has no finite time in row {design.rows[is_invalid].min()}. Fill it in, or set "
            'model.missing to "drop" to skip rows with an empty cell.',
            "/time",
        )
    return times


def _sort_by_time(batch: ClusterBatch, times: np.ndarray, design: Design, column: str) -> ClusterBatch:
    rows = np.take_along_axis(batch.rows, times[batch.rows].argsort(kind="stable"), axis=1)
    if (ties := np.argwhere(np.diff(times[rows]) == 0)).size:
        cluster, position = ties[0]
        first, second = design.rows[rows[cluster, position : position + 2]]
        raise MarglikError(
            "invalid_data",
            f"Subject '{design.groupings[0].labels[batch.subjects[cluster]]}' has the same '{column}' in row "
            f"{first} and row {second}. Give each its own time, or choose the exchangeable correlation.",
            "/time",
        )
    return replace(batch, rows=rows)


def _serialise_marginal_model(spec: ModelSpec) -> dict[str, Any]:
    changes = {"formula": remove_random_terms(spec.formula), "random_effects": None}
    return spec.model_copy(update=changes).model_dump(exclude_none=True)


def _build_cluster_count_findings(model: MeanModel, estimator: options.VarianceEstimator) -> list[Finding]:
    findings = []
    if estimator != "cr2" and model.cluster_count < MIN_ASYMPTOTIC_CLUSTER_COUNT:
        detail = (
            f"With {model.cluster_count:g} clusters, normal intervals can be too narrow. The variance_estimator "
            "cr2 corrects for that."
        )
        findings.append(Finding("few_clusters", detail))
    return findings
