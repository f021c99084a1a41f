"""Parses R's expression grammar to a syntax tree, by precedence climbing."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal, NamedTuple

from marglik.errors import MarglikError
from marglik.tables.cells import quote_text

FORMULA_POINTER = "/model/formula"

_NAME = r"(?:[^\W\d_]|\.(?!\d))[\w.]*"
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"  # part of words in Persian and Indic scripts
_TOKEN = re.compile(
    rf"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?)
    |(?P<name>{_NAME}|`[^`]+`)
    |(?P<string>"[^"\\]*"|'[^'\\]*')
    |(?P<operator>%in%|\*\*|[<>=!]=|\|\||&&|[-+*/^:~|&!<>=(),])
    |(?P<other>\S)""",
    re.VERBOSE,
)
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
# From the lowest precedence to the highest, below ^. The empty levels are those of the unary operators.
_PRECEDENCE_LEVELS = [("~",), ("|", "||"), ("&", "&&"), (), COMPARISONS, ("+", "-"), ("*", "/"), ("%in%",), (":",), ()]
_BINARY_PRECEDENCE = {op: precedence for precedence, ops in enumerate([*_PRECEDENCE_LEVELS, ("^",)]) for op in ops}
_UNARY_PRECEDENCE = {"~": 0, "!": 3, "+": 9, "-": 9}


@dataclass(frozen=True)
class SyntaxNode:
    # A chain is a run of operators of one precedence, so that a long sum does not make the tree deep.
    kind: Literal["number", "name", "string", "call", "unary", "chain", "parentheses"]
    text: str  # as the formula spells it
    value: str = ""  # a leaf's content, a function's name or a unary operator
    args: tuple[SyntaxNode, ...] = ()
    tags: tuple[str, ...] = ()  # a chain's operators; a call's argument names, "" where there is none
    depth: int = 0

    def is_call(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions

    def is_chain(self, *operators: str) -> bool:
        return self.kind == "chain" and self.tags[0] in operators

    def strip_parentheses(self) -> SyntaxNode:
        return self.args[0].strip_parentheses() if self.kind == "parentheses" else self

    @property
    def key(self) -> str:
        """A string that is equal for two spellings of one expression."""
        value = float(self.value) if self.kind == "number" else self.value
        return f"{self.kind}{value!r}{self.tags}({','.join(arg.key for arg in self.args)})"

    @property
    def label(self) -> str:
        """The text, with back-quotes around a name only where R keeps them."""
        return self.value if self.kind == "name" and re.fullmatch(_NAME, _mask_marks(self.value)) else self.text


def _mask_marks(text: str) -> str:
    """Replace combining marks and joiners, which continue a name but are not in the regex class of word characters."""
    marks = [c for c in set(text) if unicodedata.category(c).startswith("M") or c in _JOINERS]
    return text.translate(dict.fromkeys(map(ord, marks), "_"))


def build_formula_error(detail: str) -> MarglikError:
    return MarglikError("invalid_formula", detail, FORMULA_POINTER)


def parse_syntax_tree(text: str, max_depth: int) -> SyntaxNode:
    parser = _Parser(text, max_depth)
    tree = parser.parse_expression(0, 0)
    parser.expect_token("")
    return tree


class _Token(NamedTuple):
    kind: str | None
    text: str
    start: int


class _Parser:
    def __init__(self, text: str, max_depth: int) -> None:
        self.text, self.max_depth = text, max_depth
        self.tokens = [
            _Token(match.lastgroup, "^" if match[0] == "**" else text[slice(*match.span())], match.start())
            for match in _TOKEN.finditer(_mask_marks(text))
        ] + [_Token("end", "", len(text))]
        self.position = 0

    @property
    def next_token(self) -> _Token:
        return self.tokens[self.position]

    def consume_token(self) -> _Token:
        self.position += 1
        return self.tokens[self.position - 1]

    def expect_token(self, text: str) -> None:
        if self.next_token.text != text:
            raise self.build_syntax_error(f"'{text}'" if text else "an operator such as +")
        self.consume_token()

    def parse_expression(self, min_precedence: int, depth: int) -> SyntaxNode:
        self.check_depth(depth)
        start = self.next_token.start
        left = self.parse_operand(depth + 1)
        while (precedence := _BINARY_PRECEDENCE.get(self.next_token.text, -1)) >= min_precedence:
            args, operators = [left], []
            while _BINARY_PRECEDENCE.get(self.next_token.text) == precedence:
                operators.append(self.consume_token().text)
                is_left_associative = operators[0] != "^"
                args.append(self.parse_expression(precedence + is_left_associative, depth + 1))
            left = self.build_node("chain", start, "", args, operators)
        return left

    def parse_operand(self, depth: int) -> SyntaxNode:
        kind, text, start = self.next_token
        if kind not in ("number", "name", "string") and text not in (*_UNARY_PRECEDENCE, "("):
            raise self.build_syntax_error("a name, a number or '('")
        self.consume_token()
        if text in _UNARY_PRECEDENCE:
            return self.build_node(
                "unary", start, text, [self.parse_expression(_UNARY_PRECEDENCE[text] + 1, depth)], []
            )
        if text == "(":
            inner = self.parse_expression(0, depth)
            self.expect_token(")")
            return self.build_node("parentheses", start, "", [inner], [])
        if kind == "number":
            return SyntaxNode("number", text, text.removesuffix("L"))
        if kind == "string":
            return SyntaxNode("string", text, text[1:-1])
        if self.next_token.text == "(":
            return self.parse_call(text, start, depth)
        return SyntaxNode("name", text, text.strip("`"))

    def parse_call(self, function: str, start: int, depth: int) -> SyntaxNode:
        self.expect_token("(")
        args: list[SyntaxNode] = []
        names = []
        while self.next_token.text not in (")", ""):
            if args:
                self.expect_token(",")
            is_named = self.next_token.kind == "name" and self.tokens[self.position + 1].text == "="
            names.append(self.consume_token().text if is_named else "")
            if is_named:
                self.consume_token()
            args.append(self.parse_expression(0, depth))
        self.expect_token(")")
        return self.build_node("call", start, function, args, names)

    def build_node(
        self,
        kind: Literal["call", "unary", "chain", "parentheses"],
        start: int,
        value: str,
        args: list[SyntaxNode],
        tags: list[str],
    ) -> SyntaxNode:
        depth = 1 + max((arg.depth for arg in args), default=0)
        self.check_depth(depth)
        text = self.text[start : self.next_token.start].rstrip()
        return SyntaxNode(kind, text, value, tuple(args), tuple(tags), depth)

    def check_depth(self, depth: int) -> None:
        if depth > self.max_depth:
            raise build_formula_error(
                f"The formula nests more than {self.max_depth} deep. "
                "Compute part of it as a column, or raise MARGLIK_MAX_FORMULA_DEPTH."
            )

    def build_syntax_error(self, expected: str) -> MarglikError:
        _, text, start = self.next_token
        actual = f"has {quote_text(text)} at character {start + 1}" if text else "ends"
        hint = " Put a name with spaces or signs in back-quotes." if text else ""
        return build_formula_error(f"The formula {actual}, where {expected} should be.{hint}")
