"""What a sentence calls each coefficient."""

import pytest

from marglik.analysis.quantities import describe_quantities
from marglik.language.spec import ModelSpec
from marglik.model.preparation import prepare_design
from marglik.tables.inline import read_columns

COLUMNS = {"id": [1, 1, 2, 2], "arm": list("aabb"), "time": [0, 1, 2, 4], "age": [3, 1, 2, 5], "y": ["no", "yes"] * 2}


@pytest.mark.parametrize(
    ("terms", "name", "measure", "expected"),
    [
        ("arm + time", "armb", "odds_ratio", "odds ratio for armb"),
        ("arm * time", "armb", "odds_ratio", "odds ratio for armb at time 0"),
        ("arm * time", "time", "hazard_ratio", "hazard ratio for time at arm a"),
        ("arm * time", "armb:time", "odds_ratio", "ratio of odds ratios for armb:time"),
        ("arm * time", "armb:time", "difference", "difference of differences for armb:time"),
        ("arm * time * age", "armb", "difference", "coefficient of armb at time 0 and age 0"),
        ("arm * time * age", "armb:time", "odds_ratio", "ratio of odds ratios for armb:time at age 0"),
        ("arm * time * age", "armb:time:age", "odds_ratio", "ratio of ratios of odds ratios for armb:time:age"),
        ("arm + arm:time", "arma:time", "odds_ratio", "odds ratio for arma:time"),
        ("0 + arm", "armb", "odds_ratio", "coefficient of armb"),
        ("time + I(time^2)", "time", "odds_ratio", "odds ratio for time with I(time^2) held fixed"),
    ],
)
def test_quantity_names_its_order_conditions_and_event(terms, name, measure, expected):
    design = prepare_design(read_columns(COLUMNS), ModelSpec(formula=f"y ~ {terms} + (1 | id)", family="binomial"))
    quantity = describe_quantities(design, measure)[name]
    assert quantity.text == f"{expected} (event: y = yes)"
    assert quantity.is_ratio == ("ratio" in expected)
