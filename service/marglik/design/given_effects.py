"""The `at_effects` table: a value for each effect of each group."""

import numpy as np

from marglik.design.design import Design, Grouping
from marglik.design.group_codes import encode_groups
from marglik.design.levels import find_level_indices
from marglik.design.random_terms import get_grouping_columns
from marglik.errors import MarglikError
from marglik.language import parse_formula
from marglik.language.spelling import normalize_name
from marglik.tables.cells import format_list, quote_text
from marglik.tables.table import Table


def read_effects_table(table: Table, design: Design) -> list[np.ndarray]:
    """Return one (groups, terms) array per grouping. An outer group's effects may repeat on several rows."""
    groups = get_grouping_columns(parse_formula(design.spec.formula))
    expected_names = [f"{term}|{grouping.name}" for grouping in design.groupings for term in grouping.terms]
    columns_by_effect = {_normalize_effect(name): name for name in table.names if "|" in name}
    if unknown := columns_by_effect.keys() - set(map(_normalize_effect, expected_names)):
        raise table.build_error(
            f"The model has no effect {quote_text(columns_by_effect[min(unknown)])}. "
            f"It has {format_list(expected_names)}."
        )
    arrays = []
    for grouping in design.groupings:
        if not grouping.terms:
            raise MarglikError(
                "invalid_request", "The model has no random effects, so leave at_effects out.", table.pointer
            )
        names = [f"{term}|{grouping.name}" for term in grouping.terms]
        names = [
            name if name in table.names else columns_by_effect.get(_normalize_effect(name), name) for name in names
        ]
        arrays.append(_read_grouping_effects(table, grouping, groups[grouping.name], names, design.spec.levels or {}))
    return arrays


def _normalize_effect(name: str) -> str:
    """Normalize `name` as in a parameter name, ignoring case as in a column name."""
    return normalize_name(f"sd({name.casefold()})")


def _read_grouping_effects(
    table: Table, grouping: Grouping, columns: tuple[str, ...], names: list[str], levels: dict[str, list[str]]
) -> np.ndarray:
    labels = [table.read_labels(column, levels.get(column, ())) for column in columns]
    values = np.column_stack([table.read_numbers(name) for name in names])
    rows = np.flatnonzero(np.all([codes >= 0 for codes, _ in labels], 0) & ~np.isnan(values).all(1))
    values, groups = values[rows], encode_groups(grouping.name, labels, rows)
    for is_invalid, problem in (
        (~np.isfinite(values), "is missing or infinite"),
        (values != values[groups.first_rows][groups.codes], "differs from an earlier row of the same group"),
    ):
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            raise table.build_error(f"The effect {quote_text(names[column])} in row {rows[row] + 1} {problem}.")
    indices = find_level_indices(grouping.labels.tolist(), groups.labels.tolist())
    is_missing = indices < 0
    if not is_missing.any():
        is_missing = np.bincount(indices)[indices] > 1  # 1.1 and 1.10 cannot share a row
        is_missing &= groups.labels[indices] != grouping.labels
    if is_missing.any():
        raise table.build_error(
            f"There are no effects for {format_list(grouping.labels[is_missing].tolist())} "
            f"of {quote_text(grouping.name)}. Give each group a row."
        )
    return values[groups.first_rows[indices]]
