"""A nonlinear mean that is affine in its effects, such as a growth curve with a random asymptote.

f(theta + b) = f(theta) + z'b with z = df / dtheta, so the closed forms of the identity link apply.
"""

import functools
from collections.abc import Iterable

import numpy as np

from marglik.design.design import Design
from marglik.model.effects.layout import get_z_column
from marglik.model.model import Model
from marglik.model.parameters import ParameterValues
from marglik.model.predictors import NonlinearPredictor
from marglik.moments.linear.rows import LinearRows
from marglik.moments.row_moments import require_finite
from marglik.numerics import symbolic as sym
from marglik.numerics.arrays import evaluate_expressions
from marglik.numerics.calculus import differentiate_by
from marglik.numerics.symbolic import Expr, sort_topologically, symbol
from marglik.quadrature.expectations.adaptive import select_rows

_AFFINE_OPERATIONS = ("add", "subtract", "negate", "multiply", "divide")


@functools.lru_cache(256)
def is_affine(model: Model) -> bool:
    """Return False also for a bounded support, since the effects could move the mean outside it."""
    predictor = model.predictor
    if not isinstance(predictor, NonlinearPredictor) or predictor.has_dynamics:
        return False
    if not model.family.support.is_real_line or model.family.link.name != "identity":
        return False
    random_nodes = set(_get_random_parameters(model).values())
    for node in sort_topologically([predictor.expression]):
        is_random = [argument in random_nodes for argument in node.args]
        if any(is_random):
            is_product, is_quotient = node.op == "multiply" and all(is_random), node.op == "divide" and is_random[1]
            if node.op not in _AFFINE_OPERATIONS or is_product or is_quotient:
                return False
            random_nodes.add(node)
    return True


def _get_random_parameters(model: Model) -> dict[Expr, Expr]:
    """Map each z column to the parameter that its effect is added to."""
    return {
        get_z_column(group, index): symbol("parameter", term)
        for group, distribution in enumerate(model.distributions)
        for index, term in enumerate(distribution.effects.terms)
    }


class AffineRows(LinearRows):
    def __init__(self, model: Model, design: Design, rows: slice = slice(None)) -> None:
        super().__init__(model, design, rows)
        assert isinstance(model.predictor, NonlinearPredictor)
        mean = model.predictor.expression
        self._columns = select_rows({symbol("column", name): column for name, column in design.columns.items()}, rows)
        slopes = {z: differentiate_by(mean, parameter) for z, parameter in _get_random_parameters(model).items()}
        self._definitions = {self.eta_column: mean} | slopes

    def build_inputs(self, values: ParameterValues) -> dict[Expr, np.ndarray | float]:
        columns = self._evaluate_columns(self._definitions.values(), values)
        require_finite("typical subject's mean", columns, self.row_numbers)
        return {**values.inputs, **dict(zip(self._definitions, columns, strict=True))}

    def differentiate_mean(self, values: ParameterValues, indices: list[int]) -> np.ndarray:
        """Differentiate the marginal mean in these fixed parameters, whose scales suit no single difference step."""
        expected_shift = self.shift.sum_moments(lambda distribution, z: distribution.build_expectation(z))
        (mean,) = sym.substitute([self.eta_column + expected_shift], self._definitions)
        parameters = self.model.parameter_space.internal_symbols
        return self._evaluate_columns([differentiate_by(mean, parameters[index]) for index in indices], values)

    def _evaluate_columns(self, expressions: Iterable[Expr], values: ParameterValues) -> np.ndarray:
        columns = evaluate_expressions(expressions, {**values.inputs, **self._columns})
        return np.broadcast_to(columns, (len(columns), len(self.row_numbers)))  # the mean may read no column
