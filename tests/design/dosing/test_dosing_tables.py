"""NONMEM's columns, against closed forms, dense grids and rxode2 5.0.1."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from marglik.analysis.diagnostics import run_diagnostics
from marglik.analysis.fit import fit_model
from marglik.analysis.likelihood import describe_model, evaluate_likelihood, evaluate_likelihood_batch
from marglik.analysis.options import Contrast, Output
from marglik.analysis.predictions import compute_predictions
from marglik.design import saved
from marglik.execution.context import ExecutionContext
from marglik.language.kinetics_call import find_kinetics_call
from marglik.language.spec import ModelSpec
from marglik.likelihood.options import Integration
from marglik.model import dynamics
from marglik.model.preparation import prepare_design
from marglik.settings import Settings
from marglik.tables.inline import read_columns, read_csv
from tests.errors import assert_raises_error

FORMULA = "DV ~ pk1(cl = exp(lcl), v = 20) ~ (lcl | ID)"
PARAMETERS = {"lcl": 0.7, "sd(lcl|ID)": 0.3, "sd(residual)": 0.5}
PLAIN = {"ID": [1, 1, 1], "TIME": [0, 2, 6], "AMT": [100, 0, 0], "DV": [None, 4, 2.6]}
NODES = np.arange(-9, 9, 0.01)
LOG_WEIGHTS = stats.norm.logpdf(NODES) + np.log(0.01)
RATES = np.exp(0.7 + 0.3 * NODES) / 20


def make_table(rows):
    """CSV text with spaces between its lines, or columns."""
    return read_csv(rows.replace(" ", "\n")) if isinstance(rows, str) else read_columns(rows)


def make_spec(**fields):
    return ModelSpec(**{"formula": FORMULA, "family": "gaussian"} | fields)


def evaluate(rows, **fields):
    return evaluate_likelihood(make_table(rows), make_spec(**fields), PARAMETERS)


def get_codes(reply):
    return [finding.code for finding in reply["findings"]]


def compute_concentrations(time, doses=((0, 100),), rates=RATES):
    return sum(amount / 20 * np.exp(-rates * (time - start)) for start, amount in doses)


def test_commented_rows_are_excluded_whatever_they_hold():
    reply = evaluate("C,ID,TIME,AMT,DV .,1,0,100,. C,1,0,100,. .,1,2,0,4 #,C1,soon,-3,lost .,1,6,0,2.6")
    assert reply["log_likelihood"] == evaluate(PLAIN)["log_likelihood"]
    assert (get_codes(reply), reply["n_skipped"]) == (["commented_rows"], 0)
    assert "rows 2, 4" in reply["findings"][0].detail


def test_a_first_column_c_that_the_formula_reads_is_a_covariate():
    reply = evaluate({"C": ["C"] * 3} | PLAIN, formula=FORMULA.replace("20", "20 * (C == 'C')"))
    assert (reply["log_likelihood"], get_codes(reply)) == (pytest.approx(evaluate(PLAIN)["log_likelihood"]), [])


def test_a_comment_prefix_is_refused_only_among_numeric_ids():
    for prefix in "C#":
        with assert_raises_error("invalid_data", f"{prefix}1", "row 3"):
            evaluate(PLAIN | {"ID": ["1", "1", f"{prefix}1"]})
    assert evaluate(PLAIN | {"ID": ["C1"] * 3})["n_observations"] == 2


@pytest.mark.parametrize(
    ("name", "cells", "code"),
    [
        *((name, [1, 1, 1], "unsupported_model") for name in ("date", "DAT1", "DAT3", "ADM", "ADMID", "INFDUR", "L2")),
        ("DVID", [0, 1, 2], "unsupported_model"),
        ("ytype", ["cp", "cp", "pca"], "unsupported_model"),
        ("PCMT", [0, 0, 2], "unsupported_model"),
        ("C", [None, "X", None], "invalid_data"),
        ("BLQ", [0, 0, 1], "invalid_data"),
        ("BQL", ["No", "No", "Yes"], "invalid_data"),
        ("LLOQ", [3, 3, 3], "invalid_data"),
        ("CENS", [0, 0, 2], "invalid_data"),
        ("LIMIT", [None, None, 3], "invalid_data"),
    ],
)
def test_a_column_is_refused_unless_it_is_ignored(name, cells, code):
    rows = {name: cells} | PLAIN
    with assert_raises_error(code, name):
        evaluate(rows)
    assert evaluate(rows, ignore_columns=[name.upper()])["log_likelihood"] == evaluate(PLAIN)["log_likelihood"]


def test_inert_columns_are_accepted():
    rows = (
        {"C": [0, 1, 2.5]}
        | PLAIN
        | {"DVID": [0, 1, 1], "BLQ": [None, 0, 0], "CENS": [None, 0, None], "LIMIT": [None] * 3}
    )
    assert evaluate(rows)["log_likelihood"] == evaluate(PLAIN)["log_likelihood"]


@pytest.mark.parametrize(
    ("rows", "fields", "code", "mention"),
    [
        ({"EVID": [1, 0, 4], "AMT": [100, None, None]}, {}, "invalid_data", "row 3"),
        ({"RATE": [50, 0, 0], "DUR": [1, 0, 0]}, {}, "invalid_data", "DUR"),
        ({}, {"ignore_columns": ["amt"]}, "invalid_request", "AMT"),
        ({"CENS": [0, 0, 1]}, {"family": "gamma"}, "unsupported_model", "CENS"),
        ({"LIMIT": [0, 0, 0]}, {"residual_correlation": {"structure": "exchangeable"}}, "unsupported_model", "LIMIT"),
        ({"ID": [1, 1, 2], "ARM": [1] * 3}, {"formula": FORMULA.replace("ID", "ARM")}, "unsupported_model", "row 3"),
        ({}, {"formula": FORMULA.replace("20", "20 + TIME")}, "unsupported_model", "TIME"),
    ],
)
def test_contradictions_and_unsupported_combinations_are_refused(rows, fields, code, mention):
    with assert_raises_error(code, mention):
        evaluate(PLAIN | rows, **fields)


def test_findings_reach_every_reply_and_a_saved_design(tmp_path):
    table = make_table(
        "C,ID,TIME,AMT,EVID,MDV,CENS,DV .,1,0,100,1,1,0,2 .,1,2,0,0,0,0,4 C,1,3,0,0,0,0,9 .,1,9,0,0,1,1,1 "
        ".,2,1,0,0,0,0,0.3 .,1,0,100,4,1,0,. .,1,6,0,0,0,0,2.6"
    )
    expected = {"commented_rows": (), "noncontiguous_id": ("1",), "censored_rows_excluded": ()}
    expected |= {"responses_on_dose_rows": (), "subject_without_dose": ("2",)}
    spec = make_spec()
    replies = [
        describe_model(table, spec),
        evaluate_likelihood(table, spec, PARAMETERS),
        evaluate_likelihood_batch(table, spec, [PARAMETERS])[0],
        run_diagnostics(table, spec, PARAMETERS),
        fit_model(table, spec, start={"lcl": 0.7}, hold={"sd(lcl|ID)": 0.3, "sd(residual)": 0.5}),
        compute_predictions(make_table("ID,TIME,AMT 1,0,100 1,1,0"), spec, PARAMETERS, history=table),
    ]
    for reply in replies:
        assert {finding.code: finding.subjects for finding in reply["findings"]}.items() >= expected.items()
    assert get_codes(compute_predictions(table, spec, PARAMETERS)) == ["commented_rows", "noncontiguous_id"]
    design = prepare_design(table, spec)
    with (tmp_path / "design").open("w+b") as file:
        saved.write_design(design, tmp_path / "design", file)
    assert saved.SavedDesign(tmp_path / "design").read_design().findings == design.findings


# TIME, DV, CENS, LIMIT: every kind of row, and intervals in both tails.
LIMITED = [
    (2, 4, 0, None),
    (4, 3, 0, 2.5),
    (5, 2, 1, 1),
    (6, 2, -1, 3),
    (8, 3, 1, None),
    (30, 1.5, 1, 0.9),
    (36, 0.3, 1, 0),
]
LIMITED_ROWS = {
    name: [first, *cells]
    for name, first, cells in zip(
        ("TIME", "DV", "CENS", "LIMIT"), (0, None, None, None), zip(*LIMITED, strict=True), strict=True
    )
} | {"ID": [1] * 8, "AMT": [100] + [0] * 7}
ERROR_MODELS = {
    "additive": ({}, {}, lambda mean: stats.norm(mean, 0.5)),
    "combined": (
        {"residual_error": "combined"},
        {"cv(residual)": 0.2},
        lambda m: stats.norm(m, np.hypot(0.5, 0.2 * m)),
    ),
    "lognormal": ({"family": "lognormal"}, {}, lambda mean: stats.lognorm(0.5, scale=mean)),
}


def compute_limited_log_densities(distribution_of):
    total, is_central = LOG_WEIGHTS.copy(), np.abs(NODES) < 6.5
    for time, y, censoring, limit in LIMITED:
        law = distribution_of(compute_concentrations(time)[is_central])
        if censoring == 0:
            term = law.pdf(y) / (1 if limit is None else law.sf(limit))
        elif censoring == 1:
            term = law.cdf(y) if limit is None else -np.expm1(law.logsf(y) - law.logsf(limit))
        else:
            term = 1 - law.cdf(y) / law.cdf(limit)
        with np.errstate(divide="ignore"):
            total[is_central] += np.log(term)
    return np.where(is_central, total, -np.inf)


@pytest.mark.parametrize("error_model", ERROR_MODELS)
def test_cens_and_limit_against_a_dense_grid(error_model):
    fields, more, distribution_of = ERROR_MODELS[error_model]
    table, spec, parameters = make_table(LIMITED_ROWS), make_spec(**fields), PARAMETERS | more
    logs = compute_limited_log_densities(distribution_of)

    def evaluate_at(**moved):
        output = Output(gradient=True, hessian=True)
        return evaluate_likelihood(
            table, spec, parameters | moved, integration=Integration(tolerance=1e-11), output=output
        )

    reply = evaluate_at()
    assert reply["log_likelihood"] == pytest.approx(logsumexp(logs), abs=1e-8)
    assert reply["objective_function"] == pytest.approx(-2 * logsumexp(logs) - 2 * np.log(2 * np.pi))
    for name, row in zip(reply["hessian"]["names"], reply["hessian"]["values"], strict=True):
        above, below = (evaluate_at(**{name: parameters[name] + step}) for step in (1e-5, -1e-5))
        slope = (above["log_likelihood"] - below["log_likelihood"]) / 2e-5
        assert reply["gradient"][name] == pytest.approx(slope, abs=1e-5)
        slopes = [(above["gradient"][other] - below["gradient"][other]) / 2e-5 for other in reply["hessian"]["names"]]
        np.testing.assert_allclose(row, slopes, atol=1e-4)

    found = compute_predictions(make_table("ID,TIME,AMT 1,40,50 1,42,0"), spec, parameters, history=table)["rows"][
        "given_history"
    ]
    means = compute_concentrations(42, [(0, 100), (40, 50)]) * (np.exp(0.125) if error_model == "lognormal" else 1)
    assert found == pytest.approx([np.exp(logs - logsumexp(logs)) @ means], rel=1e-7)


def test_an_interval_far_in_the_tail_keeps_its_accuracy():
    spec, parameters = make_spec(), PARAMETERS | {"sd(residual)": 0.05}
    table = make_table("ID,TIME,AMT,DV,CENS,LIMIT 1,0,100,.,.,. 1,0,0,1,1,0")
    assert evaluate_likelihood(table, spec, parameters)["log_likelihood"] == pytest.approx(
        stats.norm.logcdf(-80), abs=1e-7
    )


@pytest.mark.parametrize("fields", [{"family": "lognormal"}, {"residual_error": "proportional"}])
@pytest.mark.parametrize("limit", [0, 0.1])
def test_a_mean_of_zero_is_certainly_below_the_response(fields, limit):
    parameters = {"lcl": 0.7, "sd(lcl|ID)": 0.3, "sd(residual)" if "family" in fields else "cv(residual)": 0.2}
    rows = ["ID,TIME,AMT,DV,CENS,LIMIT", f"1,0,0,0.3,1,{limit}", "1,0,100,.,.,. 1,2,0,4,0,."]
    found, expected = (
        evaluate_likelihood(make_table(" ".join(own)), make_spec(**fields), parameters, output=Output(gradient=True))
        for own in (rows, rows[::2])
    )
    assert found["log_likelihood"] == pytest.approx(expected["log_likelihood"], abs=1e-8)
    assert found["gradient"] == pytest.approx(expected["gradient"], abs=1e-6)


def test_censoring_may_name_another_column():
    expected = evaluate(PLAIN | {"CENS": [0, 0, 1]})["log_likelihood"]
    assert evaluate(PLAIN | {"BLQ": [0, 0, 1], "CENS": [0, 1, 0]}, censoring="BLQ")["log_likelihood"] == expected


def test_the_objective_function_counts_a_weighted_subject_as_its_copies():
    rows = PLAIN | {"CENS": [0, 0, 1]}
    weighted = evaluate(rows | {"N": [3] * 3}, subject_weights="N")
    assert weighted["objective_function"] == pytest.approx(3 * evaluate(rows)["objective_function"])


def test_evid_2_and_mdv_1_rows_are_predicted():
    reply = compute_predictions(
        make_table("ID,TIME,AMT,EVID,MDV 1,0,100,1,1 1,2,0,2,1 1,6,0,0,1"), make_spec(), PARAMETERS
    )
    assert reply["rows"]["typical"] == pytest.approx(5 * np.exp(-np.exp(0.7) / 20 * np.array([2, 6])))


def test_a_history_carries_over_only_into_rows_that_continue_it():
    history = " ".join(f"{k},0,100,1,12,. {k},2,0,0,0,4" for k in range(1, 5)) + " 5,0,100,1,12,."
    rows = "ID,TIME,AMT,EVID 5,14,0,0 1,2,50,1 1,14,0,0 2,3,50,4 2,14,0,0 3,0,50,1 3,14,0,0 4,1,50,1 4,14,0,0"
    reply = compute_predictions(
        make_table(rows), make_spec(), PARAMETERS, history=make_table(f"ID,TIME,AMT,ADDL,II,DV {history}")
    )
    regimens = [[(0, 100), (12, 100)], [(0, 100), (12, 100), (2, 50)], [(3, 50)], [(0, 50)], [(1, 50)]]
    means = np.array([compute_concentrations(14, doses) for doses in regimens])
    logs = LOG_WEIGHTS + stats.norm.logpdf(4, compute_concentrations(2), 0.5)
    assert reply["rows"]["row"].tolist() == [1, 3, 5, 7, 9]
    assert reply["rows"]["marginal"] == pytest.approx(means @ np.exp(LOG_WEIGHTS), rel=1e-7)
    expected = [reply["rows"]["marginal"][0], *(means[1:] @ np.exp(logs - logsumexp(logs)))]
    assert reply["rows"]["given_history"] == pytest.approx(expected, rel=1e-7)
    assert {each.code: each.subjects for each in reply["findings"]} == {
        "history_doses_omitted": ("4",),
        "no_history": ("5",),
    }


@pytest.mark.parametrize("rules", ["nonmem", "nlmixr2"])
def test_carried_doses_equal_listed_ones_across_occasions_and_contrasts(rules):
    spec = make_spec(formula=FORMULA.replace("20", "20 * W") + " + (lcl | ID:OCC)", dosing_rules=rules)
    header, earlier, later = "ID,OCC,W,TIME,AMT,DV", "1,1,1,0,100,. 1,1,2,2,0,4", "1,2,1.5,12,50,. 1,2,1.5,14,0,."
    options = {"history": make_table(f"{header} {earlier}"), "integration": Integration(tolerance=1e-4)}
    parameters, contrast = PARAMETERS | {"sd(lcl|ID:OCC)": 0.2}, Contrast(variable="W", reference="1.5", comparison="3")
    carried = compute_predictions(make_table(f"{header} {later}"), spec, parameters, contrast=contrast, **options)
    listed = compute_predictions(make_table(f"{header} {earlier} {later}"), spec, parameters, **options)
    for name in ("typical", "marginal", "given_history"):
        assert carried["rows"][name][0] == pytest.approx(listed["rows"][name][1], rel=2e-4)
    assert carried["contrast"]["reference"]["estimate"] == pytest.approx(carried["rows"]["marginal"][0], rel=2e-4)


# rxSolve() of d/dt(c) = -0.1 * K * c, with f(c) = F, alag(c) = LAG and the output c / V, at tolerances of 1e-12.
RXODE2 = {
    "earlier covariates": ("TIME,AMT,K,V 0,100,1,1 5,0,2,2 10,0,3,4", [30.326533, 5.578254]),
    "sample at a dose": ("TIME,AMT 0,100 5,0 5,10 5,0 6,0", [110, 110, 110]),
    "sample at an additional dose": ("TIME,AMT,II,ADDL 0,100,5,2 5,0,0,0 10,0,0,0", [200, 300]),
    "sample at a reset": ("TIME,AMT,EVID 0,100,1 5,0,0 5,10,4 6,0,0", [10, 10]),
    "dose at a reset": ("TIME,AMT,EVID 0,100,1 5,10,1 5,1,4 6,0,0", [11]),
    "additional doses after a reset": (
        "TIME,AMT,EVID,II,ADDL 0,100,1,5,3 6,0,0,0,0 10,1,4,0,0 11,0,0,0,0 16,0,0,0,0",
        [200, 101, 201],
    ),
    "additional doses after a steady state": (
        "TIME,AMT,II,ADDL,SS,K 0,100,5,3,0,1 6,0,0,0,0,1 7,1,5,0,1,1 8,0,0,0,0,1 10,0,0,0,0,1 16,0,0,0,0,1",
        [145.364905, 2.29963894, 101.882785, 146.3982],
    ),
    "bioavailability of additional doses": (
        "TIME,AMT,II,ADDL,F 0,100,5,3,1 3,0,0,0,0.1 7,0,0,0,0.01 10,0,0,0,0.001 12,0,0,0,0.0001 16,0,0,0,0.00001",
        [100, 110, 111, 111, 111.01],
    ),
    "covariates of tied rows": ("TIME,AMT,K 0,100,1 5,0,2 5,10,4 6,0,8", [70.653066, 57.8458379]),
    "delayed dose after a reset": ("TIME,AMT,EVID,LAG 0,100,1,2 1,0,3,2 3,0,0,2", [100]),
}


@pytest.mark.parametrize("scenario", RXODE2)
def test_nlmixr2_rules_agree_with_rxode2(scenario):
    rows, expected = RXODE2[scenario]
    defaults = {
        name: value
        for name, value in {"K": 0, "V": 1, "F": 1, "LAG": 0}.items()
        if name not in rows.split()[0].split(",")
    }
    formula = "DV ~ pk1(cl = 0.1 * K * V, v = V, f = F, lag = LAG) + b ~ (b | ID)"
    parameters = defaults | {"b": 0, "sd(b|ID)": 1, "sd(residual)": 1}
    reply = compute_predictions(make_table(rows), make_spec(formula=formula, dosing_rules="nlmixr2"), parameters)
    assert reply["rows"]["typical"] == pytest.approx(expected, rel=1e-7)


def test_nlmixr2_rules_refuse_pending_doses_when_time_goes_back():
    rows = "ID,TIME,AMT,EVID,II,ADDL,DV 1,0,100,1,5,{},. 1,6,0,0,0,0,4 1,0,100,4,0,0,. 1,6,0,0,0,0,4"
    with assert_raises_error("unsupported_model", "ADDL", "row 1"):
        evaluate(rows.format(2), dosing_rules="nlmixr2")
    assert (
        evaluate(rows.format(1), dosing_rules="nlmixr2")["log_likelihood"] == evaluate(rows.format(1))["log_likelihood"]
    )


def test_an_additional_dose_has_its_own_time_and_amount():
    spec = make_spec(formula=FORMULA.replace("20", "20, f = exp(-TIME / 10) * 50 / AMT"))
    reply = compute_predictions(make_table("ID,TIME,AMT,ADDL,II 1,0,100,1,12 1,18,0,0,0"), spec, PARAMETERS)
    expected = compute_concentrations(18, [(0, 50), (12, 50 * np.exp(-1.2))], np.exp(0.7) / 20)
    assert reply["rows"]["typical"] == pytest.approx([expected])


def test_a_small_table_cannot_expand_to_many_doses():
    header, dose = "ID,TIME,AMT,ADDL,II,DV", "1,0,1,1500000,1,."
    with assert_raises_error("too_large", "MARGLIK_MAX_ADDITIONAL_DOSES"):
        evaluate(f"{header} {dose} 1,1500000,0,0,0,1")
    with assert_raises_error("too_large", "MARGLIK_MAX_ADDITIONAL_DOSES"):
        history = make_table(f"{header} {dose} 1,2,0,0,0,1")
        compute_predictions(make_table("ID,TIME,AMT 1,1500000,0"), make_spec(), PARAMETERS, history=history)


def test_scheduling_can_be_cancelled():
    design, job = (
        prepare_design(make_table("ID,TIME,AMT,ADDL,II,DV 1,0,1,9,1,. 1,9,0,0,0,1"), make_spec()),
        ExecutionContext(Settings()),
    )
    job.cancel()
    with job.activate(), assert_raises_error("deadline_exceeded"):
        dynamics.build_schedule(find_kinetics_call(design.mean), design)
