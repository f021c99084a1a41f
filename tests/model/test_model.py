"""The structure of a model: its predictor's type and traits, its effect layout and its parameter sections."""

import numpy as np
import pytest

from marglik.language.spec import ModelSpec
from marglik.model.block import Block
from marglik.model.endpoint import Endpoint
from marglik.model.model import get_model
from marglik.model.predictors import (
    DynamicsPredictor,
    LinearPredictor,
    MarginalizedPredictor,
    NonlinearPredictor,
    Predictor,
)
from marglik.model.preparation import prepare_design
from marglik.quadrature.integrand import Shape
from marglik.tables.inline import read_columns

COLUMNS = {
    "id": [1, 1, 1, 2, 2, 2],
    "visit": [1, 1, 2, 1, 2, 2],
    "x": [0.5, 1, 2, -1, 0, 3],
    "y": [0, 1, 1, 2, 0, 2],
    "o": [1, 2, 3, 4, 5, 6],
}
DOSING_COLUMNS = {"ID": [1, 1], "TIME": [0, 1], "AMT": [10, 0], "DV": [None, 1]}


def build_block(formula, family="gaussian", construction="subject", columns=COLUMNS, **options):
    design = prepare_design(read_columns(columns), ModelSpec(formula=formula, family=family, **options))
    return Block(get_model(design, construction), design)


@pytest.mark.parametrize(
    ("formula", "options", "predictor_type", "shape"),
    [
        ("y ~ x + (1 | id)", {}, LinearPredictor, Shape.QUADRATIC),
        ("y ~ x + (1 | id)", {"family": "poisson", "marginalized": True}, MarginalizedPredictor, Shape.CONCAVE),
        ("y ~ a * x ~ (a | id)", {}, NonlinearPredictor, Shape.GENERAL),
        ("DV ~ pk1(cl = a, v = b) ~ (a | ID)", {"columns": DOSING_COLUMNS}, DynamicsPredictor, Shape.GENERAL),
    ],
)
def test_formula_selects_predictor_type(formula, options, predictor_type, shape):
    (endpoint,) = build_block(formula, **options).model.endpoints
    assert type(endpoint.predictor) is predictor_type
    assert endpoint.shape == shape


def test_new_predictor_enables_no_shortcut():
    class CustomPredictor(Predictor):
        def build_value(self, layout, centred):
            raise NotImplementedError

    model = build_block("y ~ x + (1 | id)").model
    predictor = CustomPredictor("mean", model.predictor.parameters)
    endpoint = Endpoint(model.family, predictor, None)
    assert endpoint.shape == Shape.GENERAL
    assert not (endpoint.is_concave or endpoint.has_unimodal_rows or endpoint.has_reliable_curvature({}))
    assert not predictor.is_additive
    assert predictor.linear_coefficient_count == 0
    assert predictor.build_unsupported_error("starting values").code == "unsupported_model"


def test_two_linear_predictors_have_separate_columns():
    block = build_block("y ~ x + offset(o) + (1 | id)")
    mean = block.model.predictor
    other = LinearPredictor("dispersion", ["dispersion:(Intercept)", "dispersion:x"], mean.link)
    columns = mean.compute_columns(block.design, np.array([1.0, 2.0]), {})
    columns |= other.compute_columns(block.design, np.array([0.0, -1.0]), {})
    x, offset = np.array(COLUMNS["x"]), np.array(COLUMNS["o"])
    np.testing.assert_array_equal(columns[mean.column], 1 + 2 * x + offset)
    np.testing.assert_array_equal(columns[other.column], offset - x)


@pytest.mark.parametrize(
    ("construction", "coordinate_count", "integral_counts"),
    [("subject", 3, [1, 1]), ("observation", 1, [3, 3]), ("conditional", 0, [1, 1])],
)
def test_construction_determines_integrals(construction, coordinate_count, integral_counts):
    block = build_block("y ~ x + (x | id) + (1 | id:visit)", "poisson", construction)
    assert block.model.coordinate_count == coordinate_count
    assert block.integral_counts.tolist() == integral_counts


def test_sections_of_named_and_internal_vectors():
    """Without a rate, the gamma distribution has one named parameter and two internal ones."""
    model = build_block(
        "y ~ x + (1 | id) + (1 | id:visit)", random_effects={"id": {"distribution": "gamma"}}, residual_error="combined"
    ).model
    values = model.read_parameters(
        {"var(1|id:visit)": 49, "shape(1|id)": 5, "cv(residual)": 4, "sd(residual)": 3, "x": 2, "(Intercept)": 1}
    )
    named, internal = values.transform.sections, model.parameter_space.sections
    assert values.names[named.fixed] == values.names[named.locations] == ["(Intercept)", "x"]
    assert values.names[named.residual] == ["sd(residual)", "cv(residual)"]
    assert [values.named[section].tolist() for section in named.distributions] == [[5], [49]]
    assert [values.internal[section].tolist() for section in internal.distributions] == [[5, 5], [7]]
    assert values.internal[internal.non_fixed].tolist() == [3, 4, 5, 5, 7]


def test_sections_of_thresholds_and_correlation():
    space = build_block("y ~ x + (1 | id)", "ordinal").model.parameter_space
    assert [each.kind for each in space.parameters[space.sections.locations]] == ["coefficient", *["threshold"] * 2]
    space = build_block("y ~ x + (0 | id)", residual_correlation={"structure": "exchangeable"}).model.parameter_space
    assert [each.name for each in space.parameters[space.sections.correlation]] == ["cor(residual)"]
    assert space.parameters[space.sections.effects] == []
