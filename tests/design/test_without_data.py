import pytest

from marglik.language.spec import ModelSpec
from marglik.model.preparation import prepare_without_data


@pytest.mark.parametrize(
    ("terms", "levels", "names"),
    [
        ("t + log(s)", None, ["(Intercept)", "t", "log(s)"]),
        ("trt * t", None, ["(Intercept)", "trtB", "trtC", "t", "trtB:t", "trtC:t"]),
        ("0 + arm * t", None, ["armZ", "armB", "t", "armB:t"]),
        ("factor(p) + I(t > 1)", None, ["(Intercept)", "factor(p)2", "I(t > 1)TRUE"]),
        ("arm", {"arm": ["c", "a"]}, ["(Intercept)", "arma"]),
    ],
)
def test_names(terms, levels, names):
    spec = ModelSpec(formula=f"y ~ {terms} + (1 | id)", family="poisson", levels=levels)
    design = prepare_without_data(spec, ["sd(1|id)", *reversed(names)])
    assert sorted(design.fixed_names) == sorted(names)
    assert design.x.shape == (len(names), 0) and design.groupings[0].terms == ("1",)


def test_nonlinear():
    spec = ModelSpec(formula="DV ~ pk1(cl = cl * WT, v = v) ~ (cl | ID)", family="gaussian")
    assert prepare_without_data(spec, ["v", "cl"]).fixed_names == ("cl", "v")
