"""Least squares for a nonlinear mean without its random effects, from many starts at once.

It is cheap enough to survey the parameter space, and its minima are starts for the likelihood. The constants are
heuristics: they need only locate a basin, and `benchmarks.local_maxima` checks that they do.
"""

from dataclasses import replace

import numpy as np

from marglik.design.design import Design
from marglik.model.block import Block
from marglik.model.model import get_model
from marglik.numerics.recurrence import Recurrence
from marglik.quadrature.integrand import make_node_symbol
from marglik.quadrature.pointwise import PointwiseEvaluator

_SAMPLE_ROWS, _SAMPLE_STEPS, _MAX_SUBJECT_STEPS = 300, 800, 5000
_MAX_ITERATIONS = 60
_DIFFERENCE_STEP = 1e-6  # relative
_CONVERGED_STEP, _MERGE_DISTANCE = 1e-4, 0.02  # relative
_INITIAL_DAMPING, _MIN_DAMPING, _MAX_DAMPING = 0.01, 1e-12, 1e6
_DAMPING_DIVISOR, _DAMPING_FACTOR = 5, 10  # after a step that decreases the sum of squares, and one that does not
_MIN_SENSITIVITY = 1e-6  # of the mean to a parameter, relative to the residuals; below it the mean is flat
_MIN_EIGENVALUE = 1e-10  # of the Jacobian's correlations; below it the parameters drift together towards a limit
_MIN_SHRINK_RATIO = 0.3
_NORM_RANGE = (1e-150, 1e150)  # the squares of these are finite and positive


class PooledCurve:
    """The typical subject's mean on a sample of the rows. Parameter sets are the rows of a matrix."""

    def __init__(self, design: Design, internal: np.ndarray) -> None:
        model = get_model(design, "conditional")
        block, fixed = (
            Block(model, design),
            model.parameter_space.internal_symbols[model.parameter_space.sections.fixed],
        )
        integrand = block.build_integrand(block.build_inputs(internal, design.build_zero_effects()))
        to_nodes = {parameter: make_node_symbol(index) for index, parameter in enumerate(fixed)}
        recurrence = block.build_output_recurrence(outputs=[model.family.build_mean(model.build_mean())])
        self._recurrence = Recurrence(tuple(step.substitute_symbols(to_nodes) for step in recurrence.steps))
        steps, self._lengths = _sample_steps(block)
        inputs = {key: v[steps] if isinstance(v, np.ndarray) else v for key, v in integrand.inputs.items()}
        self._integrand = replace(integrand, width=len(fixed), kinds=integrand.kinds[steps], inputs=inputs)
        rows = np.arange(len(design.y))[block.step_rows][steps]
        weights = design.row_weights[rows]
        self._is_scored = np.isin(steps, np.arange(len(integrand.kinds))[block.scored_steps]) & (weights > 0)
        self.rows = rows[self._is_scored]  # indices into the design
        self.y = design.y[self.rows] / (1 if design.trials is None else design.trials[self.rows].clip(min=1))

    def compute_means(self, parameter_sets: np.ndarray) -> np.ndarray:
        count, single = len(parameter_sets), self._integrand
        ends = np.cumsum(np.tile(self._lengths, count))
        starts = np.r_[0, ends[:-1]]
        inputs = {key: np.tile(v, count) if isinstance(v, np.ndarray) else v for key, v in single.inputs.items()}
        rows = np.column_stack([starts, ends, starts])
        tiled = replace(single, kinds=np.tile(single.kinds, count), rows=rows, inputs=inputs)
        outputs = PointwiseEvaluator(tiled, self._recurrence).compute_outputs(
            np.repeat(parameter_sets, len(self._lengths), axis=0)
        )
        return outputs[0].reshape(count, -1)[:, self._is_scored]

    def compute_squared_errors(self, parameter_sets: np.ndarray) -> np.ndarray:
        """Return each set's residual sum of squares: infinite where its mean is undefined."""
        with np.errstate(all="ignore"):
            return np.nan_to_num(
                ((self.compute_means(parameter_sets) - self.y) ** 2).sum(axis=1), nan=np.inf, posinf=np.inf
            )

    @np.errstate(all="ignore")
    def minimise(
        self, starts: np.ndarray, is_free: np.ndarray, scales: np.ndarray, keeps_sign: np.ndarray | bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return where each start ends, and whether it converged there.

        Levenberg-Marquardt: (J'J + damping diag(J'J)) step = J'r (Marquardt 1963). No step changes a parameter by
        more than twice its magnitude plus its scale, which keeps the search out of regions where the mean is flat.
        An entry of `starts` under `keeps_sign` shrinks by at most a constant factor a step, so it cannot cross a pole
        at 0, as an Emax curve's midpoint would.
        """
        keeps_sign = np.broadcast_to(keeps_sign, starts.shape)
        points, errors = starts.copy(), self.compute_squared_errors(starts)
        damping, converged = np.full(len(points), _INITIAL_DAMPING), np.zeros(len(points), bool)
        directions = np.vstack([np.zeros(len(is_free)), np.eye(len(is_free))[is_free]])
        leaders = indices = np.arange(len(points))
        for _ in range(_MAX_ITERATIONS if is_free.any() else 0):
            # A search that comes close to a better one would end where that does, so it stops and takes its result.
            distances = (np.abs(points[:, None] - points) / (np.abs(points) + scales)).max(axis=2)
            is_close = (distances < _MERGE_DISTANCE) & (errors < errors[:, None]) & (leaders == indices)
            is_close &= (points[:, None] == points)[..., ~is_free].all(axis=2)
            leaders = np.where(is_close.any(axis=1) & (leaders == indices), is_close.argmax(axis=1), leaders)
            is_active = (leaders == indices) & ~converged & (damping < _MAX_DAMPING) & np.isfinite(errors)
            if not len(active := np.flatnonzero(is_active)):
                break
            sizes = np.abs(points[active]) + scales
            perturbed = points[active, None] + _DIFFERENCE_STEP * sizes[:, None] * directions
            means = self.compute_means(perturbed.reshape(-1, len(is_free))).reshape(*perturbed.shape[:2], -1)
            jacobians = np.nan_to_num((means[:, 1:] - means[:, :1]) / _DIFFERENCE_STEP, posinf=0, neginf=0)
            norms = np.linalg.norm(jacobians, axis=2).clip(*_NORM_RANGE)
            jacobians /= norms[..., None]
            correlations = jacobians @ jacobians.mT
            matrices = correlations + damping[active, None, None] * np.eye(is_free.sum())
            steps = np.linalg.solve(matrices, jacobians @ (self.y - means[:, 0])[..., None])[..., 0] / norms
            lengths = np.abs(steps).max(axis=1)
            trials = points[active] + sizes * (steps / (lengths[:, None] / 2).clip(min=1) @ directions[1:])
            is_clipped = keeps_sign[active] & (trials / points[active] < _MIN_SHRINK_RATIO)
            trials = np.where(is_clipped, _MIN_SHRINK_RATIO * points[active], trials)
            trial_errors = self.compute_squared_errors(trials)
            is_improved = trial_errors < errors[active]
            is_sensitive = (norms > _MIN_SENSITIVITY * np.sqrt(errors[active, None])).all(axis=1)
            is_sensitive &= np.linalg.eigvalsh(correlations)[:, 0] > _MIN_EIGENVALUE
            converged[active] = (lengths < _CONVERGED_STEP) & (damping[active] < 1) & is_sensitive
            points[active[is_improved]], errors[active[is_improved]] = trials[is_improved], trial_errors[is_improved]
            updated = np.where(is_improved, damping[active] / _DAMPING_DIVISOR, damping[active] * _DAMPING_FACTOR)
            damping[active] = updated.clip(min=_MIN_DAMPING)
        while (leaders != leaders[leaders]).any():
            leaders = leaders[leaders]
        return points[leaders], converged[leaders]


def _sample_steps(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps of a sample, and the lengths of its sequences: whole subjects under dosing, else one of rows."""
    rng, step_count = np.random.default_rng(0), len(block.kinds)
    if not block.model.predictor.has_dynamics:
        steps = np.sort(rng.choice(step_count, min(step_count, _SAMPLE_ROWS), replace=False))
        return steps, np.array([len(steps)])
    order = rng.permutation(len(block.step_starts) - 1)
    lengths = np.diff(block.step_starts)[order].clip(max=_MAX_SUBJECT_STEPS)
    row_counts = block.design.count_observations()[order]
    is_kept = (np.cumsum(row_counts) - row_counts < _SAMPLE_ROWS) & (np.cumsum(lengths) - lengths < _SAMPLE_STEPS)
    sequences = [
        first + np.arange(n) for first, n in zip(block.step_starts[order[is_kept]], lengths[is_kept], strict=True)
    ]
    return np.concatenate(sequences), lengths[is_kept]
