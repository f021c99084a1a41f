"""Translates the arithmetic in a formula to a symbolic expression.

A name becomes symbol("column", name), and `arm == "B"` becomes symbol("level", "arm", "B").
`as.numeric(x)` becomes symbol("numeric", "x"), since only the table shows whether x is a factor, and
`as.numeric(factor(x))` becomes symbol("code", "x").
"""

import math
import operator
from collections.abc import Callable
from functools import reduce

from marglik.errors import MarglikError
from marglik.language.syntax import COMPARISONS, FORMULA_POINTER, SyntaxNode, build_formula_error
from marglik.numerics import symbolic as sym
from marglik.numerics.symbolic import Expr
from marglik.tables.cells import quote_text

# The argument names in the order of the expression's operands. The last three are optional, and then ABSENT.
KINETICS = {"pk1": ("cl", "v", "ka", "lag", "f"), "pk2": ("cl", "v", "q", "v2", "ka", "lag", "f")}
ABSENT = sym.symbol("absent")

_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "I": lambda x: x,
    "as.numeric": lambda x: x,
    "exp": sym.exp,
    "expm1": sym.expm1,
    "log": sym.log,
    "log1p": sym.log1p,
    "log2": lambda x: sym.log(x) / math.log(2),
    "log10": lambda x: sym.log(x) / math.log(10),
    "sqrt": sym.sqrt,
    "abs": sym.absolute,
    "sin": sym.sin,
    "cos": sym.cos,
    "plogis": sym.logistic,
}
_EXTREMES = {"pmin": sym.minimum, "pmax": sym.maximum}
_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
}
_LOGIC: dict[str, Callable[[Expr, Expr], Expr]] = {
    "<": sym.less,
    "<=": sym.less_equal,
    ">": lambda a, b: sym.less(b, a),
    ">=": lambda a, b: sym.less_equal(b, a),
    "==": sym.equal,
    "!=": lambda a, b: 1 - sym.equal(a, b),
    "&": lambda a, b: (1 - sym.equal(a, 0)) * (1 - sym.equal(b, 0)),
    "|": lambda a, b: 1 - sym.equal(a, 0) * sym.equal(b, 0),
}
# R functions whose value depends on other rows, with what the error message suggests instead.
_CROSS_ROW_ALTERNATIVES = {
    "scale": "I((x - 50) / 10), with your own centre and scale",
    "poly": "x + I(x^2)",
    "cut": "I(x > 10), or a column of categories",
    **dict.fromkeys(("ns", "bs", "rcs", "s"), "x + pmax(x - 10, 0), or the basis as columns"),
    **dict.fromkeys(("mean", "median", "sd", "var", "sum"), "the number itself"),
    **dict.fromkeys(("min", "max"), "the number itself, or pmin() and pmax() within a row"),
    **dict.fromkeys(("lag", "diff", "cumsum", "rank"), "its values as a column"),
}


class ExpressionTranslator:
    """Translates expressions, and collects their inputs in order of appearance."""

    def __init__(self, *, in_mean: bool = False) -> None:
        self.in_mean = in_mean
        self.inputs: dict[Expr, None] = {}
        self.kinetics: Expr | None = None

    def translate_node(self, node: SyntaxNode) -> Expr:
        match node.kind:
            case "number":
                if math.isinf(float(node.value)):
                    raise build_formula_error(f"The number {quote_text(node.text)} is too large.")
                return sym.as_expression(float(node.value))
            case "name" if node.text in ("TRUE", "FALSE"):
                return sym.as_expression(node.text == "TRUE")
            case "name":
                return self._register_input("column", node.value)
            case "parentheses":
                return self.translate_node(node.args[0])
            case "unary" if node.value != "~":
                x = self.translate_node(node.args[0])
                if node.value == "!":
                    return self._propagate_nan(sym.equal(x, 0), x)
                return -x if node.value == "-" else x
            case "chain":
                return self._translate_chain(node)
            case "call":
                return self._translate_call(node)
        raise build_formula_error(f'{quote_text(node.text)} is not a number. Quoted text is only compared: arm == "B".')

    def _register_input(self, *key: str) -> Expr:
        self.inputs[name := sym.symbol(*key)] = None
        return name

    def _propagate_nan(self, result: Expr, *operands: Expr) -> Expr:
        """Return `result`, or NaN where a computed operand is NaN, so that the covariate log(-1) > 0 is not false."""
        for x in operands:
            if x.args and not self.in_mean:
                result = sym.where(sym.equal(x, x), result, x)
        return result

    def _translate_chain(self, node: SyntaxNode) -> Expr:
        if node.is_chain(*COMPARISONS) and len(node.args) > 2:
            raise build_formula_error(f"{quote_text(node.text)} chains comparisons. Join them with &.")
        operands_by_kind = {arg.kind: arg.value for arg in node.args}
        if node.is_chain("==", "!=") and set(operands_by_kind) == {"name", "string"}:
            is_level = self._register_input("level", operands_by_kind["name"], operands_by_kind["string"])
            return is_level if node.tags[0] == "==" else 1 - is_level
        result = self.translate_node(node.args[0])
        for op, arg in zip(node.tags, node.args[1:], strict=True):
            right = self.translate_node(arg)
            if op in _ARITHMETIC:
                result = _ARITHMETIC[op](result, right)
            elif op in _LOGIC:
                result = self._propagate_nan(_LOGIC[op](result, right), result, right)
            else:
                raise build_formula_error(f"'{op}' has no meaning in arithmetic such as {quote_text(node.text)}.")
        return result

    def _translate_call(self, node: SyntaxNode) -> Expr:
        name = node.value
        if name in KINETICS:
            return self._translate_kinetics_call(node)
        if name not in (*_FUNCTIONS, *_EXTREMES, "ifelse"):
            raise _build_unknown_function_error(name)
        if any(node.tags) and (name, node.tags) != ("log", ("", "base")):
            raise build_formula_error(f"{name}() takes its arguments by position, without names.")
        if name == "as.numeric" and len(node.args) == 1 and (converted := self._convert_column(node.args[0])):
            return converted
        args = [self.translate_node(arg) for arg in node.args]
        if name in _FUNCTIONS and len(args) == 1:
            return _FUNCTIONS[name](args[0])
        if name == "log" and len(args) == 2:
            return sym.log(args[0]) / sym.log(args[1])
        if name in _EXTREMES and len(args) > 1:
            return self._propagate_nan(reduce(_EXTREMES[name], args), *args)
        if name == "ifelse" and len(args) == 3:
            return self._propagate_nan(sym.where(*args), args[0])
        expected = "one argument" if name in _FUNCTIONS else "three" if name == "ifelse" else "two or more"
        raise build_formula_error(f"{quote_text(node.text)} has {len(args)} arguments, and {name}() takes {expected}.")

    def _convert_column(self, node: SyntaxNode) -> Expr | None:
        """Return as.numeric() of `x`, `factor(x)` or `as.character(x)`; None for any other argument."""
        node, kind = _unwrap_identity(node), "numeric"
        if node.is_call("factor", "as.factor", "as.character") and node.tags == ("",):
            node, kind = _unwrap_identity(node.args[0]), "column" if node.value == "as.character" else "code"
        is_column = node.kind == "name" and node.text not in ("TRUE", "FALSE")
        return self._register_input(kind, node.value) if is_column else None

    def _translate_kinetics_call(self, node: SyntaxNode) -> Expr:
        name, names = node.value, KINETICS[node.value]
        if not self.in_mean:
            raise build_formula_error(
                f"{name}() belongs in a three-part formula: response ~ {name}(...) ~ random terms."
            )
        if len(set(node.tags)) < len(node.tags) or not set(names[:-3]) <= set(node.tags) <= set(names):
            raise build_formula_error(
                f"{name}() takes the named arguments {', '.join(names[:-3])} and optionally ka, lag and f, "
                f"each once, as in {name}(cl = exp(lcl), ...). It was given "
                f"{', '.join(tag or 'one without a name' for tag in node.tags) or 'none'}."
            )
        arguments = {tag: self.translate_node(arg) for tag, arg in zip(node.tags, node.args, strict=True)}
        if self.kinetics is not None:
            raise MarglikError("unsupported_model", "A mean may call pk1() or pk2() only once.", FORMULA_POINTER)
        self.kinetics = sym.apply_operation(name, *(arguments.get(tag, ABSENT) for tag in names))
        return self.kinetics


def _unwrap_identity(node: SyntaxNode) -> SyntaxNode:
    """Remove any enclosing parentheses and calls of I()."""
    node = node.strip_parentheses()
    return _unwrap_identity(node.args[0]) if node.is_call("I") and node.tags == ("",) else node


def _build_unknown_function_error(name: str) -> MarglikError:
    if name in _CROSS_ROW_ALTERNATIVES:
        return build_formula_error(
            f"{name}() depends on the other rows, so its coefficient would change meaning with the table. "
            f"Write {_CROSS_ROW_ALTERNATIVES[name]}."
        )
    if name in ("factor", "as.factor", "offset", "cbind"):
        return build_formula_error(f"{name}() must be a whole term of a linear formula, not part of arithmetic.")
    if name in ("relevel", "ordered", "C"):
        return build_formula_error(f"{name}() is not available. List the column's levels in `levels`, reference first.")
    names = ", ".join([*_FUNCTIONS, *_EXTREMES, "ifelse", "factor", "offset", *KINETICS])
    return build_formula_error(f"The formula calls {quote_text(name)}, which is not one of its functions: {names}.")
