"""Every family, link, distribution and option: correct, with its derivatives, or refused, as docs/models.md says."""

import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from scipy import special

from benchmarks.calibration.kinds import add_normal_effects, add_residual_error, extend_subject
from benchmarks.calibration.references import compute_reference
from benchmarks.calibration.subject import ReferenceMean
from marglik.language.spec import EffectLaw, FamilyName, LinkName
from tests.analysis.likelihood.simulated_requests import (
    compute_directional_derivative,
    get_gradient,
    get_hessian,
    simulate_subject,
)
from tests.errors import assert_raises_error

MODELS_DOC = (Path(__file__).parents[3] / "docs" / "models.md").read_text(encoding="utf-8")
DISTRIBUTIONS = get_args(EffectLaw.model_fields["distribution"].annotation)


def read_docs_table(heading):
    section = MODELS_DOC.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [[cell.strip() for cell in line.split(" | ")] for line in re.findall(r"^\| (.*) \|$", section, re.M)][1:]


def parse_names(cell):
    return re.findall(r"`(\w+)`", cell)


LINKS = {parse_names(family)[0]: parse_names(links) for family, links, *_ in read_docs_table("Families and links")}
SUPPORT = read_docs_table("What goes together")


def is_documented(option, family, link, distribution):
    def admits(cell, name):
        return cell == "all" or (name in parse_names(cell)) != cell.startswith("all but")

    return any(
        row[0].replace("`", "") == option and all(map(admits, row[1:], (family, link, distribution), strict=False))
        for row in SUPPORT
    )


def add_correlation(structure):
    def option(subject, _):
        times = {"time": np.array([0, 0.5, 2, 3.0])}
        dependence = {"structure": structure, "time": "time"}
        return extend_subject(subject, times, {"cor(residual)": 0.4}, residual_correlation=dependence)

    return option


def add_censoring(subject, _):
    return extend_subject(subject, {"censored": np.array([0, 1, -1, 0])}, censoring="censored")


def keep_slope_only(subject, _):
    parameters = {name.replace("1|id", "z1|id"): value for name, value in subject.parameters.items()}
    return extend_subject(replace(subject, terms=("z1",), parameters=parameters), {"z1": np.array([0.3, 1, 0.6, 0.8])})


def make_nonlinear(subject, _):
    name, inverse = {"identity": ("", np.positive), "log": ("exp", np.exp)}.get(
        subject.model["link"], ("plogis", special.expit)
    )
    mean = ReferenceMean(f"{name}(a + c^2 * time)", lambda p, t: inverse(p["a"] + p["c"] ** 2 * t))
    kept = {name.replace("1|id", "a|id"): value for name, value in subject.parameters.items() if "(" in name[1:]}
    return replace(subject, mean=mean, terms=("a",), parameters=kept | {"a": -0.4, "c": 0.5})


def add_nesting(subject, _):
    return extend_subject(subject, {"visit": np.array([0, 0, 1, 1])}, {"sd(1|id:visit)": 0.6})


OPTIONS = {
    "random intercept": lambda subject, _: subject,
    "random slope alone": keep_slope_only,
    "several effects": lambda subject, rng: add_normal_effects(rng, subject, 2, sds=(0.4, 0.8)),
    "nested groups": add_nesting,
    "nonlinear mean": make_nonlinear,
    "observation": lambda subject, _: replace(subject, construction="observation"),
    "conditional": lambda subject, _: replace(subject, construction="conditional"),
    "marginalized": lambda subject, _: extend_subject(subject, marginalized=True),
    "proportional": lambda subject, rng: add_residual_error(rng, subject, "proportional", (0.3, 0.5)),
    "combined": lambda subject, rng: add_residual_error(rng, subject, "combined", (0.2, 0.4)),
    "censoring": add_censoring,
    "ar1": add_correlation("ar1"),
    "exchangeable": add_correlation("exchangeable"),
    "residual_correlation with censoring": lambda subject, rng: add_censoring(
        add_correlation("ar1")(subject, rng), rng
    ),
    "residual_correlation with observation": lambda subject, rng: replace(
        add_correlation("ar1")(subject, rng), construction="observation"
    ),
    "marginalized with a nonlinear mean": lambda subject, rng: extend_subject(
        make_nonlinear(subject, rng), marginalized=True
    ),
}


def set_distribution(distribution, subject):
    target, spec = f"({subject.terms[0]}|id)", {"distribution": distribution}
    if distribution in ("discrete", "mixture"):
        spec |= {"points": np.array([[-0.9, 0.3], [0.7, -0.4]])[:, : len(subject.terms)].tolist()}
        spec |= {"probabilities": [0.3, 0.7]}
    extra_values = {"gamma": {"shape": 2.5, "rate": 1.8}, "student_t": {"scale": 0.7, "df": 4.0}, "discrete": {}}.get(
        distribution
    )
    if extra_values is not None:
        kept = {name: value for name, value in subject.parameters.items() if "|id)" not in name}
        subject = replace(subject, parameters=kept | {kind + target: value for kind, value in extra_values.items()})
    return extend_subject(subject, random_effects={"id": spec})


COMBINATIONS = [
    (family, link, distribution, option)
    for family, link in itertools.product(get_args(FamilyName), get_args(LinkName))
    for distribution, option in (
        itertools.product(DISTRIBUTIONS, OPTIONS) if link in LINKS[family] else [("normal", "random intercept")]
    )
]


def test_the_docs_list_the_tested_options():
    assert {row[0].replace("`", "") for row in SUPPORT} == set(OPTIONS)


@pytest.mark.parametrize(("family", "link", "distribution", "option"), COMBINATIONS)
def test_a_combination_is_correct_or_refused(family, link, distribution, option):
    rng = np.random.default_rng(1)
    baseline = simulate_subject(family, link if link in LINKS[family] else LINKS[family][0], n_rows=4, seed=3)
    subject = set_distribution(distribution, OPTIONS[option](extend_subject(baseline, link=link), rng))
    if not (link in LINKS[family] and is_documented(option, family, link, distribution)):
        with assert_raises_error("unsupported_model"):
            subject.request_likelihood()
        return

    response = subject.request_likelihood()
    tolerance = response["integration"]["tolerance"]
    value, error = compute_reference(subject, tolerance / 100)
    assert error < tolerance / 10
    assert response["log_likelihood"] == pytest.approx(value, abs=tolerance)

    names, tight = list(subject.parameters), replace(subject, integration={"tolerance": tolerance / 1000})
    direction = rng.uniform(0.3, 1, len(names)) * rng.choice([-1, 1], len(names))

    def value_and_gradient(parameters):
        moved = tight.with_parameters(parameters).request_likelihood(gradient=True)
        return [moved["log_likelihood"], *get_gradient(moved, names)]

    change = compute_directional_derivative(
        value_and_gradient, subject.parameters, dict(zip(names, direction, strict=True))
    )
    response = subject.request_likelihood(gradient=True, hessian=True)
    assert get_gradient(response, names) @ direction == pytest.approx(change[0], rel=1e-6, abs=100 * tolerance)
    assert get_hessian(response, names) @ direction == pytest.approx(change[1:], rel=1e-5, abs=1000 * tolerance)
