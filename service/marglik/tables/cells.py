"""Parsing and formatting of single cells."""

import re

MISSING_TEXTS = frozenset({"", "NA", "NaN", "nan", "#N/A", "."})
TRUE_TEXTS, FALSE_TEXTS = ("TRUE", "True", "true"), ("FALSE", "False", "false")

# Written for both Python's and Arrow's regular expressions.
NUMBER_PATTERN = r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
_NUMBER_REGEX = re.compile(NUMBER_PATTERN)
_MAX_QUOTED_LENGTH = 60
_MAX_LISTED_TEXTS = 20


class CellError(Exception):
    """Raised by a column, which does not know its name. `reason` completes the sentence "Column 'x' ..."."""

    def __init__(self, reason: str, is_numeric_column: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.is_numeric_column = reason, is_numeric_column


def format_number(value: float) -> str:
    """Return the shortest text that parses to `value`, so that 1 and 1.0 are both "1"."""
    return repr(float(value) + 0.0).removesuffix(".0")


def parse_number(text: str) -> float | None:
    """Return the number in `text`, written with a decimal point or comma, or None if it is not one."""
    return float(text.replace(",", ".")) if _NUMBER_REGEX.fullmatch(text) else None


def quote_text(text: str) -> str:
    """Return a user's `text` in quotes, truncated for use in an error message."""
    return f"'{text}'" if len(text) <= _MAX_QUOTED_LENGTH else f"'{text[: _MAX_QUOTED_LENGTH - 3]}...'"


def format_list(texts: list[str] | tuple[str, ...]) -> str:
    """Return the first of `texts` in quotes and separated by commas, with a count of the others."""
    listed, omitted_count = ", ".join(map(quote_text, texts[:_MAX_LISTED_TEXTS])), len(texts) - _MAX_LISTED_TEXTS
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed
