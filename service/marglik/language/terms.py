"""Expands the operators + - * / : ^ and %in% to terms (Wilkinson and Rogers 1973), in the order that R uses."""

from collections.abc import Iterable
from dataclasses import dataclass

from marglik.errors import MarglikError
from marglik.language.syntax import FORMULA_POINTER, SyntaxNode, build_formula_error
from marglik.language.variables import Variable, parse_variable
from marglik.tables.cells import quote_text

_Term = int  # a set of variables, as a bit mask
# Most products can be duplicates, so the limit on terms alone does not bound the time. This heuristic multiple of that
# limit bounds the number of products formed.
_MAX_PRODUCTS_PER_TERM = 500


@dataclass(frozen=True)
class Terms:
    has_intercept: bool
    terms: tuple[tuple[Variable, ...], ...]  # main effects first, then interactions by their order
    offsets: tuple[Variable, ...]

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(variable for term in self.terms for variable in term))


def expand_terms(node: SyntaxNode, max_terms: int) -> tuple[Terms, list[SyntaxNode]]:
    """Return the fixed terms of a linear predictor, and the syntax nodes of its random terms."""
    algebra = _TermAlgebra(max_terms)
    masks = sorted(algebra.expand_node(node, is_added=True, is_top_level=True), key=int.bit_count)
    variables = list(algebra.variables)
    terms = tuple(tuple(variables[k] for k in _list_set_bits(mask)) for mask in masks)
    return Terms(algebra.has_intercept, terms, tuple(algebra.offsets)), algebra.random_terms


def _list_set_bits(term: _Term) -> list[int]:
    return [k for k, bit in enumerate(reversed(bin(term))) if bit == "1"]


class _TermAlgebra:
    def __init__(self, max_terms: int) -> None:
        self.max_terms = max_terms
        self.remaining_products = _MAX_PRODUCTS_PER_TERM * max_terms
        self.has_intercept = True
        self.variables: dict[Variable, _Term] = {}
        self.offsets: dict[Variable, None] = {}
        self.random_terms: list[SyntaxNode] = []

    def expand_node(self, node: SyntaxNode, is_added: bool, is_top_level: bool) -> list[_Term]:
        """Return the terms of `node`. `is_added` is false under a minus, and `is_top_level` inside a product."""
        if node.kind == "parentheses":
            return self.expand_node(node.args[0], is_added, is_top_level)
        if node.kind == "unary" and node.value in "+-":
            return self._expand_sum((node.value,), node.args, is_added, is_top_level)
        if node.is_chain("+", "-"):
            return self._expand_sum(("+", *node.tags), node.args, is_added, is_top_level)
        if node.is_chain("*", "/", ":", "%in%"):
            return self._expand_product(node, is_added)
        if node.is_chain("^"):
            return self._expand_power(node, is_added)
        if node.kind == "number":
            if float(node.value) not in (0, 1) or not is_top_level:
                raise build_formula_error(f"The number {node.text} is not a term here. Put arithmetic inside I().")
            self.has_intercept = (float(node.value) == 1) == is_added
        elif node.is_chain("|", "||") or node.is_call("offset"):
            self._record_special_term(node, is_added and is_top_level)
        elif node.text == ".":
            raise build_formula_error("A formula does not take '.' for the other columns. Name them.")
        else:
            return [self.variables.setdefault(parse_variable(node), 1 << len(self.variables))]
        return []

    def _record_special_term(self, node: SyntaxNode, is_added: bool) -> None:
        """Record a random term or an offset."""
        if not is_added:
            raise build_formula_error(f"{quote_text(node.text)} can only be added to the other terms, with +.")
        if node.kind == "chain":
            self.random_terms.append(node)
        elif node.tags != ("",) or (offset := parse_variable(node.args[0])).is_factor:
            raise build_formula_error(f"{quote_text(node.text)} needs one numeric argument.")
        else:
            self.offsets[offset] = None

    def _expand_sum(
        self, signs: tuple[str, ...], args: tuple[SyntaxNode, ...], is_added: bool, is_top_level: bool
    ) -> list[_Term]:
        result: dict[_Term, None] = {}
        for sign, arg in zip(signs, args, strict=True):
            for term in self.expand_node(arg, is_added == (sign == "+"), is_top_level or arg.kind == "number"):
                if sign == "+":
                    result[term] = None
                else:
                    result.pop(term, None)
        return self._deduplicate_terms(result)

    def _expand_product(self, node: SyntaxNode, is_added: bool) -> list[_Term]:
        left = self.expand_node(node.args[0], is_added, is_top_level=False)
        for op, arg in zip(node.tags, node.args[1:], strict=True):
            right = self.expand_node(arg, is_added, is_top_level=False)
            if op == "*":
                left = self._deduplicate_terms([*left, *right, *self._cross_terms(left, right)])
            elif op == "/":
                left = self._deduplicate_terms([*left, *self._cross_terms([_merge_terms(left)], right)])
            else:
                left = self._cross_terms(left, right if op == ":" else [_merge_terms(right)])
        return left

    def _expand_power(self, node: SyntaxNode, is_added: bool) -> list[_Term]:
        base, power = node.args[0], node.args[1].strip_parentheses()
        if power.kind != "number" or not float(power.value).is_integer() or float(power.value) < 1:
            raise build_formula_error(
                f"In {quote_text(node.text)}, ^ crosses terms. For a power, write I({node.text})."
            )
        result = terms = self.expand_node(base, is_added, is_top_level=False)
        for _ in range(min(int(float(power.value)), len(terms)) - 1):
            result = self._cross_terms(terms, result)
        return result

    def _cross_terms(self, left: list[_Term], right: list[_Term]) -> list[_Term]:
        self.remaining_products -= len(left) * len(right)
        if self.remaining_products < 0:
            raise self._build_limit_error()
        return self._deduplicate_terms(a | b for a in left for b in right)

    def _deduplicate_terms(self, terms: Iterable[_Term]) -> list[_Term]:
        distinct = [term for term in dict.fromkeys(terms) if term]
        if len(distinct) > self.max_terms:
            raise self._build_limit_error()
        return distinct

    def _build_limit_error(self) -> MarglikError:
        return MarglikError(
            "too_large",
            f"The formula expands to more than {self.max_terms:,} terms. "
            "Cross fewer variables, or raise MARGLIK_MAX_COEFFICIENTS.",
            FORMULA_POINTER,
        )


def _merge_terms(terms: list[_Term]) -> _Term:
    union = 0
    for term in terms:
        union |= term
    return union
