"""Warnings about rows of a dosing table that are excluded, or interpreted differently from NONMEM."""

from collections.abc import Iterator

import numpy as np

from marglik.design.design import Design, FindingFields
from marglik.design.dosing.events import DosingEvents
from marglik.design.dosing.responses import find_censored_rows
from marglik.design.response import ResponseReader

_MAX_LISTED_ROWS = 10


def collect_findings(
    events: DosingEvents, design: Design, is_kept: np.ndarray, response: ResponseReader | None
) -> Iterator[FindingFields]:
    """`is_kept` masks the table's usable rows. `response` is None for rows to predict."""
    assert design.scored is not None
    subjects, starts = design.groupings[0], design.starts
    if events.table.is_commented.any():
        yield "commented_rows", f"The column C excludes {_describe_rows(events.table.is_commented)}.", ()

    ranks = np.cumsum(is_kept)[design.rows - 1]
    extents = np.maximum.reduceat(ranks, starts[:-1]) - np.minimum.reduceat(ranks, starts[:-1]) + 1
    if (is_split := extents > np.diff(starts)).any():
        detail = (
            "These subjects' rows resume after another subject's. Each is one subject here, with one set of effects; "
            "NONMEM would count each run of rows as a subject. Relabel the runs if that is intended."
        )
        yield "noncontiguous_id", detail, tuple(subjects.labels[is_split])
    if response is None:
        return

    is_excluded = find_censored_rows(events) & ~events.changes_amounts
    is_excluded[design.rows[design.scored] - 1] = False
    if is_excluded.any():
        detail = (
            f"Censored but not scored: {_describe_rows(is_excluded)}. Leaving such rows out biases the estimates. "
            "To count one, give it EVID 0, MDV 0 and the limit as its response."
        )
        yield "censored_rows_excluded", detail, ()

    has_response = events.is_dose.copy()
    for name, is_missing in response.find_missing_values():
        has_response &= ~is_missing
        if has_response.any() and events.reader.is_numeric(name):
            has_response &= events.reader.read_numbers(name) != 0
    if has_response.any():
        detail = (
            f"A response on a dose row is not scored: {_describe_rows(has_response)}. "
            "If it is a sample, give it a row of its own."
        )
        yield "responses_on_dose_rows", detail, ()

    is_measured = design.y > 0 if design.censoring is None else (design.y > 0) & (design.censoring != 1)
    is_dosed = np.logical_or.reduceat(design.columns["AMT"] > 0, starts[:-1])
    if (is_undosed := np.logical_or.reduceat(is_measured, starts[:-1]) & ~is_dosed).any():
        detail = "These subjects have a response above 0 but no dose, so their concentration is 0 throughout."
        yield "subject_without_dose", detail, tuple(subjects.labels[is_undosed])


def _describe_rows(mask: np.ndarray) -> str:
    numbers = np.flatnonzero(mask) + 1
    more = f" and {len(numbers) - _MAX_LISTED_ROWS:,} more" if len(numbers) > _MAX_LISTED_ROWS else ""
    return f"row{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MAX_LISTED_ROWS]))}{more}"
