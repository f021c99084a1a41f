"""A mean of either sign as the difference of two smooth positive functions, since the integrator works with logs.

mean = (hypot(mean, s) + mean) / 2 - (hypot(mean, s) - mean) / 2, and the two logs are log(s / 2) +- asinh(mean / s).
"""

import functools

from marglik.model.model import Model
from marglik.model.predictors import NonlinearPredictor
from marglik.moments.conditional import has_link_mean
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr, symbol

SMOOTHING_SCALE = symbol("column", "expectation", "smoothing scale")  # s, of the order of |mean|
MIN_SMOOTHING_SCALE = 1e-150  # keeps s positive, and its square representable
_MAX_ASINH_ARGUMENT = 1e100  # above it asinh(x) = log(2 x) to rounding, and x^2 approaches overflow
_MIN_ASINH_ARGUMENT = 1e-6  # below it asinh(x) = x to a relative error of x^2 / 6
_NONNEGATIVE_OPERATIONS = ("exp", "sqrt", "absolute", "logistic", "softplus", "less", "pk1", "pk2")


def build_log_parts(mean: Expr) -> tuple[Expr, Expr]:
    """Return the logs of the positive part and of the negative part."""
    x = sym.absolute(mean) / SMOOTHING_SCALE
    magnitude = sym.where(sym.less(x, _MAX_ASINH_ARGUMENT), sym.log(x + sym.sqrt(1 + x * x)), sym.log(2 * x))
    # The series is used near 0, where |mean| is not differentiable.
    signed = sym.where(sym.less(mean, 0), -magnitude, magnitude)
    asinh = sym.where(sym.less(x, _MIN_ASINH_ARGUMENT), mean / SMOOTHING_SCALE, signed)
    return sym.log(0.5 * SMOOTHING_SCALE) + asinh, sym.log(0.5 * SMOOTHING_SCALE) - asinh


@functools.lru_cache(256)
def has_nonnegative_mean(model: Model) -> bool:
    """Return True if the family, the link or the expression proves that E[Y | b] >= 0."""
    predictor = model.predictor
    if model.family.mean_range[0] >= 0:
        return not predictor.is_additive
    if not has_link_mean(model.family):
        return False
    if isinstance(predictor, NonlinearPredictor):
        return _is_nonnegative(predictor.expression)
    return predictor.is_linear and not predictor.is_additive


def _is_nonnegative(expression: Expr) -> bool:
    is_proven: dict[Expr, bool] = {}
    for node in sym.sort_topologically([expression]):
        arguments = [is_proven[argument] for argument in node.args]
        if node.op == "constant":
            is_proven[node] = node.value >= 0
        elif node.op in ("add", "multiply", "divide"):
            is_proven[node] = all(arguments) or (node.op == "multiply" and node.args[0] is node.args[1])
        elif node.op in ("power", "where"):
            is_proven[node] = arguments[0] if node.op == "power" else all(arguments[1:])
        else:
            is_proven[node] = node.op in _NONNEGATIVE_OPERATIONS
    return is_proven[expression]
