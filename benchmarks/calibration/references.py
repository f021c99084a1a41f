"""A subject's log-likelihood and a bound on its error, by dense grids."""

from dataclasses import replace

import numpy as np
from scipy import special
from scipy.optimize.elementwise import find_root

from benchmarks.calibration import densities, grids
from benchmarks.calibration.densities import LOG_ROOT_2PI, log_gamma
from benchmarks.calibration.grids import EPSILON

_NORMAL_EDGES = np.array([-12, -7, -5, -3.6, -2.7, -2, -1.3, -0.6, 0.1, 0.7, 1.4, 2.1, 2.8, 3.7, 5, 7, 12])
_HEAVY_EDGES = np.concatenate([[-300, -150, -70, -30, -18], _NORMAL_EDGES, [18, 30, 70, 150, 300]])
# In asinh(u): nodes about 0.001 apart out to 200 standard deviations, and 0.01 apart out to 1e13.
_DENSE_EDGES = np.unique(np.concatenate([_HEAVY_EDGES, np.linspace(-6, 6, 385), np.linspace(-30, 30, 161)]).round(9))
_MAX_CELLS = 2e7  # rows times nodes of one box


def compute_reference(subject, target=1e-12):
    """Return the log-likelihood and its error bound. Grids are refined until two differ by at most `target`."""
    with np.errstate(all="ignore"):
        value, error = _integrate_subject(subject, compute_conditional_predictor(subject), target)
    return float(value), float(error + 2 * EPSILON * abs(value))


def compute_log_conditional(subject, eta):
    """Return the log density of all the rows, and its rounding error."""
    arguments = subject.model, subject.parameters, subject.columns
    terms = densities.compute_log_densities(*arguments, eta)
    rounding = np.finfo(eta.dtype).eps * densities.estimate_cancellation(*arguments) + EPSILON * np.abs(terms).sum(
        axis=-1
    )
    return terms.sum(axis=-1).astype(float), rounding.astype(float)


def compute_predictor(subject, fixed, effects):
    """Return the rows' predictor for each vector of effects. A nonlinear mean ignores `fixed`."""
    if subject.mean is None:
        return fixed + effects @ subject.build_effect_design().T
    selected = {term: subject.parameters[term] + effects[..., [t]] for t, term in enumerate(subject.terms)}
    mean = subject.mean.function(subject.parameters | selected, subject.columns["time"])
    return {"identity": np.positive, "log": np.log, "logit": special.logit}[subject.model["link"]](mean)


def is_concave(subject):
    model = subject.model
    is_non_concave = model["family"] in ("beta", "beta_binomial", "negative_binomial_1")
    is_non_concave |= (model["family"], model["link"]) == ("gaussian", "log")
    return not (is_non_concave or subject.mean or "cv(residual)" in subject.parameters)


def _integrate_subject(subject, fixed, target):
    if subject.construction == "conditional":
        return compute_log_conditional(subject, fixed)
    if subject.construction == "observation" or "factor" in subject.columns:
        labels = subject.columns.get("factor", np.arange(subject.n_rows))
        parts = [
            (_reduce_to_one_effect(subject.select_rows(labels == k)), fixed[labels == k]) for k in np.unique(labels)
        ]
        return np.sum([_integrate_subject(*integrate_component, target) for integrate_component in parts], axis=0)
    if "points" not in subject.effect_distribution:
        return _integrate_continuous_effects(subject, fixed, target)
    values, errors = np.transpose(
        [
            _integrate_continuous_effects(*_shift_subject(subject, fixed, point), target)
            for point in subject.effect_distribution["points"]
        ]
    )
    values += np.log(subject.effect_distribution["probabilities"])
    return special.logsumexp(values), special.softmax(values) @ errors


def _shift_subject(subject, fixed, point):
    if subject.mean is None:
        return subject, fixed + subject.build_effect_design() @ point
    return subject.with_parameters(
        {term: subject.parameters[term] + b for term, b in zip(subject.terms, point, strict=True)}
    ), fixed


def _reduce_to_one_effect(subject):
    """Rewrite rows whose z are proportional as rows with one normal effect."""
    if subject.construction == "observation":
        return replace(subject, construction="subject")
    z, covariance = subject.build_effect_design(), subject.build_covariance()
    loadings = z @ covariance @ z[0] / np.sqrt(z[0] @ covariance @ z[0])
    columns = {name: cells for name, cells in subject.columns.items() if name != "factor"}
    return replace(subject, columns=columns | {"loading": loadings}, terms=("loading",)).with_parameters(
        {"sd(loading|id)": 1}
    )


def _integrate_continuous_effects(subject, fixed, target):
    """Integrate over every effect except the points of a discrete distribution or a mixture."""
    if "visit" in subject.columns:
        return _integrate_nested_effects(subject, fixed.astype(float), target)
    if subject.effect_distribution["distribution"] == "discrete":
        return compute_log_conditional(subject, compute_predictor(subject, fixed, np.zeros(len(subject.terms))))
    if len(subject.terms) > 1:
        return _integrate_joint_effects(subject, fixed.astype(float), target)
    large = subject.model["family"] not in ("binomial", "ordinal") or "failures" in subject.columns
    number = np.longdouble if large and not subject.mean else float
    fixed = fixed.astype(number)

    def log_f(_, b):
        return compute_log_conditional(subject, compute_predictor(subject, fixed, b[..., None].astype(number)))

    transform, edges, has_concave_prior = _build_scalar_distribution(subject)
    if subject.needs_dense_reference:
        edges, has_concave_prior = _DENSE_EDGES, False
    return np.ravel(
        _integrate_scalar_effect((transform, edges, has_concave_prior), log_f, 1, target, is_concave(subject))
    )


def _build_normal_distribution(sd):
    return lambda u: (sd * u, -u * u / 2 - float(LOG_ROOT_2PI)), _NORMAL_EDGES, True


def _build_scalar_distribution(subject):
    """Return the map u -> (effect, log density of u), panel edges in asinh(u), and whether u is log-concave."""
    kind, long = subject.effect_distribution["distribution"], np.longdouble
    named = {name.split("(")[0]: long(value) for name, value in subject.parameters.items() if "|id)" in name}
    if kind == "student_t":
        df = named["df"]
        constant = log_gamma((df + 1) / 2) - log_gamma(df / 2) - np.log(df / 2) / 2 - LOG_ROOT_2PI
        scale, df, constant = float(named["scale"]), float(df), float(constant)
        return lambda u: (scale * u, constant - (df + 1) / 2 * np.log1p(u * u / df)), _HEAVY_EDGES, False
    if kind == "gamma":
        shape, rate = named["shape"], named.get("rate", named["shape"])

        def log_of_gamma(u):
            scaled = np.log(shape) + u / np.sqrt(shape)
            log_density = shape * scaled - np.exp(scaled) - log_gamma(shape) - np.log(shape) / 2
            return (scaled - np.log(rate)).astype(float), log_density.astype(float)

        return log_of_gamma, _NORMAL_EDGES, True
    return _build_normal_distribution(np.sqrt(subject.build_covariance()[0, 0]))


def _integrate_scalar_effect(distribution, log_f, n, target, concave):
    """Return log E[f(b)] for n functions of one effect."""
    transform, edges, has_concave_prior = distribution

    def integrand(owners, t):
        effect, log_prior = transform(np.sinh(t))
        values, errors = log_f(owners, effect)
        values = values + log_prior + np.log(np.cosh(t))
        return np.where(values < np.inf, values, -np.inf), errors + EPSILON * np.abs(log_prior)

    unimodal = concave and has_concave_prior
    edges = grids.bracket_mass(integrand, n, edges[-1]) if unimodal else np.tile(edges, (n, 1))
    return grids.integrate_panels(integrand, edges, target)


def _integrate_inner_effect(log_f, outer_effect, distribution, target, concave):
    """For each of the outer values, return log E[f(outer value, b)]."""
    flat = outer_effect.ravel()
    result = _integrate_scalar_effect(
        distribution, lambda owners, b: log_f(flat[owners, None], b), len(flat), target, concave
    )
    return np.reshape(result, (2, *outer_effect.shape))


def _integrate_nested_effects(subject, fixed, target):
    visit, concave = subject.columns["visit"], is_concave(subject)
    distribution = _build_normal_distribution(subject.parameters["sd(1|id:visit)"])

    def integrate_visit(rows, outer_effect):
        selected = subject.select_rows(rows)
        return _integrate_inner_effect(
            lambda a, b: compute_log_conditional(selected, fixed[rows] + (a + b)[..., None]),
            outer_effect,
            distribution,
            target,
            concave,
        )

    def log_f(_, outer_effect):
        return sum(integrate_visit(visit == label, outer_effect) for label in np.unique(visit))

    if subject.effect_distribution["distribution"] == "discrete":
        return log_f(None, np.zeros(1)).ravel()
    return np.ravel(_integrate_scalar_effect(_build_scalar_distribution(subject), log_f, 1, target, concave))


def _integrate_joint_effects(subject, fixed, target):
    """Integrate two or three normal effects on a box or, if that does not converge, as an iterated integral."""
    covariance, concave = subject.build_covariance(), is_concave(subject)
    variances, directions = np.linalg.eigh(covariance)
    is_nonzero = variances > 1e-14 * variances.max()
    # A triangular factor leaves the first effect, which may have kinks, to the outer integral alone.
    factor = (
        np.linalg.cholesky(covariance)
        if is_nonzero.all()
        else directions[:, is_nonzero] * np.sqrt(variances[is_nonzero])
    )
    d = factor.shape[1]

    def evaluate_conditional(u):
        flat = u.reshape(-1, d)
        chunks = np.array_split(flat, 1 + len(flat) * subject.n_rows // 100_000)
        result = [
            compute_log_conditional(subject, compute_predictor(subject, fixed, chunk @ factor.T)) for chunk in chunks
        ]
        return np.concatenate(result, axis=1).reshape(2, *u.shape[:-1])

    def log_f(u):
        values, errors = evaluate_conditional(u)
        return values - (u * u).sum(axis=-1) / 2 - d * float(LOG_ROOT_2PI), errors

    if d == 1:
        return np.ravel(
            _integrate_scalar_effect(
                _build_normal_distribution(1), lambda _, u: evaluate_conditional(u[..., None]), 1, target, concave
            )
        )
    if subject.mean is None or d > 2:
        frame = grids.find_mode_and_axes(lambda u: log_f(u)[0], d) if concave else (np.zeros(d), np.eye(d))
        max_points = 20_000 if concave and d == 2 else _MAX_CELLS / subject.n_rows / (10 if d == 2 else 1)
        value, error = grids.integrate_box(log_f, *frame, target, max_points)
        if d > 2 or error < 10 * target + 100 * EPSILON * abs(value) < np.inf:
            return value, error

    def integrate_inner(_, first):
        return _integrate_inner_effect(
            lambda *u: evaluate_conditional(np.stack(np.broadcast_arrays(*u), axis=-1)),
            first,
            _build_normal_distribution(1),
            target,
            concave,
        )

    return np.ravel(_integrate_scalar_effect(_build_normal_distribution(1), integrate_inner, 1, target, concave))


@np.errstate(all="ignore")
def compute_conditional_predictor(subject):
    """Return the predictor at zero effects. In a marginalized model, it gives each row the mean h(x' beta)."""
    if subject.mean:
        return np.zeros(subject.n_rows)
    fixed, link, distribution = subject.compute_fixed_predictor(), subject.model["link"], subject.effect_distribution
    if not subject.model.get("marginalized"):
        return fixed
    z, eta = subject.build_effect_design(), fixed.astype(float)
    variance = (
        np.einsum("ri,ij,rj->r", z, subject.build_covariance(), z) + subject.parameters.get("sd(1|id:visit)", 0) ** 2
    )
    shifts = np.array(distribution.get("points", np.zeros((1, z.shape[1])))) @ z.T
    masses = np.array(distribution.get("probabilities", [1.0]))
    normal = distribution["distribution"] not in ("gamma", "student_t")
    effect, loadings = (
        (_build_normal_distribution(1), np.sqrt(variance)) if normal else (_build_scalar_distribution(subject), z[:, 0])
    )

    def log_average(log_h, delta, rows):
        def integrate_component(shift):
            def log_f(owners, b):
                selected = rows[owners, None]
                return log_h(delta[owners, None] + shift[selected] + loadings[selected] * b, selected), np.zeros_like(b)

            return _integrate_scalar_effect(effect, log_f, len(rows), 1e-13, True)[0]

        return special.logsumexp([integrate_component(shift) for shift in shifts], b=masses[:, None], axis=0)

    rows = np.arange(subject.n_rows)
    if link == "identity" and distribution["distribution"] == "gamma":
        shape = subject.parameters["shape(1|id)"]
        return fixed - special.digamma(shape) + np.log(subject.parameters.get("rate(1|id)", shape))
    if link == "identity":
        return fixed - masses @ shifts
    if link == "log":
        half_variance = subject.parameters["sd(residual)"] ** 2 / 2 if subject.model["family"] == "lognormal" else 0
        return fixed - log_average(lambda value, _: value, 0 * eta, rows) - half_variance

    def log_smaller(value, selected):
        return np.where(eta[selected] < 0, densities.log_cdf(link, value), densities.log_survival(link, value))

    def compute_residual(delta, selected):
        selected = selected.astype(int)
        return log_average(log_smaller, delta, selected) - log_smaller(eta[selected], selected)

    radius = (np.abs(eta) + 3) * (2 + 2 * loadings**2) + np.abs(shifts).max()
    result = find_root(compute_residual, (-radius, radius), args=(rows,), tolerances={"xatol": 1e-15, "fatol": 1e-15})
    return result.x.astype(np.longdouble)
