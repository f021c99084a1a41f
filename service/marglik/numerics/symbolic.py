"""Expression graphs, in which formulas, densities and dosing are each written once.

Nodes are interned (hash-consed): structurally equal expressions are one object, so common subexpressions are shared
and `is` tests equality. The arithmetic operators fold constants and remove identities such as x + 0.
"""

import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Union
from weakref import WeakValueDictionary

from marglik.execution.context import get_execution_context

Operand = Union["Expr", float]


class Expr:
    __slots__ = ("__weakref__", "args", "op", "value")
    __array_ufunc__ = None  # so that a NumPy scalar defers to the operators below
    op: str
    args: tuple[Expr, ...]
    value: Any  # a constant's number, or a symbol's key

    def __add__(self, other: Operand) -> Expr:
        return _add(self, as_expression(other))

    def __sub__(self, other: Operand) -> Expr:
        return _subtract(self, as_expression(other))

    def __mul__(self, other: Operand) -> Expr:
        return _multiply(self, as_expression(other))

    def __truediv__(self, other: Operand) -> Expr:
        return _divide(self, as_expression(other))

    def __pow__(self, other: Operand) -> Expr:
        return _power(self, as_expression(other))

    def __neg__(self) -> Expr:
        if self.op == "constant":
            return as_expression(-self.value)
        return self.args[0] if self.op == "negate" else apply_operation("negate", self)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Expr:
        return as_expression(other) - self

    def __rtruediv__(self, other: float) -> Expr:
        return as_expression(other) / self

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern_node, (self.op, self.args, self.value)

    def __repr__(self) -> str:
        return f"<{self.op} {self.value!r}>" if not self.args else f"<{self.op}>"


_nodes: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()
_lock = threading.Lock()
_visit_counter = itertools.count(1)
_VISITS_PER_CHECK = 4096  # graph nodes between cancellation checks: a few hundredths of a second


def check_cancellation() -> None:
    """Raise if the request was cancelled. Graph loops call this for each node, since a Hessian can have millions."""
    if not next(_visit_counter) % _VISITS_PER_CHECK:
        get_execution_context().check_cancellation()


def _intern_node(op: str, args: tuple[Expr, ...], value: Hashable = None) -> Expr:
    check_cancellation()
    key = (op, value, *map(id, args))
    with _lock:
        node = _nodes.get(key)
        if node is None:
            node = _nodes[key] = Expr()
            node.op, node.args, node.value = op, args, value
        return node


def as_expression(value: Operand) -> Expr:
    """Return `value`, as a constant node if it is a number. Adding 0.0 turns -0.0 into 0.0."""
    return value if isinstance(value, Expr) else _intern_node("constant", (), float(value) + 0.0)


def symbol(*key: Hashable) -> Expr:
    """Return the input with this `key`, such as symbol("column", "WT"). Its `value` is the key."""
    return _intern_node("symbol", (), key)


def apply_operation(op: str, *args: Operand) -> Expr:
    """Return the node for `op` on `args`, without simplification."""
    return _intern_node(op, tuple(map(as_expression, args)))


ZERO, ONE = as_expression(0), as_expression(1)


def _are_constants(*args: Expr) -> bool:
    return all(arg.op == "constant" for arg in args)


def _add(a: Expr, b: Expr) -> Expr:
    if a is ZERO or b is ZERO:
        return b if a is ZERO else a
    if b.op == "negate":
        return a - b.args[0]
    return as_expression(a.value + b.value) if _are_constants(a, b) else apply_operation("add", a, b)


def _subtract(a: Expr, b: Expr) -> Expr:
    if a is ZERO or b is ZERO:
        return -b if a is ZERO else a
    if b.op == "negate":
        return a + b.args[0]
    return as_expression(a.value - b.value) if _are_constants(a, b) else apply_operation("subtract", a, b)


def _multiply(a: Expr, b: Expr) -> Expr:
    if a is ZERO or b is ZERO:
        return ZERO
    if _are_constants(a, b):
        return as_expression(a.value * b.value)
    if b.op == "constant":
        a, b = b, a
    if a.op == "constant" and abs(a.value) == 1:
        return b if a is ONE else -b
    if a.op == "negate":
        return -(a.args[0] * b)
    return -(a * b.args[0]) if b.op == "negate" else apply_operation("multiply", a, b)


def _divide(a: Expr, b: Expr) -> Expr:
    if a is ZERO or b is ONE:
        return a
    return apply_operation("divide", a, b)


def _power(a: Expr, b: Expr) -> Expr:
    if b.op == "constant" and b.value in (0, 1, 2, 3, 4):
        return math.prod([a] * int(b.value), start=ONE)
    return sqrt(a) if b is as_expression(0.5) else apply_operation("power", a, b)


def _define_function(op: str, doc: str) -> Callable[..., Expr]:
    def build(*args: Operand) -> Expr:
        return apply_operation(op, *args)

    build.__doc__ = doc
    return build


exp = _define_function("exp", "e^x")
expm1 = _define_function("expm1", "e^x - 1")
log1p = _define_function("log1p", "log(1 + x)")
sqrt = _define_function("sqrt", "The square root.")
absolute = _define_function("absolute", "|x|")
floor = _define_function("floor", "The greatest integer <= x.")
sin = _define_function("sin", "The sine.")
cos = _define_function("cos", "The cosine.")
less = _define_function("less", "1 where a < b, else 0.")
less_equal = _define_function("less_equal", "1 where a <= b, else 0.")
equal = _define_function("equal", "1 where a = b, else 0.")
softplus = _define_function("softplus", "log(1 + e^x)")
logistic = _define_function("logistic", "1 / (1 + e^-x)")
log_ndtr = _define_function("log_ndtr", "The log of the standard normal distribution function.")
log_gumbel = _define_function("log_gumbel", "log(1 - exp(-e^x))")
stirling = _define_function("stirling", "lgamma(x) - ((x - 1/2) log x - x + log(2 pi) / 2)")


def log(x: Operand) -> Expr:
    x = as_expression(x)
    return x.args[0] if x.op == "exp" else apply_operation("log", x)


def decay(x: Operand, order: int = 0) -> Expr:
    """Return the integral of s^order exp(-x s) over 0 < s < 1, for x >= 0. At order 0 it is (1 - e^-x) / x."""
    return apply_operation("decay", x, order)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    """Return `if_true` where `condition` is nonzero, and otherwise `if_false`. The unselected branch may be NaN."""
    condition, if_true, if_false = as_expression(condition), as_expression(if_true), as_expression(if_false)
    if condition.op == "constant":
        return if_true if condition.value else if_false
    return if_true if if_true is if_false else apply_operation("where", condition, if_true, if_false)


def minimum(a: Operand, b: Operand) -> Expr:
    return where(less(b, a), b, a)


def maximum(a: Operand, b: Operand) -> Expr:
    return where(less(a, b), b, a)


def stop_gradient(a: Expr) -> Expr:
    """Return an expression with the value of `a` and a derivative of 0."""
    return apply_operation("stop_gradient", a)


def sum_terms(terms: Iterable[Operand]) -> Expr:
    return sum(terms, ZERO)  # type: ignore[return-value]


def sort_topologically(roots: Iterable[Expr], known: Iterable[Expr] = ()) -> list[Expr]:
    """Return the nodes reachable from `roots`, each after its arguments. The search excludes and stops at `known`."""
    order: list[Expr] = []
    seen = set(known)
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            check_cancellation()
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


def find_symbols(*roots: Expr) -> list[Expr]:
    return [node for node in sort_topologically(roots) if node.op == "symbol"]


_BUILDERS: dict[str, Callable[..., Expr]] = {
    "add": _add,
    "subtract": _subtract,
    "multiply": _multiply,
    "divide": _divide,
    "power": _power,
    "negate": Expr.__neg__,
    "where": where,
}


def substitute(roots: Iterable[Expr], replacements: Mapping[Expr, Operand]) -> list[Expr]:
    """Return `roots` with each key of `replacements` replaced by its value, and simplified again."""
    roots = list(roots)
    substituted = {old: as_expression(replacement) for old, replacement in replacements.items()}
    for node in sort_topologically(roots, substituted):
        args = [substituted[arg] for arg in node.args]
        if not args:
            substituted[node] = node
        else:
            substituted[node] = _BUILDERS[node.op](*args) if node.op in _BUILDERS else apply_operation(node.op, *args)
    return [substituted[root] for root in roots]
