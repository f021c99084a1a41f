"""Compares random dosing histories with a matrix exponential that is stepped between events in rational time."""

import functools
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from scipy.linalg import expm
from threadpoolctl import threadpool_limits

from marglik.analysis.likelihood import evaluate_likelihood
from marglik.analysis.options import Output
from marglik.language.spec import ModelSpec
from marglik.model import dynamics, means
from marglik.model.block import Block
from marglik.model.dynamics.doses import INTERVAL_END
from marglik.model.model import get_model
from marglik.model.preparation import prepare_design
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.symbolic import symbol
from marglik.tables.inline import read_columns, read_csv

PAST_DOSES = 120  # enough to approximate a steady state
VALUES = {"cl": 9, "v": 10, "q": 6, "v2": 8, "ka": 1.3, "f": Fraction(3, 4)}
COVARIATES = {"cl": "A", "v": "B", "q": "B", "v2": "A", "ka": "A", "lag": "C", "f": "C"}
MODELS = [
    f"{system}{absorption}{extras}"
    for system in ("cl v", "cl v q v2")
    for absorption in ("", " ka")
    for extras in ("", " f", " lag f")
]


@pytest.fixture(autouse=True, scope="module")
def single_blas_thread():
    # On a busy machine, BLAS's threads make thousands of tiny exponentials ten times slower.
    with threadpool_limits(1):
        yield


def draw_tenths(rng, *choices):
    """Decimal times, which often coincide though their floats do not."""
    return Fraction(int(rng.choice(choices)), 10)


def simulate_history(rng, subject, is_oral, rules="nonmem"):
    rows, time, covariates = [], draw_tenths(rng, 0, 1, 7, -3, 10001), dict.fromkeys("ABC", Fraction(1)) | {"OCC": 0}
    change_probability, has_special_doses = rng.choice([0, 0.3]), rng.choice([0, 1, 1])
    for last in [False] * rng.integers(2, 14) + [True]:
        row = dict.fromkeys(("AMT", "RATE", "ADDL", "II", "SS", "CMT"), 0)
        row["EVID"] = 0 if last else int(rng.choice(5, p=[0.47, 0.37, 0.08, 0.03, 0.05]))
        may_go_back = row["EVID"] > 2 and (rules == "nonmem" or not any(each["ADDL"] for each in rows))
        time = draw_tenths(rng, 0, 3) if may_go_back else time + draw_tenths(rng, 0, 0, 1, 2, 3, 7, 11, 21, 42)
        if rng.random() < change_probability:
            covariates = covariates | {str(rng.choice(list("ABC"))): draw_tenths(rng, 5, 10, 20)}
        if rng.random() < change_probability:
            covariates = covariates | {"OCC": int(rng.integers(3))}
        if row["EVID"] in (1, 4):
            row |= {
                "AMT": int(rng.choice([42, 84])),
                "II": draw_tenths(rng, 14, 21, 30),
                "ADDL": int(rng.choice([0, 2, 9])),
            }
            if has_special_doses:
                row |= {"RATE": int(rng.choice([0, 0, 0, 7, 20, 60, 420])), "SS": int(rng.random() < 0.25)}
                row["CMT"] = int(rng.integers(3 if is_oral else 2))
        rows.append({"ID": subject, "TIME": time} | row | covariates)
    return rows


def build_propagator(arguments):
    """Return t -> exp(A t), for the state (depot, central, peripheral, infusion rates into the first two)."""
    v, ka, q, v2 = (float(arguments.get(name, 1.0 * (name == "v2"))) for name in ("v", "ka", "q", "v2"))
    matrix = np.zeros((5, 5))
    matrix[:3, :3] = [[-ka, 0, 0], [ka, -(arguments["cl"] + q) / v, q / v2], [0, q / v, -q / v2]]
    matrix[0, 3] = matrix[1, 4] = 1
    return functools.cache(lambda span: expm(matrix * float(span)))


def is_reset(row):
    return row["EVID"] > 2 or row["SS"] == 1


def list_arrivals(row, time, arguments, *, is_additional=False, cancelled_after=None):
    """Return (time, follows tied rows, compartment, amount, rate change, time after which a reset cancels it)."""
    is_first = row["CMT"] != 2
    lag, f = (arguments.get("lag", 0), arguments.get("f", 1)) if is_first else (0, 1)
    compartment, start = 0 if is_first and "ka" in arguments else 1, time + lag
    if cancelled_after is None:
        cancelled_after = start if row["RATE"] else math.inf
    if not row["RATE"]:
        return [(start, is_additional and lag == 0, compartment, f * row["AMT"], 0, cancelled_after)]
    end = start + f * Fraction(row["AMT"], row["RATE"])
    return [
        (start, False, compartment, 0, row["RATE"], cancelled_after),
        (end, False, compartment, 0, -row["RATE"], cancelled_after),
    ]


def compute_concentrations(rows, get_arguments, rules="nonmem"):
    is_nlmixr2, actual = rules == "nlmixr2", []
    if is_nlmixr2:
        ties = [list(tied) for _, tied in itertools.groupby(rows, lambda row: row["TIME"])]
        rows = [
            row for tied in ties for row in sorted(tied, key=lambda r: (r["EVID"] != 3, not is_reset(r), not r["AMT"]))
        ]

    def advance_to(until, step):
        nonlocal amounts, queue, now
        due = sorted(event for event in queue if event[:2] <= (until, False))
        queue = [event for event in queue if event[:2] > (until, False)]
        for time, _, compartment, amount, rate, _ in [*due, (until, False, 0, 0, 0, 0)]:
            if now > -math.inf:
                amounts = step(time - now)[:3] @ [*amounts, *rates]
            amounts[compartment] += amount
            rates[compartment] += rate
            now = time

    for previous, row in itertools.pairwise([None, *rows]):
        arguments, time = get_arguments(row), row["TIME"]
        if previous is None or (time < previous["TIME"] if is_nlmixr2 else is_reset(row)):
            amounts, rates, queue, additional, now = np.zeros(3), [0, 0], [], [], -math.inf
        else:
            in_force = get_arguments(previous) if is_nlmixr2 else arguments
            while additional and (additional[0][0] < time or (additional[0][0] == time and not is_reset(row))):
                dose_time, dose_row = additional.pop(0)
                queue += list_arrivals(dose_row, dose_time, in_force, is_additional=not is_nlmixr2)
            advance_to(time, build_propagator(in_force))
            if is_reset(row):
                amounts, queue = np.zeros(3), [event for event in queue if event[5] >= time]
                rates = [-sum(event[4] for event in queue if event[2] == compartment) for compartment in (0, 1)]
        if row["AMT"]:
            now = -math.inf if row["SS"] else now
            earlier_queue, queue, earlier_rates, rates = queue, [], rates, [0, 0]
            for dose_index in range(-PAST_DOSES * row["SS"], 1):
                queue += list_arrivals(
                    row, time + dose_index * row["II"], arguments, cancelled_after=time if row["SS"] else None
                )
            additional += [(time + dose_index * row["II"], row) for dose_index in range(1, row["ADDL"] + 1)]
            additional.sort(key=lambda dose: dose[0])
            advance_to(time, build_propagator(arguments))
            queue, rates = queue + earlier_queue, [a + b for a, b in zip(rates, earlier_rates, strict=True)]
        now = time
        if row["EVID"] == 0:
            actual.append(amounts[1] / arguments["v"])
    return actual


def build_table(rows):
    return read_columns({name: [float(row[name]) for row in rows] for name in rows[0]} | {"DV": [1] * len(rows)})


def format_call(names, **expressions):
    arguments = ", ".join(f"{name} = {expressions.get(name, name)}" for name in names)
    return f"pk{2 if 'q' in names else 1}({arguments})"


@pytest.mark.parametrize(("names", "rules"), [(n, "nonmem") for n in MODELS] + [(n, "nlmixr2") for n in MODELS[1::4]])
def test_random_histories(names, rules):
    rng, names = np.random.default_rng(MODELS.index(names)), names.split()
    mean = format_call(names, **{name: f"{name} * {COVARIATES[name]}" for name in names})
    spec = ModelSpec(
        formula=f"DV ~ {mean} ~ (v | ID) + (cl + {names[-1]} || ID:OCC)", family="gaussian", dosing_rules=rules
    )
    used = set()
    for lag in [Fraction(n, 10) for n in (0, 2, 14, 45)] if "lag" in names else [0]:
        values = VALUES | {"lag": lag}
        subjects = [simulate_history(rng, subject, "ka" in names, rules) for subject in range(25)]
        design = prepare_design(build_table([row for rows in subjects for row in rows]), spec)
        model, occasions = get_model(design, "conditional"), design.groupings[1]
        effects = design.build_zero_effects()
        effects[1][:] = [[float(label.split(":")[1]) / 4] for label in occasions.labels]

        def get_arguments(row, values=values, shifted=occasions.terms):
            individual = {name: values[name] + Fraction(row["OCC"], 4) * (name in shifted) for name in names}
            return {name: value * row[COVARIATES[name]] for name, value in individual.items()}

        parameters = {each.name: float(values.get(each.name, 1)) for each in model.parameter_space.parameters}
        block = Block(model, design)
        actual = means.compute_conditional_means(block, model.read_parameters(parameters).internal, effects)
        used |= block.used_kinds
        expected = [value for rows in subjects for value in compute_concentrations(rows, get_arguments, rules)]
        np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-9, atol=1e-13)
    assert len(used) >= model.predictor.dynamics_kind_count - 2, "the histories should reach nearly every kind of step"


@pytest.mark.parametrize("names", [names for names in MODELS if "lag" in names or "f" not in names])
def test_derivatives_through_random_histories(names):
    rng, names = np.random.default_rng(100 + MODELS.index(names)), names.split()
    table = build_table([row for subject in range(30) for row in simulate_history(rng, subject, "ka" in names)])
    mean = format_call(names, **{name: f"exp({name}) * {COVARIATES[name]}" for name in names})
    spec = ModelSpec(formula=f"DV ~ {mean} ~ (v | ID)", family="gaussian")
    # Away from the kinks, which lie at whole tenths.
    point = np.log([float((VALUES | {"lag": 1.5371, "f": 0.7713})[name]) for name in names])

    def compute_derivatives(values):
        parameters = dict(zip(names, values, strict=True)) | {"sd(v|ID)": 1, "sd(residual)": 10}
        reply = evaluate_likelihood(
            table, spec, parameters, construction="conditional", output=Output(gradient=True, hessian=True)
        )
        indices = [reply["hessian"]["names"].index(name) for name in names]
        hessian = reply["hessian"]["values"][np.ix_(indices, indices)]
        return reply["log_likelihood"], np.array([reply["gradient"][name] for name in names]), hessian

    _, gradient, hessian = compute_derivatives(point)
    for i, shift in enumerate(1e-5 * np.eye(len(names))):
        above, below = compute_derivatives(point + shift), compute_derivatives(point - shift)
        assert gradient[i] == pytest.approx((above[0] - below[0]) / 2e-5, rel=1e-6, abs=1e-6)
        np.testing.assert_allclose(hessian[i], (above[1] - below[1]) / 2e-5, rtol=1e-6, atol=1e-6)


def predict_typical(csv, **arguments):
    spec = ModelSpec(formula=f"DV ~ {format_call(arguments)} ~ (v | ID)", family="gaussian")
    design = prepare_design(read_csv(csv.replace(" ", "\n")), spec)
    model = get_model(design, "conditional")
    return means.compute_conditional_means(
        Block(model, design), model.read_parameters(arguments | {"sd(v|ID)": 1, "sd(residual)": 1}).internal
    )


@pytest.mark.parametrize("lag", [{}, {"lag": 0}])
def test_rows_of_one_time_keep_their_order_and_precede_an_additional_dose(lag):
    # 0.7 + 0.1 is below 0.8 in floats.
    csv = "ID,TIME,AMT,ADDL,II,DV 1,0.7,.,.,.,1 1,0.7,5,1,0.1,. 1,0.7,.,.,.,1 1,0.8,.,.,.,1 1,0.8,.,.,.,1 1,1,.,.,.,1"
    assert predict_typical(csv, cl=0, v=1, **lag).tolist() == [0, 5, 5, 5, 10]


def test_a_lagged_dose_has_arrived_at_its_own_time():
    # 0.3 - 0.1 is below 0.2 in floats, and 0.8 - 0.6 above.
    csv = "ID,TIME,AMT,DV 1,0.1,5,. 1,0.3,.,1 2,0.6,5,. 2,0.8,.,1"
    assert predict_typical(csv, cl=1, v=1, lag=0.2).tolist() == [5, 5]
    assert predict_typical(csv, cl=1, v=1, ka=1, lag=0.2).tolist() == [0, 0]


@pytest.mark.parametrize("dose", ["0,0,0", "50,0,0", "0,1,12", "50,1,12"])
@pytest.mark.parametrize(
    ("name", "value"), [*((name, -0.01) for name in ("cl", "v", "q", "v2", "ka", "lag", "f")), ("v", 0), ("v2", 0)]
)
def test_an_invalid_argument_gives_no_concentration(name, value, dose):
    csv = f"ID,TIME,AMT,RATE,SS,II,DV 1,0,100,{dose},. 1,1,.,.,.,.,1 1,9,.,.,.,.,1"
    valid = {"cl": 1, "v": 10, "q": 2, "v2": 20, "ka": 1, "lag": 0.5, "f": 1}
    for omitted in ([], ["lag"], ["q", "v2"], ["q", "v2", "ka", "lag"]):
        if name not in omitted:
            arguments = {key: each for key, each in valid.items() if key not in omitted}
            assert (predict_typical(csv, **arguments) > 0).all()
            assert np.isnan(predict_typical(csv, **arguments | {name: value})).all()


def test_doses_past_the_last_sample_are_not_scheduled():
    spec = ModelSpec(formula="DV ~ pk1(cl = cl, v = v) ~ (v | ID)", family="gaussian")
    design = prepare_design(read_csv("ID,TIME,AMT,ADDL,II,DV\n1,0,1,1000000,1,.\n1,2.5,.,.,.,1\n1,9e5,1,.,.,."), spec)
    assert len(Block(get_model(design), design).kinds) < 10


@pytest.mark.parametrize(
    ("dose", "expected"), [("0,1", {"lag"}), ("5,1", {"lag", "f"}), ("0,2", set()), ("5,2", set())]
)
def test_only_arguments_that_move_an_event_are_nonsmooth(dose, expected):
    spec = ModelSpec(formula=f"DV ~ {format_call(['cl', 'v', 'ka', 'lag', 'f'])} ~ (v | ID)", family="gaussian")
    design = prepare_design(read_csv(f"ID,TIME,AMT,RATE,CMT,DV\n1,0,10,{dose},.\n1,1,.,.,.,1"), spec)
    assert {each.value[1] for each in Block(get_model(design), design).nonsmooth_parameters} == expected


def test_a_dose_that_arrives_after_the_last_sample_does_not_stay_pending():
    spec = ModelSpec(formula="DV ~ pk1(cl = 1, v = 1, lag = lag) ~ (lag | ID)", family="gaussian")
    design = prepare_design(read_csv("ID,TIME,AMT,DV\n1,0,1,.\n1,5,.,1"), spec)
    block = Block(get_model(design), design)
    steps = dynamics.build_steps(block.model.predictor.call)[0]
    (step,) = [i for i, kind in enumerate(block.kinds[:-1]) if steps[kind].pending_condition]
    inputs = {key: column[step] for key, column in block.columns.items()}
    inputs |= {INTERVAL_END: 0.0, symbol("parameter", "lag"): np.array([0, 4, 5, 6.0])}
    assert evaluate_expressions([steps[block.kinds[step]].pending_condition], inputs).tolist() == [[0, 1, 1, 0]]
