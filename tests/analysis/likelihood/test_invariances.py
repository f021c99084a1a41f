"""Changes to a request that must not change its result."""

import itertools

import numpy as np
import pytest

from benchmarks.calibration.kinds import extend_subject
from tests.analysis.likelihood.simulated_requests import (
    get_gradient,
    request_likelihood,
    request_subjects,
    simulate_cohort,
    simulate_subject,
    stack_subjects,
)
from tests.errors import override_settings

SHAPES = [
    {},
    {"d": 2},
    {"nested": True},
    {"family": "poisson", "link": "log"},
    {"family": "ordinal", "link": "cloglog"},
]


def index_by_id(response):
    return dict(zip(response["subjects"]["id"], response["subjects"]["log_likelihood"], strict=True))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_row_order_and_labels(shape):
    subjects = simulate_cohort(9, **shape)
    columns, straight = stack_subjects(subjects), request_subjects(subjects)
    order = np.random.default_rng(0).permutation(len(columns["id"]))
    shuffled = {name: [cells[row] for row in order] for name, cells in columns.items()}
    shuffled["id"] = [f"{label[::-1]} é" for label in shuffled["id"]]
    response = request_likelihood(shuffled, subjects[0].build_spec(), subjects[0].parameters)
    assert response["subjects"]["id"] == list(dict.fromkeys(shuffled["id"]))
    expected = {f"{label[::-1]} é": value for label, value in index_by_id(straight).items()}
    assert index_by_id(response) == pytest.approx(expected, abs=2 * response["integration"]["tolerance"])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_subject_does_not_depend_on_its_neighbours(shape):
    subjects = simulate_cohort(9, **shape)
    response = request_subjects(subjects)
    alone = [subject.request_likelihood()["log_likelihood"] for subject in subjects]
    assert response["subjects"]["log_likelihood"] == pytest.approx(alone, abs=2 * response["integration"]["tolerance"])


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize("sd", [0.1, 3, 60])
def test_swapping_successes_and_failures(link, sd):
    subject = simulate_subject(link=link, n_rows=12).with_parameters({"sd(1|id)": sd})
    mirrored = {name: -subject.parameters[name] for name in ("(Intercept)", "x")}
    swapped = extend_subject(subject, {"y": 1 - subject.columns["y"]}, mirrored)
    assert swapped.request_likelihood()["log_likelihood"] == pytest.approx(
        subject.request_likelihood()["log_likelihood"], abs=2e-8
    )


@pytest.mark.parametrize("shape", [{}, {"d": 2}, {"d": 3}, {"nested": True}], ids=str)
@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("family", ["binomial", "ordinal"])
def test_the_probabilities_of_all_patterns_sum_to_one(family, link, shape):
    n_rows = 4 if family == "binomial" else 2
    subject = simulate_subject(family, link, n_rows, **shape).with_parameters({"sd(1|id)": 4.0})
    values = [0, 1] if family == "binomial" else range(1, 1 + len(subject.model["levels"]["y"]))
    patterns = [extend_subject(subject, {"y": np.array(y)}) for y in itertools.product(values, repeat=n_rows)]
    response = request_subjects(patterns, scores=True)
    probabilities, tolerance = np.exp(response["subjects"]["log_likelihood"]), response["integration"]["tolerance"]
    assert probabilities.sum() == pytest.approx(1, abs=tolerance)
    for scores in response["scores"].values():
        assert probabilities @ scores == pytest.approx(0, abs=100 * tolerance)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_weight_is_a_repeated_subject(shape):
    subjects, counts, expected = simulate_cohort(4, **shape), [3, 0, 1, 2], {"gradient": True, "hessian": True}
    pairs = list(zip(subjects, counts, strict=True))
    weighted = [extend_subject(s, {"w": np.full(s.n_rows, count)}, subject_weights="w") for s, count in pairs]
    response, repeated = (
        request_subjects(weighted, **expected),
        request_subjects([s for s, n in pairs for _ in range(n)], **expected),
    )
    names = list(subjects[0].parameters)
    assert response["log_likelihood"] == pytest.approx(repeated["log_likelihood"], abs=1e-10)
    assert response["error_estimate"] == pytest.approx(response["subjects"]["error_estimate"] @ counts)
    assert get_gradient(response, names) == pytest.approx(get_gradient(repeated, names), abs=1e-8)
    np.testing.assert_allclose(response["hessian"]["values"], repeated["hessian"]["values"], atol=1e-8)


def test_trials_are_single_rows_times_the_ways_to_order_them():
    parameters, model = {"(Intercept)": -0.4, "sd(1|id)": 2.5}, {"family": "binomial", "link": "cloglog"}
    grouped = request_likelihood(
        {"id": [1], "s": [2], "f": [3]}, model | {"formula": "cbind(s, f) ~ (1 | id)"}, parameters
    )
    single = request_likelihood({"id": [1] * 5, "y": [1, 1, 0, 0, 0]}, model | {"formula": "y ~ (1 | id)"}, parameters)
    assert grouped["log_likelihood"] == pytest.approx(single["log_likelihood"] + np.log(10), abs=2e-8)


@pytest.mark.parametrize(
    ("distribution", "extra_values"),
    [
        ({"distribution": "student_t"}, {"scale": 0.8, "df": 3.0}),
        ({"distribution": "gamma"}, {"shape": 0.7, "rate": 2.0}),
        ({"distribution": "discrete", "points": [[-1], [2]], "probabilities": [0.4, 0.6]}, {}),
        ({"distribution": "mixture", "points": [[-3], [2]], "probabilities": [0.4, 0.6]}, {"sd": 0.3}),
    ],
    ids=lambda part: part.get("distribution", ""),
)
def test_with_one_inner_group_the_two_levels_can_exchange_distributions(distribution, extra_values):
    columns, responses = {"id": [1] * 3, "visit": [1] * 3, "y": [0, 3, 1]}, []
    for group, other in itertools.permutations(["id", "id:visit"]):
        model = {"formula": "y ~ (1 | id/visit)", "family": "poisson", "random_effects": {group: distribution}}
        parameters = {f"{kind}(1|{group})": value for kind, value in extra_values.items()}
        responses.append(request_likelihood(columns, model, parameters | {"(Intercept)": 0.2, f"sd(1|{other})": 0.9}))
    assert responses[0]["log_likelihood"] == pytest.approx(responses[1]["log_likelihood"], abs=2e-6)


@pytest.mark.parametrize(("d", "count"), [(1, 12_000), (2, 1500), (4, 30), (5, 30)])
def test_threads_do_not_change_a_bit(d, count):
    subjects, responses = simulate_cohort(30, d=d) * (count // 30), []
    for threads in (1, 2):
        with override_settings(threads=threads):
            responses.append(request_subjects(subjects, gradient=True, hessian=True))
    np.testing.assert_equal(*responses)


def test_quasi_monte_carlo_depends_on_its_seed_alone():
    subjects = simulate_cohort(5, d=2)
    first, other, again = (
        request_subjects(subjects, integration={"method": "quasi_monte_carlo", "seed": seed, "tolerance": 1e-3})
        for seed in (1, 2, 1)
    )
    np.testing.assert_equal(first, again)
    assert 0 < abs(first["log_likelihood"] - other["log_likelihood"]) < 5 * 2e-3
