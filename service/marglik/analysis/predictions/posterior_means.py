"""Posterior predictive means: E[Y | history] = E[mu(b) p(history | b)] / E[p(history | b)].

The numerator is the likelihood of a synthetic subject: the history's rows, then the row to predict.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from marglik.analysis.predictions.batches import map_synthetic_subjects
from marglik.design.design import Design
from marglik.design.dosing.timeline import count_additional_doses
from marglik.design.matrix import DesignMatrix
from marglik.model import residual_correlation
from marglik.model.model import Model, get_model
from marglik.moments.conditional import has_additive_mean, has_link_mean
from marglik.moments.correlated_residuals import regress_residuals
from marglik.moments.linear.rows import build_shift
from marglik.moments.row_moments import require_tolerance
from marglik.moments.synthetic.signed_parts import SMOOTHING_SCALE, build_log_parts, has_nonnegative_mean
from marglik.moments.synthetic.subjects import LAST_TARGET, ORDINARY_ROW, RowSegments
from marglik.moments.synthetic.terms import (
    RESIDUAL_WEIGHT_COLUMN,
    WEIGHTED_RESIDUALS,
    ExpectationOptions,
    ExpectationTerm,
    SyntheticBlock,
    build_target_predictor,
)
from marglik.numerics import symbolic as sym
from marglik.numerics.ranges import expand_ranges
from marglik.numerics.symbolic import ZERO, Expr, symbol
from marglik.quadrature.adaptive import Visitor
from marglik.quadrature.averages import ExpectationAccumulator
from marglik.quadrature.expectations.tabulation import evaluate_tabulated
from marglik.quadrature.integrand import Integrand, Shape

_EXPLAINED_COLUMN = "`explained"  # the fraction of the row's residual variance that the history's residuals explain
# Heuristic: the nodes must extend this much further, in log density, to average an unbounded mean over a heavy tail.
_HEAVY_TAIL_MARGIN = 60.0
# Heuristic: each integral costs a pass over the history, so long histories gain most from sharing a table.
_MIN_TABULATED_HISTORY_ROWS = 257
# Fractions of the tolerance for a table: its integrals get 1/8, of which a numerator takes half. Interpolation may
# raise the error to 1/2, and the denominator takes the other half.
_TABLE_NODE_FRACTION, _TABLE_FRACTION = 1 / 8, 1 / 2


@dataclass(frozen=True)
class PosteriorMeans:
    history: Design
    parameters: Mapping[str, float]
    log_likelihoods: np.ndarray  # of each subject's history
    options: ExpectationOptions

    @functools.cached_property
    def model(self) -> Model:
        return get_model(self.history)

    def integrate_means(
        self,
        subjects: np.ndarray,
        build_targets: Callable[[slice], RowSegments],
        step_counts: np.ndarray,
        smoothing_scales: np.ndarray,
    ) -> np.ndarray:
        """Integrate each target row separately. build_targets(batch) returns those rows with their dependencies."""
        history = self.history
        group_codes = [grouping.get_codes() for grouping in history.groupings[1:]]

        def build_segments(batch: slice) -> Sequence[RowSegments]:
            indices, rows = expand_ranges(history.starts[subjects[batch]], history.starts[subjects[batch] + 1])
            is_scored = np.ones(len(rows), bool) if history.scored is None else history.scored[rows]
            roles = np.full(len(rows), ORDINARY_ROW)
            observed = RowSegments(history, rows, indices, roles, is_scored, [codes[rows] for codes in group_codes])
            targets = build_targets(batch)
            return self._add_regression_columns(observed, targets) if self.model.correlation else [observed, targets]

        def integrate_block(block: SyntheticBlock, indices: np.ndarray) -> list[np.ndarray]:
            internal = block.model.read_parameters(self.parameters).internal
            inputs = block.add_subject_columns(
                block.build_inputs(internal), {SMOOTHING_SCALE: smoothing_scales[indices]}
            )
            return [_integrate_block(block, inputs, self.log_likelihoods[subjects[indices]])]

        step_counts = step_counts + np.add.reduceat(1 + count_additional_doses(history), history.starts[:-1])[subjects]
        return map_synthetic_subjects(step_counts, build_segments, integrate_block, self.options, self.model)[0]

    def find_tabulated_subjects(self) -> np.ndarray:
        """Return the subjects with long histories, if a row's mean depends only on its subject and its predictor."""
        model = self.model
        has_one_intercept = len(model.distributions) == 1 and build_shift(model).is_row_invariant
        is_supported = model.predictor.is_linear and has_one_intercept and not model.correlation
        is_supported = is_supported and (has_additive_mean(model) or has_nonnegative_mean(model))
        return np.flatnonzero((np.diff(self.history.starts) >= _MIN_TABULATED_HISTORY_ROWS) & is_supported)

    def interpolate_means(self, subject: int, eta: np.ndarray, row_number: int) -> np.ndarray:
        """Return a tabulated subject's means at these values of x'beta + offset. Errors name `row_number`."""
        history = self.history.slice_subjects(subject, subject + 1)
        history = replace(history, offset=np.zeros(len(history.y)) if history.offset is None else history.offset)
        tolerance = self.options.tolerance or self.model.default_tolerance
        node_tolerance = tolerance * _TABLE_NODE_FRACTION
        options = replace(self.options, tolerance=node_tolerance)
        posterior = PosteriorMeans(history, self.parameters, self.log_likelihoods[[subject]], options)

        def compute_means(offsets: np.ndarray) -> np.ndarray:
            design, count = _build_offset_design(history, offsets, row_number), len(offsets)

            def build_targets(batch: slice) -> RowSegments:
                rows = np.arange(count)[batch]
                roles, is_scored = np.full(len(rows), LAST_TARGET), np.ones(len(rows), bool)
                return RowSegments(design, rows, rows - rows[0], roles, is_scored, [])

            subjects, step_counts = np.zeros(count, np.int64), np.ones(count, np.int64)
            return posterior.integrate_means(subjects, build_targets, step_counts, np.ones(count))

        def compute_log_means(offsets: np.ndarray) -> np.ndarray:
            with np.errstate(divide="ignore"):
                return np.array([np.log(compute_means(offsets)), np.full(len(offsets), node_tolerance / 2)])

        if has_additive_mean(self.model):
            return eta + compute_means(np.zeros(1))
        table = evaluate_tabulated(compute_log_means, eta, lambda logs: np.full_like(logs, tolerance * _TABLE_FRACTION))
        return np.exp(table[0])

    def _add_regression_columns(self, observed: RowSegments, targets: RowSegments) -> list[RowSegments]:
        """Add the columns that regress each target's residual on the observed residuals."""
        correlation = self.model.read_parameters(self.parameters).inputs[residual_correlation.PARAMETER.symbol]
        lags, weights, is_scored = None, np.zeros(len(observed.rows)), observed.is_scored
        if observed.design.time is not None and targets.design.time is not None:
            target_times = targets.design.time[targets.rows[targets.roles == LAST_TARGET]]
            lags = (observed.design.time[observed.rows] - target_times[observed.subjects])[is_scored]
        weights[is_scored], explained = regress_residuals(correlation, observed.subjects[is_scored], lags)
        return [
            replace(rows, extra_columns={RESIDUAL_WEIGHT_COLUMN: column, _EXPLAINED_COLUMN: explained[rows.subjects]})
            for rows, column in ((observed, weights), (targets, np.zeros(len(targets.rows))))
        ]


def _build_offset_design(template: Design, offsets: np.ndarray, row_number: int) -> Design:
    """Return a design with x = 0, whose linear predictors therefore equal `offsets`."""
    count, (grouping,) = len(offsets), template.groupings
    return replace(
        template,
        groupings=(replace(grouping, z=np.ones((1, count))),),
        rows=np.full(count, row_number),
        fixed=DesignMatrix.from_dense(np.zeros((template.fixed.width, count))),
        y=np.ones(count),
        offset=offsets,
        trials=None,
        censoring=None,
    )


def _integrate_block(
    block: SyntheticBlock, inputs: dict[Expr, np.ndarray | float], log_likelihoods: np.ndarray
) -> np.ndarray:
    model, family, predictor = block.model, block.model.family, build_target_predictor(block.model)
    mean, is_correlated = family.build_mean(predictor), bool(model.correlation)
    if is_correlated and (residual := family.normal_residual):
        mean = residual.build_mean_given_residual(predictor, WEIGHTED_RESIDUALS, symbol("column", _EXPLAINED_COLUMN))

    if has_additive_mean(model):
        # A mean that is linear in the effects adds no features to the integrand, so the history's nodes suffice.
        integrand = block.build_term_integrand(ExpectationTerm(ZERO, shape=Shape.QUADRATIC), inputs)
        visitor = ExpectationAccumulator(integrand, block.build_target_output_recurrence(mean))
        is_heavy_tailed = any(layer.is_heavy_tailed for layer in block.layers)
        _integrate_numerator(block, integrand, visitor, _HEAVY_TAIL_MARGIN * is_heavy_tailed)
        return visitor.outputs[0, block.last_steps]

    if not has_nonnegative_mean(model) or (is_correlated and family.mean_range[0] < 0):
        terms = [ExpectationTerm(log_part) for log_part in build_log_parts(mean)]
    elif model.predictor.is_linear and has_link_mean(family):
        log_mean = sym.log(mean) if is_correlated else predictor.log_mean + family.mean_shift
        terms = [ExpectationTerm(log_mean, shape=Shape.QUADRATIC if family.link.name == "log" else Shape.CONCAVE)]
    else:
        terms = [ExpectationTerm(sym.log(sym.maximum(mean, 0)))]
    log_numerators = [_integrate_numerator(block, block.build_term_integrand(term, inputs)) for term in terms]
    with np.errstate(over="ignore"):
        parts = np.exp(log_numerators - log_likelihoods)
    return parts[0] - sum(parts[1:])


def _integrate_numerator(
    block: SyntheticBlock, integrand: Integrand, visitor: Visitor | None = None, tail_margin: float = 0.0
) -> np.ndarray:
    tolerance = block.tolerance / 2  # the denominator takes the other half
    integrals = block.integrate_subjects(integrand, np.full(len(block.row_numbers), tolerance), visitor, tail_margin)
    assert integrals.errors is not None
    errors = np.where(integrals.converged, 0, integrals.errors)
    require_tolerance("mean given the history", errors, tolerance, block.row_numbers)
    return integrals.values
