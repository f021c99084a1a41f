"""The formula's random terms, merged by grouping factor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from marglik.design.coding import TermEncoder
from marglik.design.column_reader import ColumnReader
from marglik.design.levels import CodedFactor
from marglik.design.mean import MeanBinding
from marglik.errors import MarglikError
from marglik.execution.context import get_execution_context
from marglik.language import Formula, Variable
from marglik.language.syntax import FORMULA_POINTER, build_formula_error
from marglik.tables.cells import quote_text


@dataclass
class MergedRandomTerms:
    """The effects of all random terms that share one grouping factor."""

    names: list[str] = field(default_factory=list)
    blocks: list[tuple[int, ...]] = field(default_factory=list)  # indices into `names` of correlated effects
    encoders: list[TermEncoder] = field(default_factory=list)

    def build_z(self, source: ColumnReader, rows: np.ndarray) -> np.ndarray:
        parts = [matrix.build_matrix(source, rows).to_dense() for matrix in self.encoders]
        return parts[0] if len(parts) == 1 else np.vstack([np.empty((0, len(rows))), *parts])


def get_grouping_columns(formula: Formula) -> dict[str, tuple[str, ...]]:
    """Return each grouping's columns by name, fewest columns first. a:b and b:a are one grouping."""
    groups: dict[frozenset[str], tuple[str, tuple[str, ...]]] = {}
    for term in sorted(formula.random, key=lambda term: len(term.columns)):
        groups.setdefault(frozenset(term.columns), (term.group, term.columns))
    _check_effect_count(len(groups))
    return dict(groups.values())


def merge_random_terms(
    formula: Formula, factors: Mapping[Variable, CodedFactor], mean: MeanBinding | None
) -> dict[str, MergedRandomTerms]:
    groups = {frozenset(columns): name for name, columns in get_grouping_columns(formula).items()}
    merged = {name: MergedRandomTerms() for name in groups.values()}
    effect_count = 0
    for term in formula.random:
        effects = merged[groups[frozenset(term.columns)]]
        encoder = TermEncoder(term.effects, factors)
        if not encoder.width:
            continue
        _check_effect_count(effect_count := effect_count + encoder.width)
        if mean is None:
            effects.encoders.append(encoder)
        start = len(effects.names)
        effects.names += encoder.build_column_names("1") if mean is None else mean.get_effect_names(term.effects)
        block = range(start, len(effects.names))
        effects.blocks += [tuple(block)] if term.is_correlated else [(k,) for k in block]
        if duplicate := find_duplicate(effects.names):
            hint = " A term has an intercept unless it starts with 0 +." if duplicate == "1" else ""
            raise build_formula_error(
                f"The effect {quote_text(duplicate)} of {quote_text(term.group)} is given twice.{hint}"
            )
    if len(merged) > 1 and (empty := [name for name, effects in merged.items() if not effects.names]):
        raise MarglikError(
            "unsupported_model",
            f"The group {quote_text(empty[0])} has no effect, which is supported only as the formula's single group. "
            "Remove the term, or give it an intercept and hold its standard deviation at 0.",
            FORMULA_POINTER,
        )
    return merged


def find_duplicate(names: Sequence[str]) -> str | None:
    if len(set(names)) == len(names):
        return None
    return Counter(names).most_common(1)[0][0]


def _check_effect_count(count: int) -> None:
    limit = get_execution_context().settings.max_effects
    if count > limit:
        raise MarglikError(
            "too_large",
            f"The formula has more than {limit} random effects. Remove some, or raise MARGLIK_MAX_EFFECTS.",
            FORMULA_POINTER,
        )
