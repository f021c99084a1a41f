"""Select the rows that a model uses, and apply `missing` to the incomplete ones."""

from typing import NamedTuple

import numpy as np

from marglik.design.column_reader import ColumnReader, MissingCells
from marglik.design.dosing.events import DosingEvents
from marglik.design.group_codes import encode_groupings
from marglik.tables.cells import quote_text


class RowSelection(NamedTuple):
    is_kept: np.ndarray  # masks over the table's rows
    is_scored: np.ndarray
    n_skipped: int


def select_complete_rows(
    reader: ColumnReader, response_cells: MissingCells, other_cells: MissingCells, drop_missing: bool
) -> RowSelection:
    """Select the rows that have a response. A row that lacks another cell is an error unless `drop_missing`."""
    is_kept = ~_combine_missing_masks(reader, response_cells)
    is_kept &= ~_find_incomplete_rows(reader, other_cells, is_kept, drop_missing)
    return RowSelection(is_kept, is_kept, len(is_kept) - int(np.count_nonzero(is_kept)))


def select_event_rows(
    reader: ColumnReader,
    events: DosingEvents,
    response_cells: MissingCells,
    observation_cells: MissingCells,
    shared_cells: MissingCells,
    drop_missing: bool,
) -> RowSelection:
    """Select the rows of a dosing table. Unscored rows are kept, since they advance time and covariates.

    Scored rows need `observation_cells`, and all rows need `shared_cells`. If `response_cells` is empty, every row
    except doses and resets is predicted.
    """
    is_active = ~events.table.is_commented
    candidates = events.is_observation if response_cells else is_active & ~events.changes_amounts
    is_scored = candidates & ~_combine_missing_masks(reader, response_cells)
    is_scored &= ~_find_incomplete_rows(reader, observation_cells + shared_cells, is_scored, drop_missing)
    _find_incomplete_rows(
        reader, shared_cells, events.changes_amounts, False, "A dose or reset is never dropped: fill it in."
    )
    _find_incomplete_rows(reader, shared_cells, is_active & ~candidates, drop_missing)
    n_skipped = int(np.count_nonzero(candidates & ~is_scored))
    return RowSelection(is_active & ~_combine_missing_masks(reader, shared_cells), is_scored, n_skipped)


def select_scored_subject_rows(reader: ColumnReader, selection: RowSelection, groups: list[list[str]]) -> np.ndarray:
    """Return the indices of the kept rows, excluding subjects that have no scored row."""
    rows = np.flatnonzero(selection.is_kept)
    labels = {":".join(columns): [reader.read_labels(name) for name in columns] for columns in groups}
    groupings = encode_groupings(labels, rows, separate_rows=False)
    subjects = min(groupings, key=lambda grouping: len(grouping.first_rows))
    return rows[np.bincount(subjects.codes, selection.is_scored[rows])[subjects.codes] > 0]


def _combine_missing_masks(reader: ColumnReader, missing_cells: MissingCells) -> np.ndarray:
    missing = np.zeros(reader.table.n_rows, bool)
    for _, mask in missing_cells:
        missing |= mask
    return missing


def _find_incomplete_rows(
    reader: ColumnReader,
    missing_cells: MissingCells,
    is_candidate: np.ndarray,
    drop_missing: bool,
    remedy: str = 'Fill it in, or set `missing` to "drop" to skip such rows.',
) -> np.ndarray:
    is_incomplete = _combine_missing_masks(reader, missing_cells) & is_candidate
    if not drop_missing and is_incomplete.any():
        row = is_incomplete.argmax()
        name = next(name for name, mask in missing_cells if mask[row])
        raise reader.table.build_error(f"Column {quote_text(name)} has no value in row {row + 1}. {remedy}")
    return is_incomplete
