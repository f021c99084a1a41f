"""Random hard subjects, by kind of model."""

import itertools
from dataclasses import replace

import numpy as np
from scipy import special, stats

from benchmarks.calibration import densities
from benchmarks.calibration.references import compute_predictor
from benchmarks.calibration.subject import DOSE, CalibrationSubject, ReferenceMean

BINARY_LINKS = ("logit", "probit", "cloglog")
CONCAVE = ("binomial", "binomial", "poisson", "negative_binomial", "gamma", "ordinal")
_SHAPES = {  # each family's parameter, with its ordinary and its extreme range
    "gaussian": ("sd", (0.2, 3), (1e-3, 100)),
    "lognormal": ("sd", (0.2, 2), (1e-3, 10)),
    "negative_binomial": ("size", (0.5, 20), (0.01, 1e6)),
    "negative_binomial_1": ("overdispersion", (0.2, 5), (0.01, 1e4)),
    "beta_binomial": ("precision", (1, 50), (0.01, 1e6)),
    "gamma": ("shape", (0.5, 20), (0.02, 1e6)),
    "beta": ("precision", (1, 50), (0.05, 1e6)),
}


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def draw_log_uniform(rng, low, high):
    """Draw uniformly on the log scale."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_base_subject(rng, family, n_rows, link=None, extreme=False):
    """Draw the covariates, fixed effects and family's parameters of a subject, without its responses."""
    default_link = {"gaussian": "identity", "beta": "logit"}.get(family, "log")
    link = link or (
        choose_option(rng, BINARY_LINKS) if family in ("binomial", "beta_binomial", "ordinal") else default_link
    )
    model, parameters = {"family": family, "link": link}, {"x": rng.normal(0, 0.7)}
    if family == "ordinal":
        gaps = [draw_log_uniform(rng, *((1e-3, 20) if extreme else (0.4, 2))) for _ in range(rng.integers(2, 6))]
        cuts = np.cumsum(gaps) - np.sum(gaps) / 2
        parameters |= {f"threshold({k})": float(cut) for k, cut in enumerate(cuts, 1)}
        model["levels"] = {"y": [str(k + 1) for k in range(len(cuts) + 1)]}
    else:
        parameters["(Intercept)"] = rng.normal(0, 3 if extreme else 1)
    if family in _SHAPES:
        name, *ranges = _SHAPES[family]
        parameters[f"{name}(residual)"] = draw_log_uniform(rng, *ranges[extreme])
    n = int(n_rows)
    x = rng.normal(size=n) if rng.random() < 0.7 else 1.0 * rng.integers(2, size=n)
    return CalibrationSubject({"y": np.zeros(n), "x": x, "time": np.arange(n, dtype=float)}, model, parameters)


def extend_subject(subject, columns=None, parameters=None, **model):
    subject = replace(subject, columns=subject.columns | (columns or {}), model=subject.model | model)
    return subject.with_parameters(parameters or {})


def add_normal_effects(rng, subject, d=1, sds=(0.02, 100), singular=False, terms=None):
    terms = terms or ("1", *(f"z{t}" for t in range(1, d)))
    slopes = (
        {} if subject.mean else {term: rng.normal(choose_option(rng, (0, 1)), 1, subject.n_rows) for term in terms[1:]}
    )
    parameters = {f"sd({term}|id)": draw_log_uniform(rng, *sds) for term in terms}
    vectors = rng.normal(size=(len(terms), len(terms) + (-1 if singular else 2)))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for (i, a), (j, b) in itertools.combinations(enumerate(terms), 2):
        parameters[f"cor({a},{b}|id)"] = float(np.clip(vectors[i] @ vectors[j], -1, 1))
    return extend_subject(replace(subject, terms=terms), slopes, parameters)


def add_responses(rng, subject, conflict=False):
    """Draw responses from the model, at normal effects or, with `conflict`, at effects far in the prior's tails."""
    covariance = subject.build_covariance()
    if not covariance.any():
        covariance = np.eye(len(covariance))
    effects = rng.multivariate_normal(np.zeros(len(covariance)), covariance, method="eigh", check_valid="ignore")
    if conflict:
        effects = effects * rng.uniform(3, 8) + rng.normal(0, 4, len(effects))
    eta = compute_predictor(subject, None if subject.mean else subject.compute_fixed_predictor().astype(float), effects)
    if "visit" in subject.columns:
        eta += rng.normal(0, subject.parameters["sd(1|id:visit)"], subject.n_rows)[subject.columns["visit"]]
    return extend_subject(subject, densities.simulate_responses(rng, subject.model, subject.parameters, eta))


def add_residual_error(rng, subject, error, cvs=(0.03, 1)):
    retained = {name: v for name, v in subject.parameters.items() if error == "combined" or name != "sd(residual)"}
    return extend_subject(
        replace(subject, parameters=retained), {}, {"cv(residual)": draw_log_uniform(rng, *cvs)}, residual_error=error
    )


def _draw_one_effect(rng, family, max_rows=2000, link=None, conflict=False, sds=(0.02, 100)):
    subject = draw_base_subject(rng, family, draw_log_uniform(rng, 1, max_rows + 1), link, extreme=True)
    return add_responses(rng, add_normal_effects(rng, subject, sds=sds), conflict)


def _make_family_generator(family, max_rows=2000, link=None):
    return lambda rng: _draw_one_effect(rng, family, max_rows, link, conflict=rng.random() < 0.15)


def draw_equal_responses(rng):
    subject = _draw_one_effect(rng, choose_option(rng, ("binomial", "binomial", "binomial", "poisson")))
    return extend_subject(subject, {"y": np.full(subject.n_rows, float(rng.integers(2)))})


def draw_binomial_trials(rng):
    subject = _draw_one_effect(rng, "binomial", 200)
    n = rng.integers(1, 1 + int(draw_log_uniform(rng, 2, 1e5)), subject.n_rows)
    eta = subject.compute_fixed_predictor().astype(float) + rng.normal(0, min(subject.parameters["sd(1|id)"], 6))
    with np.errstate(all="ignore"):
        successes = rng.binomial(n, np.exp(densities.log_cdf(subject.model["link"], eta)))
    return extend_subject(subject, {"y": 1.0 * successes, "failures": 1.0 * (n - successes)})


def draw_prior_conflict(rng):
    return _draw_one_effect(rng, choose_option(rng, ("binomial", "poisson")), conflict=True, sds=(0.02, 2))


def _make_multivariate_generator(d, max_rows, sds, families=("binomial", "binomial", "poisson"), singular=False):
    def draw(rng):
        subject = draw_base_subject(rng, choose_option(rng, families), draw_log_uniform(rng, 1, max_rows + 1))
        subject = add_normal_effects(rng, subject, choose_option(rng, d), sds, singular)
        if singular and rng.random() < 0.3:
            subject = subject.with_parameters({f"sd({choose_option(rng, subject.terms)}|id)": 0.0})
        subject = add_responses(rng, subject, conflict=rng.random() < 0.1)
        equal = subject.model["family"] == "binomial" and rng.random() < 0.2
        return extend_subject(subject, {"y": np.full(subject.n_rows, subject.columns["y"][0])}) if equal else subject

    return draw


def _draw_heteroscedastic_rows(rng, max_rows):
    subject = draw_base_subject(
        rng, "gaussian", draw_log_uniform(rng, 1, max_rows), choose_option(rng, ("identity", "log"))
    )
    return add_residual_error(rng, subject, choose_option(rng, ("proportional", "combined")))


def draw_non_concave(rng):
    subject = choose_option(
        rng,
        (
            draw_base_subject(rng, "beta", 3),
            draw_base_subject(rng, "gaussian", 4, "log"),
            _draw_heteroscedastic_rows(rng, 6),
        ),
    )
    return add_responses(rng, add_normal_effects(rng, subject, 2, sds=(0.1, 3)))


def draw_heteroscedastic(rng):
    subject = _draw_heteroscedastic_rows(rng, 60)
    return add_responses(rng, add_normal_effects(rng, subject, sds=(0.02, 10)), rng.random() < 0.15)


def draw_censored(rng):
    subject = _draw_one_effect(rng, choose_option(rng, ("gaussian", "lognormal")), 200, conflict=rng.random() < 0.15)
    shares = choose_option(rng, ([0.6, 0.3, 0.1], [0.1, 0.9, 0], [0, 1, 0], [0, 0, 1], [0, 0.5, 0.5]))
    return extend_subject(subject, {"censored": rng.choice([0, 1, -1], subject.n_rows, p=shares)}, censoring="censored")


def draw_correlated_residuals(rng):
    subject = draw_base_subject(rng, choose_option(rng, ("gaussian", "lognormal")), draw_log_uniform(rng, 2, 40))
    if subject.model["family"] == "gaussian" and rng.random() < 0.6:
        subject = add_residual_error(rng, extend_subject(subject, link="log"), "combined")
    subject = add_responses(rng, add_normal_effects(rng, subject, sds=(0.02, 5)))
    structure, cor, gaps = (
        choose_option(rng, ("ar1", "exchangeable")),
        rng.uniform(-0.95, 0.99),
        rng.integers(1, 4, subject.n_rows),
    )
    time = np.cumsum(gaps * (1.0 if cor < 0 else rng.uniform(0.1, 1, subject.n_rows)))
    cor /= subject.n_rows if cor < 0 and structure == "exchangeable" else 1
    correlation = {"structure": structure, "time": "time"}
    return extend_subject(subject, {"time": time}, {"cor(residual)": cor}, residual_correlation=correlation)


def _make_distribution_generator(distribution, families=(*CONCAVE, "gaussian", "beta"), max_rows=100):
    def draw(rng):
        family = choose_option(rng, families)
        subject = draw_base_subject(rng, family, draw_log_uniform(rng, 1, 10 if family == "beta" else max_rows))
        effect_spec = {"distribution": distribution}
        if distribution == "student_t":
            parameters = {"scale(1|id)": draw_log_uniform(rng, 0.02, 30), "df(1|id)": draw_log_uniform(rng, 0.5, 200)}
        elif distribution == "gamma":
            shape = draw_log_uniform(rng, 0.05, 1e4)
            parameters = {"shape(1|id)": shape, "rate(1|id)": shape * draw_log_uniform(rng, 0.2, 5)}
        else:
            k, parameters = rng.integers(2, 5), {"sd(1|id)": draw_log_uniform(rng, 0.02, 10)}
            effect_spec |= {
                "points": rng.normal(0, 4, (k, 1)).tolist(),
                "probabilities": rng.dirichlet([0.5] * k).tolist(),
            }
        return add_responses(
            rng, extend_subject(subject, {}, parameters, random_effects={"id": effect_spec}), rng.random() < 0.4
        )

    return draw


def draw_nested(rng):
    subject = draw_base_subject(rng, choose_option(rng, CONCAVE), draw_log_uniform(rng, 2, 20))
    visits = {"visit": np.sort(rng.integers(min(subject.n_rows, rng.integers(2, 6)), size=subject.n_rows))}
    subject = extend_subject(subject, visits, {"sd(1|id:visit)": draw_log_uniform(rng, 0.02, 15)})
    return add_responses(rng, add_normal_effects(rng, subject, sds=(0.02, 15)), rng.random() < 0.1)


def draw_nested_non_normal(rng):
    subject = _make_distribution_generator(choose_option(rng, ("student_t", "gamma", "mixture")), CONCAVE, 8)(rng)
    visits = {"visit": np.sort(rng.integers(3, size=subject.n_rows))}
    return extend_subject(subject, visits, {"sd(1|id:visit)": draw_log_uniform(rng, 0.05, 3)})


def draw_many_effects(rng):
    """Each row loads on one of d independent combinations of the correlated effects."""
    d = int(rng.integers(4, 13))
    subject = draw_base_subject(rng, choose_option(rng, CONCAVE), d * rng.integers(1, 6))
    subject = add_normal_effects(rng, subject, sds=(0.2, 2), terms=tuple(f"z{t}" for t in range(d)))
    combinations = stats.ortho_group.rvs(d, random_state=rng) @ np.linalg.inv(
        np.linalg.cholesky(subject.build_covariance())
    )
    factor = np.arange(subject.n_rows) % d
    z = combinations[factor] * draw_log_uniform(rng, 0.2, 1.5) * rng.uniform(0.5, 1.5, (subject.n_rows, 1))
    return add_responses(rng, extend_subject(subject, {"factor": factor} | dict(zip(subject.terms, z.T, strict=True))))


def draw_quasi_monte_carlo(rng):
    subject = _make_multivariate_generator((1, 1, 2), 50, (0.05, 10), CONCAVE)(rng)
    options = {
        "method": "quasi_monte_carlo",
        "tolerance": choose_option(rng, (1e-3, 1e-4)),
        "seed": int(rng.integers(1000)),
    }
    return replace(subject, integration=options)


def draw_marginalized(rng):
    if rng.random() < 0.25:
        return extend_subject(
            _make_distribution_generator("mixture", ("binomial", "binomial", "poisson"), 10)(rng), marginalized=True
        )
    subject = draw_base_subject(
        rng, choose_option(rng, ("binomial", "binomial", "binomial", "poisson")), draw_log_uniform(rng, 1, 20)
    )
    sds = (0.02, 20 if subject.model["family"] == "binomial" else 3)
    subject = add_responses(rng, add_normal_effects(rng, subject, choose_option(rng, (1, 1, 1, 2)), sds))
    return extend_subject(subject, marginalized=True)


_WITH_ROOTS = (
    ReferenceMean("a^2 * time + c", lambda p, t: p["a"] ** 2 * t + p["c"]),
    ReferenceMean("3 * sin(a * time) + c", lambda p, t: 3 * np.sin(p["a"] * t) + p["c"]),
    ReferenceMean("a^3 - 3 * a * time + c", lambda p, t: p["a"] ** 3 - 3 * p["a"] * t + p["c"]),
    ReferenceMean("4 * exp(-(time - a)^2) + c", lambda p, t: 4 * np.exp(-((t - p["a"]) ** 2)) + p["c"]),
)


def draw_several_roots(rng):
    n = rng.integers(1, 4)
    parameters = {"a": rng.normal(0, 0.7), "c": rng.normal(), "sd(residual)": draw_log_uniform(rng, 0.03, 1)}
    columns, model = {"y": np.zeros(n), "time": rng.uniform(0.5, 2, n)}, {"family": "gaussian", "link": "identity"}
    subject = CalibrationSubject(columns, model, parameters, mean=choose_option(rng, _WITH_ROOTS))
    terms = ("a", "c") if rng.random() < 0.1 else ("a",)
    return add_responses(rng, add_normal_effects(rng, subject, sds=(0.3, 2), terms=terms))


def _compute_oral_concentration(p, time):
    """Bateman's function, in a form that stays finite where the rates meet."""
    ka, ke = np.exp(p["lka"]), np.exp(p["lcl"] - p["lv"])
    t = np.maximum(time - (np.exp(p["llag"]) if "llag" in p else 0), 0)
    return DOSE * np.exp(-p["lv"] - np.minimum(ka, ke) * t) * ka * t * special.exprel(-np.abs(ka - ke) * t)


def _make_dosing_generator(terms, ka, times, sds):
    def draw(rng):
        chosen, time = choose_option(rng, terms), np.sort(rng.choice(times, rng.integers(1, 5), replace=False))
        lag = {"llag": np.log(draw_log_uniform(rng, 0.3, 1.5))} if "llag" in chosen else {}
        parameters = lag | {"lka": np.log(draw_log_uniform(rng, *ka)), "lcl": np.log(2), "lv": np.log(10)}
        formula = f"pk1(ka = exp(lka), cl = exp(lcl), v = exp(lv){', lag = exp(llag)' * bool(lag)})"
        error = choose_option(rng, ("additive", "combined") if lag else ("additive", "combined", "lognormal"))
        family, link = ("lognormal", "log") if error == "lognormal" else ("gaussian", "identity")
        parameters["sd(residual)"] = draw_log_uniform(rng, *((0.15, 0.5) if len(chosen) == 3 else (0.05, 0.5)))
        columns = {"y": np.zeros(len(time)), "time": time}
        subject = CalibrationSubject(
            columns,
            {"family": family, "link": link},
            parameters,
            mean=ReferenceMean(formula, _compute_oral_concentration),
        )
        subject = add_residual_error(rng, subject, error, (0.08, 0.3)) if error == "combined" else subject
        return add_responses(rng, add_normal_effects(rng, subject, sds=sds, terms=chosen))

    return draw


_EARLY, _LATE = (0.25, 0.5, 1.0, 1.5, 2.0, 4.0), (1.0, 2.0, 4.0, 8.0, 12.0, 24.0)


def _draw_distant_responses(rng, subject, effects):
    """Responses from the model at these effects, however unlikely they are under the prior."""
    eta = compute_predictor(subject, None if subject.mean else subject.compute_fixed_predictor().astype(float), effects)
    subject = extend_subject(subject, densities.simulate_responses(rng, subject.model, subject.parameters, eta))
    if subject.model["family"] in ("gaussian", "lognormal") and rng.random() < 0.2:
        flags = rng.choice([0, 1, -1], subject.n_rows, p=[0.5, 0.2, 0.3])
        subject = extend_subject(subject, {"censored": flags}, censoring="censored")
    return replace(subject, needs_dense_reference=True)


def _draw_non_concave_rows(rng, row_count):
    family, link = choose_option(rng, (("gaussian", "log"),) * 3 + (("gaussian", "identity"), ("beta", "logit")))
    subject = draw_base_subject(rng, family, row_count, link)
    if family == "beta":
        return subject.with_parameters({"precision(residual)": draw_log_uniform(rng, 10, 1e4)})
    if link == "identity" or rng.random() < 0.3:
        return add_residual_error(rng, subject, choose_option(rng, ("proportional", "combined")), (0.02, 0.3))
    return subject


def draw_distant_mode(rng):
    """The intercept is 5 to 40 standard deviations from where the rows put it."""
    subject = _draw_non_concave_rows(rng, draw_log_uniform(rng, 1, 12))
    sd = draw_log_uniform(rng, 0.1, 3)
    effect = choose_option(rng, (1, 1, 1, -1)) * min(sd * draw_log_uniform(rng, 5, 40), 60)
    subject = subject.with_parameters({"(Intercept)": rng.uniform(0, 6) - effect, "sd(1|id)": sd})
    if rng.random() < 0.2:
        effect_spec = {"distribution": "mixture", "points": [[-sd], [2 * sd]], "probabilities": [0.7, 0.3]}
        subject = extend_subject(subject, random_effects={"id": effect_spec})
    elif rng.random() < 0.2 and effect < 0:
        parameters = {name: value for name, value in subject.parameters.items() if name != "sd(1|id)"}
        effect_spec = {"id": {"distribution": "gamma"}}
        subject = extend_subject(
            replace(subject, parameters=parameters), {}, {"shape(1|id)": sd**-2}, random_effects=effect_spec
        )
    return _draw_distant_responses(rng, subject, np.array([effect]))


def draw_distant_t_mode(rng):
    """The rows put a t effect at up to 1e10 times its scale."""
    family = choose_option(rng, (*CONCAVE, "gaussian", "gaussian", "lognormal", None, None, None))
    row_count = draw_log_uniform(rng, 1, 60)
    subject = draw_base_subject(rng, family, row_count) if family else _draw_non_concave_rows(rng, min(row_count, 12))
    effect = choose_option(rng, (1, 1, -1)) * draw_log_uniform(rng, 2, 40)
    parameters = {"scale(1|id)": draw_log_uniform(rng, 1e-8, 0.1), "df(1|id)": draw_log_uniform(rng, 0.5, 30)}
    if "(Intercept)" in subject.parameters:
        parameters["(Intercept)"] = rng.uniform(0, 4) - effect
    subject = extend_subject(subject, {}, parameters, random_effects={"id": {"distribution": "student_t"}})
    return _draw_distant_responses(rng, subject, np.array([effect]))


def draw_distant_modes_of_several_effects(rng):
    """Each row loads on one of 2 or 3 independent combinations of the effects, and some of those are distant."""
    dimension = choose_option(rng, (2, 2, 2, 3))
    subject = _draw_non_concave_rows(rng, dimension * rng.integers(1, 3))
    subject = add_normal_effects(rng, subject, sds=(0.5, 2), terms=tuple(f"z{t}" for t in range(dimension)))
    whitening = np.linalg.inv(np.linalg.cholesky(subject.build_covariance()))
    combinations = stats.ortho_group.rvs(dimension, random_state=rng) @ whitening
    factor, sd = np.arange(subject.n_rows) % dimension, draw_log_uniform(rng, 0.3, 2)
    distances = np.array(
        [draw_log_uniform(rng, 5, 30) if rng.random() < 0.7 else rng.normal() for _ in range(dimension)]
    )
    columns = {"factor": factor, "x": rng.uniform(1, 5, dimension)[factor] - sd * distances[factor]}
    columns |= dict(zip(subject.terms, sd * combinations[factor].T, strict=True))
    subject = extend_subject(subject, columns, {"(Intercept)": 0.0, "x": 1.0})
    return _draw_distant_responses(rng, subject, np.linalg.solve(combinations, distances))


_WITH_PLATEAUS = (
    ReferenceMean("100 * exp(-(time - a)^2)", lambda p, t: 100 * np.exp(-((t - p["a"]) ** 2))),
    ReferenceMean("100 * time / (time + exp(a))", lambda p, t: 100 * t / (t + np.exp(p["a"]))),
    ReferenceMean("100 * exp(-exp(a) * time)", lambda p, t: 100 * np.exp(-np.exp(p["a"]) * t)),
    ReferenceMean("pk1(ka = exp(lka), cl = exp(lcl), v = exp(lv))", _compute_oral_concentration),
)


def draw_distant_nonlinear_mode(rng):
    """The mean is on a plateau at the prior's centre, and the rows were drawn 5 to 30 standard deviations away."""
    mean, row_count = choose_option(rng, _WITH_PLATEAUS), rng.integers(1, 6)
    values = {"lka": 0.0, "lcl": np.log(2), "lv": np.log(10)} if "pk1" in mean.formula else {"a": rng.normal(0, 0.5)}
    term, sd = choose_option(rng, list(values)), draw_log_uniform(rng, 0.1, 1)
    effect = choose_option(rng, (1, -1)) * sd * draw_log_uniform(rng, 5, 30)
    family, link = choose_option(rng, (("gaussian", "identity"),) * 3 + (("lognormal", "log"),))
    parameters = values | {
        term: values[term] - effect,
        f"sd({term}|id)": sd,
        "sd(residual)": draw_log_uniform(rng, 0.03, 1),
    }
    columns = {"y": np.zeros(row_count), "time": np.sort(rng.uniform(0.3, 2, row_count))}
    subject = CalibrationSubject(columns, {"family": family, "link": link}, parameters, (term,), mean)
    if family == "gaussian" and rng.random() < 0.3:
        subject = add_residual_error(rng, subject, "combined", (0.02, 0.3))
    return _draw_distant_responses(rng, subject, np.array([effect]))


# Each kind's generator, and how many of a full study's subjects are of that kind.
KINDS = {
    "binary, logit": (_make_family_generator("binomial", link="logit"), 700),
    "binary, probit": (_make_family_generator("binomial", link="probit"), 600),
    "binary, cloglog": (_make_family_generator("binomial", link="cloglog"), 600),
    "all responses equal": (draw_equal_responses, 700),
    "successes of many trials": (draw_binomial_trials, 500),
    "poisson": (_make_family_generator("poisson"), 600),
    "data against the prior": (draw_prior_conflict, 600),
    "two effects": (_make_multivariate_generator((2,), 500, (0.02, 5)), 450),
    "two wide effects": (_make_multivariate_generator((2,), 12, (1, 100)), 250),
    "three effects": (_make_multivariate_generator((3,), 30, (0.05, 3)), 60),
    "singular covariance": (_make_multivariate_generator((2, 2, 3), 60, (0.02, 15), singular=True), 200),
    "negative binomial": (_make_family_generator("negative_binomial", 300), 220),
    "gamma": (_make_family_generator("gamma", 300), 200),
    "beta": (_make_family_generator("beta", 12), 150),
    "ordinal": (_make_family_generator("ordinal", 300), 250),
    "gaussian, log link": (_make_family_generator("gaussian", 60, "log"), 150),
    "proportional or combined error": (draw_heteroscedastic, 200),
    "censored": (draw_censored, 220),
    "correlated residuals": (draw_correlated_residuals, 150),
    "two effects, other families": (_make_multivariate_generator((2,), 40, (0.05, 5), CONCAVE[3:]), 80),
    "two effects, not log-concave": (draw_non_concave, 50),
    "t effect": (_make_distribution_generator("student_t"), 200),
    "gamma effect": (_make_distribution_generator("gamma"), 200),
    "mixture effect": (_make_distribution_generator("mixture"), 150),
    "nested": (draw_nested, 100),
    "nested in another law": (draw_nested_non_normal, 60),
    "4 to 12 effects": (draw_many_effects, 100),
    "quasi-Monte Carlo, 1 or 2 effects": (draw_quasi_monte_carlo, 150),
    "marginalized": (draw_marginalized, 100),
    "mean with several roots": (draw_several_roots, 150),
    "sparse oral design": (
        _make_dosing_generator([("lka", "lcl"), ("lcl", "lv"), ("lka", "lcl", "lv")], (0.5, 3), _LATE, (0.15, 0.6)),
        80,
    ),
    "flip-flop": (_make_dosing_generator([("lka",), ("lka",), ("lka", "lv")], (0.1, 0.4), _LATE, (0.5, 1.5)), 100),
    "random lag": (
        _make_dosing_generator([("llag",), ("llag",), ("llag",), ("llag", "lka")], (0.5, 3), _EARLY, (0.2, 1)),
        100,
    ),
    "distant mode": (draw_distant_mode, 200),
    "distant mode, t effect": (draw_distant_t_mode, 200),
    "distant mode, 2 or 3 effects": (draw_distant_modes_of_several_effects, 100),
    "distant mode, nonlinear mean": (draw_distant_nonlinear_mode, 200),
    "negative binomial 1": (_make_family_generator("negative_binomial_1", 30), 80),
    "beta-binomial": (_make_family_generator("beta_binomial", 12), 80),
}
