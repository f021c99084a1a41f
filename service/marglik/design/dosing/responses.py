"""The columns that qualify a response under dosing: CENS, BLQ, LLOQ and LIMIT."""

from dataclasses import replace

import numpy as np

from marglik.design.design import Design
from marglik.design.dosing.events import DosingEvents
from marglik.design.dosing.table import IGNORE_REMEDY
from marglik.design.response import check_censoring
from marglik.design.support import Support
from marglik.tables.cells import quote_text
from marglik.tables.table import fold_name

_FLAG_COLUMNS = ("BLQ", "BQL")
_UNSET_FLAGS = {"0", "0.0", "n", "no", "f", "false"}


def add_response_limits(design: Design, events: DosingEvents, support: Support) -> Design:
    """Return the design with CENS as its censoring, unless the model names another column, and with LIMIT."""
    assert design.scored is not None
    rows, censoring = design.rows - 1, design.censoring
    if censoring is None:
        censoring = np.where(design.scored, events.read_numbers("CENS")[rows], 0.0)
        check_censoring(events.reader, "CENS", censoring, rows)
        _require_censoring_allowed(events, support, "CENS", censoring, rows, censoring != 0)
        design = replace(design, censoring=censoring) if censoring.any() else design
    _check_quantification_limits(events, rows, design.y, censoring)
    return replace(design, limit=_read_truncation_limits(events, support, rows, design.y, censoring))


def find_flagged_rows(events: DosingEvents, name: str) -> np.ndarray:
    """Return the mask of the rows in which a flag column holds anything but a spelling of false."""
    codes, texts = events.reader.read_labels(name)
    return (
        np.array([*(fold_name(text) not in _UNSET_FLAGS for text in texts), False])[codes] & ~events.table.is_commented
    )


def find_censored_rows(events: DosingEvents) -> np.ndarray:
    """Return the mask of the rows that the censoring column, BLQ or BQL marks."""
    is_censored = np.zeros(events.reader.table.n_rows, bool)
    if name := events.table.spec.censoring or ("CENS" if events.table.has_column("CENS") else None):
        is_censored |= (np.nan_to_num(events.reader.read_numbers(name)) != 0) & ~events.table.is_commented
    for name in filter(events.table.has_column, _FLAG_COLUMNS):
        is_censored |= find_flagged_rows(events, name)
    return is_censored


def _check_quantification_limits(events: DosingEvents, rows: np.ndarray, y: np.ndarray, censoring: np.ndarray) -> None:
    """Refuse a row that BLQ, BQL or LLOQ puts below the limit of quantification. `y` is NaN in unscored rows."""
    table = events.table
    for name in filter(table.has_column, _FLAG_COLUMNS):
        flagged_rows = rows[find_flagged_rows(events, name)[rows] & ~np.isnan(y)]
        if len(flagged_rows) and fold_name(name) != fold_name(table.spec.censoring or ""):
            raise table.table.build_error(
                f"{quote_text(table.get_name(name))} is set in row {flagged_rows.min() + 1}, "
                "but it is not the censoring column. Name the column in model.censoring, with the limit as the "
                f"response, or set the row's MDV to 1. {IGNORE_REMEDY}"
            )
    if table.has_column("LLOQ"):
        limits = events.reader.read_numbers("LLOQ")[rows]
        is_below = (y < limits) & (censoring == 0)
        rule = f"The response is below that, but not censored. Set its CENS to 1, or its MDV to 1. {IGNORE_REMEDY}"
        events.reader.check_rows("LLOQ", limits, rows, is_below, rule)


def _read_truncation_limits(
    events: DosingEvents, support: Support, rows: np.ndarray, y: np.ndarray, censoring: np.ndarray
) -> np.ndarray | None:
    """Return LIMIT with NaN in unscored rows and where it excludes nothing; None if that is in every row."""
    if not events.table.has_column("LIMIT"):
        return None
    limits = events.reader.read_numbers("LIMIT")[rows]
    limits[np.isinf(limits) | np.isnan(y)] = np.nan
    is_outside = np.select([censoring == 1, censoring == -1], [y <= limits, y >= limits], y < limits)
    rule = f"LIMIT must lie below the response, or above it where censoring is -1. {IGNORE_REMEDY}"
    events.reader.check_rows("LIMIT", limits, rows, is_outside, rule)
    if support.allows_censoring:
        limits[limits <= support.minimum] = np.nan
    _require_censoring_allowed(events, support, "LIMIT", limits, rows, ~np.isnan(limits))
    return None if np.isnan(limits).all() else limits


def _require_censoring_allowed(
    events: DosingEvents, support: Support, name: str, values: np.ndarray, rows: np.ndarray, is_set: np.ndarray
) -> None:
    if not support.allows_censoring or events.table.spec.residual_correlation:
        rule = f"That needs a family with censoring (gaussian, lognormal) and no residual_correlation. {IGNORE_REMEDY}"
        events.reader.check_rows(name, values, rows, is_set, rule, "unsupported_model")
