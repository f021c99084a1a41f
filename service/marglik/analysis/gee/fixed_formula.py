"""Removes the random terms from a formula's text."""

from marglik.execution.context import get_execution_context
from marglik.language.syntax import SyntaxNode, parse_syntax_tree


def remove_random_terms(formula: str) -> str:
    response, terms = parse_syntax_tree(formula, get_execution_context().settings.max_formula_depth).args
    return f"{response.text} ~ {_format_fixed_terms(terms) or '1'}"


def _format_fixed_terms(node: SyntaxNode) -> str:
    if node.is_chain("|", "||"):
        return ""
    if node.kind == "parentheses":
        return (inner := _format_fixed_terms(node.args[0])) and f"({inner})"
    if node.kind == "unary":
        return (inner := _format_fixed_terms(node.args[0])) and node.value + inner
    if node.is_chain("+", "-"):
        signed = zip(("+", *node.tags), map(_format_fixed_terms, node.args), strict=True)
        return " ".join(f"{sign} {text}" for sign, text in signed if text).removeprefix("+ ")
    return node.text
