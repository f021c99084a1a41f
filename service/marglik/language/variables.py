"""A variable of a formula: a column, or a row-wise expression of columns."""

from dataclasses import dataclass, field

from marglik.language.arithmetic import ExpressionTranslator
from marglik.language.syntax import COMPARISONS, SyntaxNode, build_formula_error
from marglik.numerics.symbolic import Expr
from marglik.tables.cells import quote_text


@dataclass(frozen=True)
class Variable:
    key: str  # equal for equivalent spellings
    label: str = field(compare=False)  # "factor(period)": the prefix of its coefficients' names
    name: str = field(compare=False)  # "period": its column, or its arithmetic; its key in `levels`
    expression: Expr | None = field(compare=False)  # None for a plain column
    inputs: tuple[Expr, ...] = field(compare=False)
    is_factor: bool = field(compare=False)  # marked by factor()
    is_logical: bool = field(compare=False)  # true or false, which R codes as a factor

    @property
    def columns(self) -> list[str]:
        return [self.name] if self.expression is None else [symbol.value[1] for symbol in self.inputs]


def parse_variable(node: SyntaxNode) -> Variable:
    is_factor = node.is_call("factor", "as.factor")
    if is_factor and node.tags != ("",):
        raise build_formula_error(
            f"{quote_text(node.text)} takes one column. List its levels in `levels`, reference first."
        )
    inner = (node.args[0] if is_factor else node).strip_parentheses()
    if inner.kind == "name":
        return Variable(node.key, node.label, inner.value, None, (), is_factor, False)
    translator = ExpressionTranslator()
    expression = translator.translate_node(inner)
    inputs = tuple(translator.inputs)
    return Variable(node.key, node.label, inner.text, expression, inputs, is_factor, _is_logical(inner))


def _is_logical(node: SyntaxNode) -> bool:
    if node.kind == "parentheses" or node.is_call("I"):
        return _is_logical(node.args[0])
    if node.is_call("ifelse"):
        return all(map(_is_logical, node.args[1:]))
    is_negation = node.kind == "unary" and node.value == "!"
    return is_negation or node.is_chain(*COMPARISONS, "&", "|") or node.text in ("TRUE", "FALSE")
