"""Dense rules for the log of an integral. Each compares two grids and checks its tails.

An integrand returns its log values and their errors, so that one integral can be another's integrand.
"""

import numpy as np
from scipy import optimize, special

EPSILON = np.finfo(float).eps
LOG_TAIL_CUTOFF = 40  # exp(-40) is below the spacing of doubles


def _build_clenshaw_curtis(n):
    angles, degrees = np.linspace(np.pi, 0, n + 1), np.arange(n + 1)
    moments = np.zeros(n + 1)
    moments[::2] = 1 / (1 - degrees[::2] ** 2)
    return (1 + np.cos(angles)) / 2, np.linalg.solve(np.cos(np.outer(degrees, angles)), moments)


_NODES, _FINE = _build_clenshaw_curtis(32)
_COARSE = _build_clenshaw_curtis(16)[1]


def bracket_mass(log_f, n, radius):
    """Return the edges of two panels that hold all the mass of each of `n` unimodal integrands."""
    owners, low, high = np.arange(n), np.full(n, -float(radius)), np.full(n, float(radius))
    active = owners
    for _ in range(40):
        points = np.linspace(low[active], high[active], 13, axis=1)
        values = log_f(active, points)[0]
        inside = values >= values.max(axis=1, keepdims=True) - LOG_TAIL_CUTOFF - 5
        first = np.maximum(inside.argmax(axis=1) - 1, 0)
        last = np.minimum(13 - inside[:, ::-1].argmax(axis=1), 12)
        low[active], high[active] = (points[np.arange(len(active)), end] for end in (first, last))
        if not len(active := active[(last - first < 9) & (high[active] - low[active] > 1e-12)]):
            break
    return np.linspace(low, high, 3, axis=1)


def _bound_hidden_peak(values):
    """Return a heuristic upper bound on a maximum between each panel's nodes."""
    left, middle, right = values[:, :-2], values[:, 1:-1], values[:, 2:]
    drop = middle - np.minimum(left, right)
    is_unresolved = (middle >= np.maximum(left, right)) & (drop > 1) & (drop < np.inf)
    return np.where(is_unresolved, middle + 2 * drop, -np.inf).max(axis=1)


@np.errstate(all="ignore")
def integrate_panels(log_f, edges, target):
    """Integrate over each row of `edges`, halving panels until the Clenshaw-Curtis rules of 33 and 17 nodes agree.

    A second mode is found if it exceeds the first one's tail at any node.
    `log_f(owners, points)` takes a row of points for each owner, an index into `edges`.
    """
    n = len(edges)
    new_panels = np.repeat(np.arange(n), edges.shape[1] - 1), edges[:, :-1].ravel(), np.diff(edges).ravel()
    table, ends = np.empty((8, 0)), None
    for halvings in range(50):
        owner, low, width = new_panels
        values, errors = log_f(owner, low[:, None] + width[:, None] * _NODES)
        if ends is None:
            ends = values.reshape(n, -1)[:, [0, -1]].max(axis=1)
        peak = np.maximum(values.max(axis=1), -1e300)
        terms = np.exp(values - peak[:, None]) * width[:, None]
        mass, rounding = terms @ _FINE, np.where(terms > 0, terms * errors, 0) @ _FINE
        # The nodes are rounded too, which matters where a peak is narrow relative to its distance from 0.
        rounding += EPSILON * np.abs(low) / width * np.abs(np.diff(terms)).sum(axis=1)
        difference = np.abs(mass - terms[:, ::2] @ _COARSE)
        table = np.hstack([table, [owner, low, width, peak, mass, difference, rounding, _bound_hidden_peak(values)]])

        owner, (low, width, peak), max_log_value = table[0].astype(int), table[1:4], np.full(n, -np.inf)
        np.maximum.at(max_log_value, owner, peak)
        mass, difference, rounding = table[4:7] * np.exp(peak - max_log_value[owner])
        total = np.bincount(owner, mass, n)
        split = (difference > target * total[owner] + rounding) | (table[7] > max_log_value[owner] - LOG_TAIL_CUTOFF)
        split &= (width > 1e-13) & (np.bincount(owner)[owner] < 1000)
        if not split.any() or halvings == 49:
            break
        half = width[split] / 2
        new_panels = np.tile(owner[split], 2), np.concatenate([low[split], low[split] + half]), np.tile(half, 2)
        table = table[:, ~split]
    error = (
        np.bincount(owner, difference + rounding, n) + np.exp(ends - max_log_value) * np.ptp(edges, axis=1)
    ) / total
    return max_log_value + np.log(total), np.where(error < 1, error, 1.0)


def compute_curvature(f, point, axes):
    """Return minus the Hessian of a vectorised function along the columns of `axes`, by differences."""
    plus, minus = axes.T[:, None] + axes.T, axes.T[:, None] - axes.T
    return (f(point + minus) + f(point - minus) - f(point + plus) - f(point - plus)) / 4


@np.errstate(all="ignore")
def find_mode_and_axes(f, d):
    """Return the mode of a concave function, and axes along which its curvature is about 1."""
    steps = 1e-6 * np.vstack([np.zeros(d), np.eye(d), -np.eye(d)])

    def objective(u):
        values = np.arcsinh(-f(u + steps))  # compresses the exponential growth of exp(eta)
        return values[0], (values[1 : d + 1] - values[d + 1 :]) / 2e-6

    mode = optimize.minimize(objective, np.zeros(d), jac=True, method="BFGS").x
    curvatures, directions = np.linalg.eigh(np.nan_to_num(compute_curvature(f, mode, 1e-4 * np.eye(d)) / 1e-8))
    return mode, directions / np.sqrt(np.maximum(curvatures, 1))


@np.errstate(all="ignore")
def integrate_box(log_f, centre, axes, target, max_points):
    """Apply the trapezoid rule on successively finer grids, in a box that grows until its faces are negligible."""
    d, log_tail_cutoff = len(centre), 6 - np.log(target)
    low, high, n, previous_value = np.full(d, -9.0), np.full(d, 9.0), 21, np.inf
    for _ in range(40):
        lines = np.linspace(low, high, n, axis=1)
        values, errors = log_f(centre + np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1) @ axes.T)
        inside = values > values.max() - log_tail_cutoff
        reached = np.array([inside.any(axis=tuple(set(range(d)) - {axis})) for axis in range(d)])
        step, span = (high - low) / (n - 1), high - low
        if reached[:, [0, -1]].any():
            low, high, previous_value = low - reached[:, 0] * span / 2, high + reached[:, -1] * span / 2, np.inf
            continue
        value = special.logsumexp(values) + np.log(step).sum() + np.linalg.slogdet(axes)[1]
        rounding = np.average(errors[inside], weights=np.exp(values[inside] - values.max()))
        difference, previous_value, n = abs(value - previous_value), value, int(1.4 * n)
        if difference < target + rounding or n**d > max_points:
            return value, difference + rounding
        low = low + step * (reached.argmax(axis=1) - 1.5)
        high = high - step * (reached[:, ::-1].argmax(axis=1) - 1.5)
    return np.nan, np.inf
