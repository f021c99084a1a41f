import numpy as np
import pytest

from marglik.design.dosing.timeline import RESTART
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.symbolic import symbol
from tests.errors import assert_raises_error, override_settings

BOLUS = "DV ~ pk1(cl = cl, v = v) ~ (cl | ID)"
WEIGHED = "DV ~ pk1(cl = cl * WT, v = v) ~ (cl | ID)"


def test_names_that_are_not_columns_are_parameters(design):
    data = {"y": [0, 0], "id": [1, 1], "T": [1, 2], "sex": ["F", "M"]}
    d = design("y ~ b * T^t + pi * (sex == 'F') ~ (t | id)", data)
    assert (d.fixed_names, d.groupings[0].terms) == (("b", "t"), ("t",))
    assert d.x.shape == d.groupings[0].z.shape == (0, 2)
    inputs = {symbol("column", name): values for name, values in d.columns.items()}
    inputs |= {symbol("parameter", "b"): 2.0, symbol("parameter", "t"): 3.0}
    np.testing.assert_allclose(evaluate_expressions([d.mean], inputs)[0], [2 + np.pi, 16])
    with assert_raises_error("invalid_formula", "'T'", "column"):
        design("y ~ b * T ~ (T | id)", data)


def test_kinetics_arguments_are_put_in_order(design):
    d = design("DV ~ pk2(f = e, v2 = d, q = c, v = b, cl = a) ~ (a | ID)", "ID,TIME,AMT,DV\n1,0,0,1\n")
    keys = [("parameter", name) for name in "abcd"] + [("absent",), ("absent",), ("parameter", "e")]
    assert (d.mean.op, [arg.value for arg in d.mean.args]) == ("pk2", keys)


def test_every_row_of_a_scored_subject_stays_in_order(design):
    text = "id,time,amt,dv,mdv\n1,0,9,0,.\n2,0,9,.,1\n3,0,9,.,1\n1,1,.,5,1\n1,2,.,.,0\n3,1,.,7,0\n1,3,.,6,0\n"
    d = design(BOLUS, text)
    assert d.rows.tolist() == [1, 4, 5, 7, 3, 6]
    assert d.scored.tolist() == [False, False, False, True, False, True]
    np.testing.assert_array_equal(d.y, [np.nan, np.nan, np.nan, 6, np.nan, 7])
    assert (d.n_skipped, d.groupings[0].labels.tolist()) == (1, ["1", "3"])
    assert set(d.columns) == {"TIME", "AMT", "EVID", "RATE", "ADDL", "II", "SS", "CMT", RESTART}
    assert d.columns["EVID"].tolist() == [1, 0, 0, 0, 1, 0]
    assert design(BOLUS, text, response=False).scored.sum() == 4


def test_occasions_may_alternate(design):
    d = design(BOLUS + " + (cl | ID:OCC)", "ID,TIME,AMT,DV,OCC\n1,0,9,.,1\n1,1,0,1,2\n1,2,0,1,1\n")
    assert (d.rows.tolist(), d.groupings[1].stored_codes.tolist()) == ([1, 2, 3], [0, 1, 0])


def test_a_dose_is_never_dropped(design):
    d = design(WEIGHED, "ID,TIME,AMT,DV,WT\n1,0,9,.,1\n1,1,0,1,.\n1,2,0,1,1\n", missing="drop")
    assert (d.rows.tolist(), d.n_skipped) == ([1, 3], 1)
    with assert_raises_error("invalid_data", "'WT'", "row 1"):
        design(WEIGHED, "ID,TIME,AMT,DV,WT\n1,0,9,.,.\n1,2,0,1,1\n", missing="drop")


@pytest.mark.parametrize(
    ("name", "cells", "code", "row"),
    [
        ("RATE", [-2, 0], "unsupported_model", 1),
        ("RATE", [0, 5], "invalid_data", 2),
        ("SS", [2, 0], "unsupported_model", 1),
        ("SS", [1, 0], "invalid_data", 1),
        ("ADDL", [2, 0], "invalid_data", 1),
        ("EVID", [5, 0], "unsupported_model", 1),
        ("EVID", [0, 0], "invalid_data", 1),
        ("CMT", [2, 1], "unsupported_model", 1),
        ("CMT", [1, 2], "unsupported_model", 2),
        ("DUR", [1, 0], "unsupported_model", 1),
        ("AMT", [-1, 0], "invalid_data", 1),
        ("MDV", [1, 2], "invalid_data", 2),
        ("TIME", [2, 1], "invalid_data", 2),
        ("TIME", [0, None], "invalid_data", 2),
    ],
)
def test_instructions_are_refused_by_row(design, name, cells, code, row):
    with assert_raises_error(code, name, f"row {row}"):
        design(BOLUS, {"ID": [1, 1], "TIME": [0, 1], "AMT": [9, 0], "DV": [None, 1]} | {name: cells})


def test_time_restarts_at_a_reset(design):
    d = design(BOLUS, "ID,TIME,AMT,EVID,DV\n1,5,9,1,.\n1,0,9,4,.\n1,1,0,0,1\n")
    assert d.columns["TIME"].tolist() == [5, 0, 1]


def test_dose_limit(design):
    with override_settings(max_doses=10), assert_raises_error("too_large", "ADDL"):
        design(BOLUS, "ID,TIME,AMT,ADDL,II,DV\n1,0,9,10,1,.\n1,1,0,0,0,1\n")
