import numpy as np
import pytest

from tests.errors import assert_raises_error


@pytest.mark.parametrize("cells", [[0, 1], [False, True], ["no", "Yes"], ["0", "1"], ["false", "true"]])
def test_binary_spellings(design, cells):
    assert design("y ~ 1", {"y": cells}, "binomial").y.tolist() == [0, 1]


def test_listed_and_transformed_responses(design):
    assert design("y ~ 1", {"y": [1, 2]}, "binomial", levels={"y": ["2", "1"]}).y.tolist() == [1, 0]
    assert design("I(y > 1) ~ 1", {"y": [1, 2]}, "binomial").y.tolist() == [0, 1]
    np.testing.assert_allclose(design("log(y) ~ 1", {"y": [1, 2]}).y, [0, np.log(2)])


def test_cbind(design):
    d = design("cbind(s, n - s) ~ 1", {"s": [1, None, 0], "n": [3, 2, 0]}, "binomial")
    assert (d.y.tolist(), d.trials.tolist(), d.n_skipped) == ([1, 0], [3, 0], 1)
    with assert_raises_error("invalid_data", "n - s", "row 1"):
        design("cbind(s, n - s) ~ 1", {"s": [4], "n": [3]}, "binomial")


@pytest.mark.parametrize(
    ("family", "valid", "invalid"),
    [
        ("binomial", 1, 2),
        ("poisson", 0, 2.5),
        ("negative_binomial", 0, -1),
        ("gamma", 1, 0),
        ("lognormal", 1, 0),
        ("beta", 0.5, 1),
        ("gaussian", 1, "Inf"),
        ("gaussian", 1, "<0.1"),
    ],
)
def test_support(design, family, valid, invalid):
    with assert_raises_error("invalid_data", "'y'", "row 2"):
        design("y ~ 1", {"y": [valid, invalid]}, family)


@pytest.mark.parametrize("cells", [["yes", "yes"], ["yes", "no", "maybe"]])
def test_binary_text_needs_two_levels(design, cells):
    with assert_raises_error("invalid_data", "`levels`"):
        design("y ~ 1", {"y": cells}, "binomial")


@pytest.mark.parametrize("terms", ["a", "0 + a"])
def test_ordinal_has_no_intercept(design, terms):
    d = design(f"y ~ {terms}", {"y": [10, 2, 5], "a": list("pqq")}, "ordinal")
    assert (d.fixed_names, d.y.tolist(), d.n_categories) == (("aq",), [2, 0, 1], 3)
    assert design("y ~ a", {"a": ["p"]}, "ordinal", response=False, levels=d.spec.levels).n_categories == 3


def test_ordinal_text_must_be_listed(design):
    with assert_raises_error("invalid_data", "`levels`"):
        design("y ~ 1", {"y": ["low", "high"]}, "ordinal")


def test_missing_cells(design):
    data = {"id": [1, 2, 2, 3], "y": [None, 1, 2, 3], "x": [None, 1, "NA", 1]}
    with assert_raises_error("invalid_data", "'x'", "row 3"):
        design("y ~ x + (1 | id)", data)
    d = design("y ~ x + (1 | id)", data, missing="drop")
    assert (d.rows.tolist(), d.n_skipped, d.groupings[0].labels.tolist()) == ([2, 4], 2, ["2", "3"])
    with assert_raises_error("invalid_data", "No row"):
        design("y ~ 1", {"y": [None]})


def test_censoring(design):
    assert design("y ~ 1", {"y": [1, 2, 3], "c": [0, 1, -1]}, censoring="c").censoring.tolist() == [0, 1, -1]
    with assert_raises_error("invalid_data", "'c'", "row 2"):
        design("y ~ 1", {"y": [1, 2], "c": [0, 2]}, censoring="c")
