"""A factor's levels: their default order, and the matching of cells to levels."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from marglik.errors import MarglikError
from marglik.language import Formula
from marglik.language.spec import ModelSpec
from marglik.tables.cells import FALSE_TEXTS, TRUE_TEXTS, format_list, format_number, parse_number, quote_text
from marglik.tables.collation import sort_texts
from marglik.tables.columns import LevelOrder
from marglik.tables.table import Table, fold_name

POINTER = "/model/levels"
LOGICAL_LEVELS = ["FALSE", "TRUE"]


class CodedFactor(NamedTuple):
    codes: np.ndarray  # each row's index in `levels`
    levels: list[str]


def resolve_listed_levels(table: Table, spec: ModelSpec, formula: Formula) -> dict[str, list[str]]:
    """Return the request's `levels`, keyed by the formula's spelling of each name."""
    listed: dict[str, list[str]] = {}
    for key, levels in (spec.levels or {}).items():
        column_index = table.find_column(key)
        if column_index is None:
            names = [name for name in formula.names if strip_and_casefold(name) == strip_and_casefold(key)]
        else:
            names = [name for name in formula.names if fold_name(name) == fold_name(key)]
            names = [name for name in names if table.find_column(name) == column_index]
        if column_index is None and not names:
            raise MarglikError(
                "invalid_data",
                f"`levels` lists {quote_text(key)}, which is not a column. The table has {format_list(table.names)}.",
                POINTER,
            )
        if not levels or len({level.strip() for level in levels}) < len(levels):
            raise MarglikError("invalid_request", f"List each level of {quote_text(key)} exactly once.", POINTER)
        for name in names:
            if listed.setdefault(name, levels) != levels:
                raise MarglikError("invalid_request", f"`levels` lists {quote_text(name)} twice. Keep one.", POINTER)
    return listed


def infer_levels(texts: Sequence[str], level_order: LevelOrder | None = None) -> list[str]:
    """Order `texts` as stored in `level_order`; else numbers ascending, named as R names them, and text collated."""
    if level_order is not None:
        return list(filter(set(texts).__contains__, level_order.levels))
    if texts and all(text in TRUE_TEXTS + FALSE_TEXTS for text in texts):
        return LOGICAL_LEVELS
    numbers = {text: number for text in texts if (number := parse_number(text)) is not None}
    if len(numbers) < len(texts):
        return sort_texts(texts)
    # 1 and 1.0 are one level, but the codes 1.1 and 1.10 are two.
    spellings = Counter(numbers.values())
    names = {
        text if (spellings[number] > 1 and number % 1) or abs(number) >= 2**53 else format_number(number): number
        for text, number in numbers.items()
    }
    return sorted(names, key=lambda name: (names[name], name))


def has_rank_order(level_order: LevelOrder | None) -> bool:
    """Return True if stored levels can rank an ordinal response.

    Alphabetical words (high, low, medium) are a library's default, unless the writer declared them ordered.
    """
    if level_order is None:
        return False
    levels = level_order.levels
    numbers = [number for level in levels if (number := parse_number(level)) is not None]
    is_ascending = len(numbers) == len(levels) and numbers == sorted(numbers)
    return level_order.is_ordered or is_ascending or levels not in (sorted(levels), sort_texts(levels))


def find_level_indices(texts: Sequence[str], levels: Sequence[str]) -> np.ndarray:
    """Return each text's index in `levels`, matched by spelling or else by value; -1 if there is no match."""
    by_spelling = {level.strip(): index for index, level in enumerate(levels)}
    if all(text in by_spelling for text in texts):
        return np.array([by_spelling[text] for text in texts], np.int64)
    by_value: dict[str | float, int] = {}
    for level, index in by_spelling.items():
        by_value[normalize_level(level)] = -1 if normalize_level(level) in by_value else index
    return np.array([by_spelling.get(text, by_value.get(normalize_level(text), -1)) for text in texts], np.int64)


def normalize_level(text: str) -> str | float:
    """Return a key that is equal for two spellings of one number or boolean."""
    number = parse_number(text)
    if number is not None and abs(number) < 2**53:
        return number
    return text.upper() if text in TRUE_TEXTS + FALSE_TEXTS else text


def strip_and_casefold(name: str) -> str:
    return "".join(name.split()).casefold()
