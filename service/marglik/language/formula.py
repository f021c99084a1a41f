"""A parsed formula: its response, its linear predictor or nonlinear mean, and its random terms."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context
from marglik.language.arithmetic import ExpressionTranslator
from marglik.language.syntax import FORMULA_POINTER, SyntaxNode, build_formula_error, parse_syntax_tree
from marglik.language.terms import Terms, expand_terms
from marglik.language.variables import Variable, parse_variable
from marglik.numerics.symbolic import Expr
from marglik.tables.cells import quote_text


@dataclass(frozen=True)
class RandomTerm:
    group: str  # "id:visit"
    columns: tuple[str, ...]  # ("id", "visit")
    effects: Terms  # under a nonlinear mean, its parameters and no intercept; empty in (0 | id)
    is_correlated: bool


@dataclass(frozen=True, eq=False)
class Formula:
    response: tuple[Variable, ...]  # two for cbind(); none for a one-sided formula
    fixed: Terms  # empty under a nonlinear mean
    random: tuple[RandomTerm, ...]
    # A nonlinear mean. Every name in it is a "column" symbol; the design decides which are parameters.
    mean: Expr | None = None
    mean_inputs: tuple[Expr, ...] = ()
    kinetics: Expr | None = None  # the mean's call of pk1 or pk2

    @property
    def is_nonlinear(self) -> bool:
        return self.mean is not None

    @cached_property
    def covariates(self) -> list[Variable]:
        """The variables of the linear predictor, fixed or random."""
        if self.is_nonlinear:  # its random terms name parameters
            return []
        parts = [self.fixed, *(term.effects for term in self.random)]
        return list(dict.fromkeys(variable for part in parts for variable in part.variables))

    @cached_property
    def inputs(self) -> list[Expr]:
        """The symbols that any arithmetic in the formula reads."""
        variables = [*self.response, *self.covariates, *self.fixed.offsets]
        return list(
            dict.fromkeys([*(symbol for variable in variables for symbol in variable.inputs), *self.mean_inputs])
        )

    @cached_property
    def names(self) -> list[str]:
        """Every name that can refer to a column or to a key of `levels`."""
        variables = [*self.response, *self.covariates, *self.fixed.offsets]
        names = [name for variable in variables for name in (variable.name, *variable.columns)]
        names += [symbol.value[1] for symbol in self.mean_inputs]
        return list(dict.fromkeys(names + [column for term in self.random for column in term.columns]))


def parse_formula(text: str) -> Formula:
    settings = get_execution_context().settings
    if len(text) > settings.max_formula_length:
        raise MarglikError(
            "too_large",
            f"The formula is longer than {settings.max_formula_length:,} characters. "
            "Shorten it, or raise MARGLIK_MAX_FORMULA_LENGTH.",
            FORMULA_POINTER,
        )
    return _parse_cached(text, settings.max_formula_depth, settings.max_coefficients)


@lru_cache(maxsize=256)
def _parse_cached(text: str, max_depth: int, max_terms: int) -> Formula:
    tree = parse_syntax_tree(text, max_depth)
    if tree.kind == "unary" and tree.value == "~":
        return _parse_linear((), tree.args[0], max_terms)
    if not tree.is_chain("~") or len(tree.args) > 3:
        raise build_formula_error("A formula is `response ~ terms`, or `response ~ mean ~ random terms`.")
    response = _parse_response(tree.args[0])
    if len(tree.args) == 2:
        return _parse_linear(response, tree.args[1], max_terms)
    return _parse_nonlinear(response, tree.args[1], tree.args[2], max_terms)


def _parse_response(node: SyntaxNode) -> tuple[Variable, ...]:
    if node.is_call("cbind") and len(node.args) != 2:
        raise build_formula_error("cbind() takes two arguments: successes and failures.")
    response = tuple(map(parse_variable, node.args if node.is_call("cbind") else [node]))
    if not any(part.columns for part in response):
        raise build_formula_error(f"The response {quote_text(node.text)} names no column.")
    return response


def _parse_linear(response: tuple[Variable, ...], node: SyntaxNode, max_terms: int) -> Formula:
    if node.is_chain("|", "||"):
        raise build_formula_error("A random term needs its own parentheses, as in y ~ x + (1 | id).")
    fixed, random_nodes = expand_terms(node, max_terms)
    if len(response) == 1 and response in fixed.terms:
        raise build_formula_error(f"{quote_text(response[0].label)} is both the response and a term. Remove the term.")
    return Formula(
        response, fixed, tuple(term for each in random_nodes for term in _parse_random_term(each, max_terms))
    )


def _parse_nonlinear(response: tuple[Variable, ...], mean: SyntaxNode, random: SyntaxNode, max_terms: int) -> Formula:
    translator = ExpressionTranslator(in_mean=True)
    expression = translator.translate_node(mean)
    other_terms, random_nodes = expand_terms(random, max_terms)
    if other_terms.terms or other_terms.offsets:
        raise build_formula_error("A formula's third part holds random terms and nothing else, as in (lcl + lv | ID).")
    if translator.kinetics is not None and not random_nodes:
        raise build_formula_error(
            "Doses belong to a subject. Name it in the formula's third part: (0 | ID) adds no effect."
        )
    terms = tuple(term for each in random_nodes for term in _parse_random_term(each, max_terms, allow_intercept=False))
    return Formula(response, Terms(False, (), ()), terms, expression, tuple(translator.inputs), translator.kinetics)


def _parse_random_term(node: SyntaxNode, max_terms: int, *, allow_intercept: bool = True) -> list[RandomTerm]:
    effects, nested_random_nodes = expand_terms(node.args[0], max_terms)
    if len(node.args) > 2 or nested_random_nodes or effects.offsets:
        raise build_formula_error(
            f"{quote_text(node.text)} is not a random term. Write (effects | group), without offsets."
        )
    if effects.has_intercept and not allow_intercept and not effects.terms:
        raise build_formula_error(
            f"{quote_text(node.text)} has no effect in it, since a nonlinear mean has no intercept. Write (a | id), "
            "where a is a parameter of the mean, or (0 | id) to name the subject alone."
        )
    effects = Terms(effects.has_intercept and allow_intercept, effects.terms, ())
    return [
        RandomTerm(
            ":".join(part.label for part in group),
            tuple(part.name for part in group),
            effects,
            is_correlated=node.tags == ("|",),
        )
        for group in _parse_groups(node.args[1])
    ]


def _parse_groups(node: SyntaxNode) -> list[list[Variable]]:
    """Expand `id`, `centre:id` or `centre/id/visit` to groupings, each a list of columns."""
    node = node.strip_parentheses()
    if node.is_chain(":", "/") and "*" not in node.tags:
        groups: list[list[Variable]] = []
        for part in node.args:
            outer = groups[-1] if groups else []
            inner = [list(dict.fromkeys(outer + group)) for group in _parse_groups(part)]
            groups = groups + inner if node.tags[0] == "/" else groups[:-1] + inner
        return groups
    if node.kind in ("name", "call") and (column := parse_variable(node)).expression is None:
        return [[column]]
    raise build_formula_error(f"{quote_text(node.text)} is not a group. Write a column, or columns joined by : or /.")
