"""Compares with the textbook sums of exponentials in 250 digits, where those cancel or overflow in floats."""

import itertools
import math

import mpmath
import numpy as np
import pytest

from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Output
from marglik.language.spec import ModelSpec
from marglik.model import means
from marglik.model.block import Block
from marglik.model.model import get_model
from marglik.model.preparation import prepare_design
from marglik.tables.inline import read_columns

AMT, II, TIMES = 100, 12, (1e-6, 0.5, 7, 400)
# The duration of the infusion, if any, and whether at steady state.
DOSES = list(itertools.product((0, 2, 25), (False, True)))


@pytest.fixture(autouse=True)
def high_precision():
    with mpmath.workdps(250):
        yield


def compute_reference_concentration(time, duration, is_steady_state, cl, v, q=None, v2=None, ka=None):
    time, k = mpmath.mpf(time), mpmath.mpf(cl) / v
    terms = [(1, k)]
    if q is not None:
        k12, k21 = (mpmath.mpf(q) + 1e-70) / v, (mpmath.mpf(q) + 1e-70) / v2
        root = mpmath.sqrt((k + k12 + k21) ** 2 - 4 * k * k21)
        alpha, beta = (k + k12 + k21 + root) / 2, (k + k12 + k21 - root) / 2
        terms = [((alpha - k21) / root, alpha), ((k21 - beta) / root, beta)]
    if ka is not None:
        ka *= 1 + mpmath.mpf(1e-70)
        terms = [(weight * ka / (ka - rate), rate) for weight, rate in terms]
        terms.append((-sum(weight for weight, _ in terms), ka))

    def compute_single_dose(rate, elapsed):
        if not duration:
            return mpmath.exp(-rate * elapsed)
        return (
            -mpmath.expm1(-rate * min(elapsed, duration))
            * mpmath.exp(-rate * max(elapsed - duration, 0))
            / rate
            / duration
        )

    def sum_doses(rate):
        if not is_steady_state:
            return compute_single_dose(rate, time)
        recent = sum(compute_single_dose(rate, time + n * II) for n in range(3))
        return recent - compute_single_dose(rate, time + 3 * II) / mpmath.expm1(-rate * II)

    return AMT * sum(weight * sum_doses(rate) for weight, rate in terms) / v


def build_table(doses, times):
    rows = [
        row
        for i, (duration, is_steady_state) in enumerate(doses)
        for row in [
            (i, 0, AMT, duration and AMT / duration, int(is_steady_state), II, None),
            *((i, time, 0, 0, 0, 0, 1) for time in times),
        ]
    ]
    names = ("ID", "TIME", "AMT", "RATE", "SS", "II", "DV")
    return read_columns(dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))


def build_spec(names, template, family):
    arguments = ", ".join(f"{name} = {template.format(name)}" for name in names)
    return ModelSpec(formula=f"DV ~ pk{1 + ('q' in names)}({arguments}) ~ (v | ID)", family=family)


def compute_derivatives(arguments, template, family, times, sd=1):
    parameters = arguments | {"sd(v|ID)": 1, "sd(residual)": sd}
    output = Output(gradient=True, hessian=True)
    model = build_spec(arguments, template, family)
    reply = evaluate_likelihood(build_table(DOSES, times), model, parameters, construction="conditional", output=output)
    indices = [reply["hessian"]["names"].index(name) for name in arguments]
    return [reply["gradient"][name] for name in arguments], reply["hessian"]["values"][np.ix_(indices, indices)]


def compute_finite_differences(function, point):
    step, n = mpmath.mpf(1e-20), len(point)

    def evaluate_at(*shifted_indices):
        return function(*(mpmath.mpf(x) + step * shifted_indices.count(i) for i, x in enumerate(point)))

    centre, single = evaluate_at(), [evaluate_at(i) for i in range(n)]
    hessian = np.empty((n, n))
    for i, j in itertools.combinations_with_replacement(range(n), 2):
        hessian[i, j] = hessian[j, i] = (evaluate_at(i, j) - single[i] - single[j] + centre) / step**2
    return [float((each - centre) / step) for each in single], hessian


# With cl = 3, v = 2, q = 2 and v2 = 2, the phases' rates are 3 and 1/2.
COINCIDENT_RATES = [
    *({"cl": 1, "v": 8, "ka": 0.125 * (1 + gap)} for gap in (0, 1e-15, -1e-12, 1e-8, -1e-4)),
    *({"cl": 3, "v": 2, "q": 2, "v2": 2, "ka": ka} for ka in (3, 0.5, 0.5 + 1e-9)),
    {"cl": 1, "v": 8, "q": 0, "v2": 5},
    {"cl": 1, "v": 8, "q": 1e-11, "v2": 5, "ka": 0.125},
    {"cl": 1, "v": 8, "q": 1, "v2": 4},  # k10 + k12 = k21, where the weights change form
]


@pytest.mark.parametrize("arguments", COINCIDENT_RATES, ids=str)
def test_derivatives_where_rates_coincide(arguments):
    def compute_log_likelihood(*point):
        named = dict(zip(arguments, point, strict=True))
        return (
            -sum(
                mpmath.log(compute_reference_concentration(time, *dose, **named)) ** 2
                for dose in DOSES
                for time in TIMES[:3]
            )
            / 2
        )

    expected = compute_finite_differences(compute_log_likelihood, arguments.values())
    for actual, reference in zip(compute_derivatives(arguments, "{}", "lognormal", TIMES[:3]), expected, strict=True):
        np.testing.assert_allclose(actual, reference, rtol=1e-9, atol=1e-11 * np.abs(reference).max())


def draw_extreme_arguments(names, count):
    rng = np.random.default_rng(len(names))
    for _ in range(count):
        rates = 10.0 ** rng.choice([-12, -6, -2, -0.3, 0, 1, 6, 12], 4) * rng.uniform(0.5, 1, 4)
        values = {"cl": 10 * rates[0], "v": 10, "q": 10 * rates[1], "v2": 10 * rates[1] / rates[2], "ka": rates[3]}
        yield {name: values[name] for name in names}


SYSTEMS = ["cl v", "cl v ka", "cl v q v2", "cl v q v2 ka"]


@pytest.mark.parametrize("names", SYSTEMS)
def test_relative_accuracy_at_extreme_rates_and_in_the_tail(names):
    names = names.split()
    design = prepare_design(build_table(DOSES, TIMES), build_spec(names, "{}", "gaussian"))
    model = get_model(design, "conditional")
    block = Block(model, design)
    for arguments in draw_extreme_arguments(names, 40):
        actual = means.compute_conditional_means(
            block, model.read_parameters(arguments | {"sd(v|ID)": 1, "sd(residual)": 1}).internal
        )
        expected = [
            float(compute_reference_concentration(time, *dose, **arguments)) for dose in DOSES for time in TIMES
        ]
        np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-280, err_msg=str(arguments))


@pytest.mark.parametrize("names", SYSTEMS)
def test_derivatives_at_extreme_rates(names):
    names, times = names.split(), (0.5, 7)

    def compute_log_likelihood(*point):
        named = dict(zip(names, map(mpmath.exp, point), strict=True))
        return (
            -sum((compute_reference_concentration(time, *dose, **named) - 1) ** 2 for dose in DOSES for time in times)
            / 2
        )

    for arguments in draw_extreme_arguments(names, 4):
        logs = {name: math.log(value) for name, value in arguments.items()}
        size = abs(float(compute_log_likelihood(*logs.values())))
        expected = compute_finite_differences(compute_log_likelihood, logs.values())
        for actual, reference in zip(
            compute_derivatives(logs, "exp({})", "gaussian", times, size**0.5), expected, strict=True
        ):
            np.testing.assert_allclose(
                actual, np.divide(reference, size), rtol=1e-8, atol=1e-10, err_msg=str(arguments)
            )


def test_no_clearance_and_no_exchange_keep_the_dose():
    design = prepare_design(
        build_table([(0, False), (2, False)], (7,)), build_spec(["cl", "v", "q", "v2"], "{}", "gaussian")
    )
    model = get_model(design, "conditional")
    internal = model.read_parameters({"cl": 0, "v": 4, "q": 0, "v2": 5, "sd(v|ID)": 1, "sd(residual)": 1}).internal
    assert means.compute_conditional_means(Block(model, design), internal).tolist() == [25, 25]
