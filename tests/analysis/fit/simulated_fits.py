"""Simulated problems, and a check of a fit that uses nothing but values of the likelihood."""

import itertools

import numpy as np
from pytest import approx

from benchmarks.fit_study import FAMILIES, adapt_response, build_table
from marglik.analysis.fit import fit_model
from marglik.analysis.likelihood import evaluate_likelihood, evaluate_likelihood_batch
from marglik.analysis.options import Output
from marglik.language.spec import ModelSpec
from marglik.likelihood.options import Integration


def simulate_problem(
    family, formula="y ~ x + arm + (1 | id)", subjects=40, rows=6, sds=(1.3,), seed=1, edit=None, **model
):
    """`sds` are those of the intercept, of the slopes on x and w, and of the visit."""
    rng = np.random.default_rng(seed)
    ids, time = np.arange(subjects).repeat(rows), np.tile(np.arange(rows), subjects)
    x, w = rng.standard_normal((2, len(ids)))
    columns = {"id": ids, "x": x, "w": w, "arm": ids % 2, "time": time, "visit": time % 2}
    u = rng.standard_normal((5, subjects))
    parts = [u[0, ids], (0.4 * u[0] + u[1])[ids] * x, u[2, ids] * w, u[3 + time % 2, ids]]
    eta = 0.3 + 0.5 * x - 0.4 * columns["arm"] + sum(sd * part for sd, part in zip(sds, parts, strict=False))
    columns["y"] = FAMILIES[family][1](rng, eta)
    if edit:
        columns |= edit(columns | {"eta": eta}, rng)
    return build_table(columns), ModelSpec(formula=adapt_response(formula, family), family=family, **model), columns


def fit_and_verify(table, spec, columns, *, rel=3e-3, tolerance=1e-9, **request):
    """Return the fit, after comparing it with a quadratic through nearby values of the likelihood."""
    result = fit_model(table, spec, **request)
    rule = request.get("integration", Integration())
    rule = rule if rule.method in ("laplace", "gauss_hermite") else Integration(tolerance=tolerance)
    spec, best = ModelSpec(**result["model"]), result["parameters"]
    maximum = evaluate_likelihood(table, spec, best, integration=rule)["log_likelihood"]
    assert result["log_likelihood"] == approx(maximum, abs=result.get("error_estimate", 0) + 200 * tolerance, rel=1e-11)
    weights = np.ones(result["n_subjects"])
    if spec.subject_weights:
        weights = columns[spec.subject_weights][np.unique(columns["id"], return_index=True)[1]]
    n_free = len(best) - len(request.get("hold", {}))
    assert result["aic"] + 2 * result["log_likelihood"] == approx(2 * n_free, abs=1e-6)
    assert result["bic"] + 2 * result["log_likelihood"] == approx(np.log(weights.sum()) * n_free, abs=1e-6)
    assert best.items() >= request.get("hold", {}).items()

    def at(points):
        responses = evaluate_likelihood_batch(table, spec, points, integration=rule, output=Output(subjects=True))
        return [
            response["subjects"]["log_likelihood"] if isinstance(response, dict) else None for response in responses
        ]

    inward = [best | {name: 0.99 * best[name] or 0.01} for name in result["on_boundary"]]
    assert all(weights @ values <= maximum + 1e-6 for values in at(inward) if values is not None)
    names, covariance = result["parameter_covariance"]["names"], result["parameter_covariance"]["values"]
    assert {*names, *result["on_boundary"], *request.get("hold", {})} == set(best)
    singular = sum(name.startswith("cor") for name in result["on_boundary"]) > 1
    if not names or singular or np.linalg.matrix_rank(_to_correlation(covariance)) < len(names):
        return result

    # Along the columns of this root, a correct covariance makes the Hessian minus the identity.
    root, h, n = np.linalg.cholesky(covariance), 0.01, len(names)
    pairs = list(itertools.combinations_with_replacement(range(n), 2))
    offsets = [sign * h * (root[:, i] + (i != j) * root[:, j]) for i, j in pairs for sign in (1, -1)]
    centre, *values = at(
        [best | {k: best[k] + d for k, d in zip(names, offset, strict=True)} for offset in [0 * root[0], *offsets]]
    )
    up, down = dict(zip(pairs, values[::2], strict=True)), dict(zip(pairs, values[1::2], strict=True))
    curvatures = {pair: weights @ (2 * centre - up[pair] - down[pair]) / h**2 for pair in pairs}
    information = np.empty((n, n))
    for i, j in pairs:
        information[i, j] = information[j, i] = (
            curvatures[i, i] if i == j else (curvatures[i, j] - curvatures[i, i] - curvatures[j, j]) / 2
        )
    scores = np.array([up[i, i] - down[i, i] for i in range(n)]) / (2 * h)
    assert scores @ weights == approx(np.zeros(n), abs=rel)
    assert information == approx(np.eye(n), abs=rel)
    influence = root @ np.linalg.solve(information, scores)
    robust = dict(zip(names, np.sqrt(influence**2 @ weights), strict=True))
    for name, error in result["standard_errors"].items():
        expected = approx(robust[name], rel=2 * rel, abs=1e-4 * error) if robust[name] > 3e-3 * error else None
        assert result["robust_standard_errors"].get(name) == expected
    return result


def _to_correlation(covariance):
    errors = np.sqrt(np.diag(covariance))
    return covariance / np.outer(errors, errors)
