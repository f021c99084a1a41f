"""Derivatives of a nonlinear mean that passes through an infinite intermediate value."""

import math

from marglik.language.arithmetic import KINETICS
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr

_CAN_BE_INFINITE = ("divide", "log", "power")
# For each operation, the index of the argument whose infinite value can give a finite result.
_SATURATING_ARGUMENT = {"divide": 1, "exp": 0, "expm1": 0, "logistic": 0, "softplus": 0, "power": 0}


def guard_limits(mean: Expr) -> Expr:
    """Return `mean` with a derivative of 0 wherever a function of it has reached its limit at infinity.

    1 / (1 + (ec50 / c)^g) is exactly 0 at c = 0, but the chain rule gives 0 * inf there.
    """
    calls = [node for node in sym.sort_topologically([mean]) if node.op in KINETICS]
    guarded: dict[Expr, Expr] = {call: call for call in calls}
    unbounded: set[Expr] = set()
    for node in sym.sort_topologically([mean], calls):
        arguments = [guarded[argument] for argument in node.args]
        guarded[node] = value = sym.apply_operation(node.op, *arguments) if arguments else node
        if (node.op in _CAN_BE_INFINITE and not _is_never_singular(node)) or not unbounded.isdisjoint(node.args):
            unbounded.add(node)
        if (index := _SATURATING_ARGUMENT.get(node.op)) is not None and node.args[index] in unbounded:
            guarded[node] = sym.where(
                sym.less(sym.absolute(arguments[index]), math.inf), value, sym.stop_gradient(value)
            )
    return guarded[mean]


def _is_never_singular(node: Expr) -> bool:
    return node.args[node.op == "divide"].op in ("constant", "exp")
