"""Read and validate NONMEM's event columns. An unsupported instruction is an error that names its row."""

import numpy as np

from marglik.design.column_reader import ColumnReader
from marglik.design.design import Design
from marglik.design.dosing.table import IGNORE_REMEDY, DosingTable
from marglik.design.dosing.timeline import RESTART, count_additional_doses, find_resets
from marglik.errors import ErrorCode, MarglikError
from marglik.execution.context import get_execution_context
from marglik.language import Formula
from marglik.language.kinetics_call import KineticsArguments
from marglik.language.syntax import FORMULA_POINTER
from marglik.numerics.symbolic import find_symbols
from marglik.tables.cells import quote_text
from marglik.tables.table import fold_name

EVENT_COLUMNS = ("TIME", "AMT", "EVID", "RATE", "ADDL", "II", "SS", "CMT")
_DURATION_COLUMNS = ("DUR", "TINF")  # infusion durations in other programs' formats
_DURATION_TOLERANCE = 0.01  # relative: a RATE rounded to three digits still agrees with its duration
_UNSUPPORTED_COLUMNS = {
    **dict.fromkeys(("DATE", "DAT1", "DAT2", "DAT3"), "Give TIME as the elapsed time, and remove the column."),
    **dict.fromkeys(("ADM", "ADMID"), "Give each dose's compartment as CMT, and remove the column."),
    "INFDUR": "Give an infusion by its RATE, and remove the column.",
}
# NONMEM's remaining reserved columns. A value of 0 has no effect, and is accepted.
_RESERVED_COLUMNS = ("CALL", "CONT", "L1", "L2", "MRG_", "RAW_", "REPL_", "RPT_", *(f"XVID{k}" for k in range(1, 6)))
# Twice-daily dosing for 50 days between two rows. It keeps the work proportional to the table's size.
_ADDITIONAL_DOSES_PER_ROW = 100


class DosingEvents:
    def __init__(self, reader: ColumnReader, table: DosingTable, formula: Formula) -> None:
        assert formula.kinetics is not None
        arguments = KineticsArguments.from_call(formula.kinetics)
        self.reader, self.table, self.central_compartment = reader, table, 1 if arguments.ka is None else 2
        self._check_columns(arguments)
        self.columns = {"TIME": reader.read_numbers("TIME")}
        reader.read_numbers("AMT")  # required, unlike the rest
        self.columns |= {name: self.read_numbers(name) for name in (*EVENT_COLUMNS[1:], "MDV", *_DURATION_COLUMNS)}
        if not table.has_column("EVID"):
            self.columns["EVID"] = (self.columns["AMT"] > 0).astype(np.float64)
        evid, mdv = self.columns["EVID"], self.columns["MDV"]
        self.is_observation = (evid == 0) & (mdv == 0) & ~table.is_commented
        self.changes_amounts = (evid != 0) & (evid != 2)
        self.is_dose = (evid == 1) | (evid == 4)
        self._check_instructions()

    def read_numbers(self, name: str) -> np.ndarray:
        """Return the column with 0 in missing cells and commented rows; all 0 if it is absent or ignored."""
        if not self.table.has_column(name):
            return np.zeros(self.reader.table.n_rows)
        values = self.reader.read_numbers(name)
        return np.where(np.isnan(values) | self.table.is_commented, 0.0, values)

    def sort_simultaneous_rows(self, rows: np.ndarray, subject: np.ndarray) -> np.ndarray:
        """Return rxode2's order for a subject's consecutive rows of one time: resets, doses, then the rest."""
        time = self.columns["TIME"][rows]
        instant = np.cumsum(np.append(True, (time[1:] != time[:-1]) | (subject[1:] != subject[:-1])))
        priority = np.select([self.columns["EVID"] == 3, find_resets(self.columns), self.is_dose], [0, 1, 2], 3)
        return np.lexsort((priority[rows], instant))

    def select_columns(self, rows: np.ndarray, scored: np.ndarray, subject: np.ndarray) -> dict[str, np.ndarray]:
        """Validate and return the event columns at `rows`, which are sorted by subject, plus the RESTART column."""
        columns = {name: self.columns[name][rows] for name in EVENT_COLUMNS}
        time, evid, cmt = self.reader.read_finite_numbers("TIME", rows), columns["EVID"], columns["CMT"]
        is_time_reversed = np.append(False, (time[1:] < time[:-1]) & (subject[1:] == subject[:-1]))
        rule = "That is before the subject's previous row. Sort by time, or reset with EVID 3 or 4."
        self.reader.check_rows("TIME", time, rows, is_time_reversed & (evid < 3), rule)
        is_sample = scored & (evid == 0)
        self._check_endpoints(rows[is_sample])
        self._check_individuals(rows, subject, evid >= 3)
        rule = f"Observations are of the central compartment, which is CMT {self.central_compartment} in this model."
        for name, values, is_checked in [("CMT", cmt, is_sample), ("PCMT", self.read_numbers("PCMT")[rows], scored)]:
            is_other_compartment = is_checked & (values != 0) & (values != self.central_compartment)
            self.reader.check_rows(name, values, rows, is_other_compartment, rule, "unsupported_model")
        limit = get_execution_context().settings.max_doses
        if np.count_nonzero(columns["AMT"]) + np.minimum(columns["ADDL"], limit).sum() > limit:
            raise MarglikError(
                "too_large",
                f"With ADDL, there are more than {limit:,} doses. Use SS 1, or raise MARGLIK_MAX_DOSES.",
                self.reader.table.pointer,
            )
        if not self.table.spec.uses_nlmixr2_rules:
            return columns | {RESTART: find_resets(columns).astype(np.float64)}
        if is_time_reversed.any():
            self._check_pending_doses(columns, rows, subject, is_time_reversed)
        return columns | {RESTART: is_time_reversed.astype(np.float64)}

    def _check_pending_doses(
        self, columns: dict[str, np.ndarray], rows: np.ndarray, subject: np.ndarray, is_time_reversed: np.ndarray
    ) -> None:
        """Reject ADDL doses that are pending when TIME decreases: rxode2 shifts them by a table-wide offset."""
        last_rows = np.flatnonzero(np.append(is_time_reversed[1:] | (subject[1:] != subject[:-1]), True))
        last_row = last_rows[np.searchsorted(last_rows, np.arange(len(rows)))]
        with np.errstate(over="ignore"):
            is_pending = columns["TIME"] + columns["ADDL"] * columns["II"] > columns["TIME"][last_row]
        is_pending &= np.append(is_time_reversed[1:], False)[last_row]
        rule = (
            'Some of these doses are pending when a reset sets TIME back, and dosing_rules "nlmixr2" continues them. '
            "Reduce ADDL, or let TIME run on through the reset."
        )
        self.reader.check_rows("ADDL", columns["ADDL"], rows, is_pending, rule, "unsupported_model")

    def _check_columns(self, arguments: KineticsArguments) -> None:
        table = self.table
        for name in EVENT_COLUMNS:
            if table.is_ignored(name) and (name in ("TIME", "AMT") or table.is_read_by_model(name)):
                detail = f"The model reads {quote_text(name)}, so it cannot be ignored. Remove it from ignore_columns."
                raise MarglikError("invalid_request", detail, "/model/ignore_columns")
        if any(
            symbol.value[0] == "column" and fold_name(symbol.value[1]) == "time"
            for symbol in find_symbols(*arguments.system_arguments)
        ):
            detail = (
                "TIME inside cl, v, q, v2 or ka is the running time, for which pk1 and pk2 have no closed form. "
                "For a value that is constant between rows, copy TIME to a column of another name and use that."
            )
            raise MarglikError("unsupported_model", detail, FORMULA_POINTER)
        for name, remedy in _UNSUPPORTED_COLUMNS.items():
            if table.has_column(name):
                detail = f"The column {quote_text(table.get_name(name))} is not supported. {remedy} {IGNORE_REMEDY}"
                raise MarglikError("unsupported_model", detail, self.reader.table.pointer)

    def _check_endpoints(self, rows: np.ndarray) -> None:
        for name in filter(self.table.has_column, ("DVID", "YTYPE")):
            codes, texts = self.reader.read_labels(name)
            labelled = rows[codes[rows] >= 0]
            if (codes[labelled] != codes[labelled[:1]]).any():
                first, other = labelled.min(), labelled[codes[labelled] != codes[labelled.min()]].min()
                detail = (
                    f"{quote_text(self.table.get_name(name))} is {quote_text(texts[codes[first]])} "
                    f"in row {first + 1} and {quote_text(texts[codes[other]])} in row {other + 1}, "
                    f"but a formula has one endpoint. Remove the rows of the other endpoints. {IGNORE_REMEDY}"
                )
                raise MarglikError("unsupported_model", detail, self.reader.table.pointer)

    def _check_individuals(self, rows: np.ndarray, subject: np.ndarray, is_reset: np.ndarray) -> None:
        """Reject a change of ID within one outermost group, which would carry doses to the next individual."""
        if self.table.has_column("ID"):
            codes = self.reader.read_labels("ID").codes[rows]
            changes = (codes[1:] != codes[:-1]) & (subject[1:] == subject[:-1]) & ~is_reset[1:]
            if changes.any():
                detail = (
                    f"'ID' changes in row {rows[1:][changes].min() + 1}, but the formula's outermost group does not, "
                    f"so two individuals would share their doses. Make ID the outermost group. {IGNORE_REMEDY}"
                )
                raise MarglikError("unsupported_model", detail, FORMULA_POINTER)

    def _check_instructions(self) -> None:
        rows = np.arange(self.reader.table.n_rows)
        _, amt, evid, rate, _, ii, ss, cmt = (self.columns[name] for name in EVENT_COLUMNS)
        is_dose = self.is_dose

        def check_valid(name: str, is_invalid: np.ndarray, rule: str, code: ErrorCode = "invalid_data") -> None:
            self.reader.check_rows(name, self.columns[name], rows, is_invalid, rule, code)

        def check_supported(name: str, is_invalid: np.ndarray, rule: str) -> None:
            check_valid(name, is_invalid, rule, "unsupported_model")

        for name in EVENT_COLUMNS[1:]:
            check_valid(name, np.isinf(self.columns[name]), "It must be finite.")
        for name in ("EVID", "ADDL"):
            check_valid(name, (self.columns[name] < 0) | (self.columns[name] % 1 != 0), "It is a whole number from 0.")
        for name in ("AMT", "II"):
            check_valid(name, self.columns[name] < 0, "It cannot be negative.")
        check_valid("MDV", (self.columns["MDV"] != 0) & (self.columns["MDV"] != 1), "It is 0 or 1.")
        check_supported("EVID", evid > 4, "Only EVID 0 to 4 are supported.")
        check_supported("RATE", rate < 0, "Modelled rates and durations are not supported: give the rate itself.")
        check_supported("SS", (ss != 0) & (ss != 1), "Only SS 1, which replaces earlier amounts, is supported.")
        check_supported(
            "SS",
            (ss == 1) & (amt == 0) & (rate > 0),
            "An endless infusion is not supported: give AMT and II.",
        )
        given_amounts = self.reader.read_numbers("AMT")
        rule = "A row with EVID 1 or 4 gives a dose: fill in its amount."
        self.reader.check_rows("AMT", given_amounts, rows, is_dose & np.isnan(given_amounts), rule)
        check_valid("AMT", (amt > 0) & ~is_dose, "Only a row with EVID 1 or 4 gives a dose: correct EVID or AMT.")
        for name in ("RATE", "ADDL", "SS"):
            check_valid(name, (self.columns[name] > 0) & ~is_dose, "It belongs on a dose row: give AMT, or clear it.")
        for name in ("ADDL", "SS"):
            check_valid(name, (self.columns[name] > 0) & (ii == 0), "It needs the dosing interval, II, above 0.")
        for name in _DURATION_COLUMNS:
            check_supported(name, (self.columns[name] != 0) & is_dose & (rate == 0), "Give an infusion by its RATE.")
            with np.errstate(over="ignore", invalid="ignore"):
                disagrees = np.abs(self.columns[name] * rate - amt) > _DURATION_TOLERANCE * amt
            check_valid(
                name, (self.columns[name] != 0) & is_dose & disagrees, f"That is not AMT / RATE. {IGNORE_REMEDY}"
            )
        for name in _RESERVED_COLUMNS:
            if self.table.has_column(name) and not self.table.is_read_by_model(name):
                values, rule = self.read_numbers(name), f"This NONMEM column is not supported. {IGNORE_REMEDY}"
                self.reader.check_rows(name, values, rows, values != 0, rule, "unsupported_model")
        compartments = "1 (depot) or 2 (central)" if self.central_compartment == 2 else "1 (central), as it has no ka"
        is_known = (cmt == 0) | (cmt == 1) | (cmt == self.central_compartment)
        check_supported("CMT", ~is_known & (is_dose | (cmt < 0)), f"This model takes doses in CMT {compartments}.")


def check_additional_dose_count(design: Design, pointer: str) -> None:
    """Reject a small table whose ADDL expands to many doses, before any of them is allocated."""
    base_limit = get_execution_context().settings.max_additional_doses
    if (count := count_additional_doses(design).sum()) > base_limit + _ADDITIONAL_DOSES_PER_ROW * len(design.y):
        detail = (
            f"ADDL expands to {count:,} doses, and the limit is {base_limit:,} plus {_ADDITIONAL_DOSES_PER_ROW} a row. "
            "Use SS 1 for a long regimen, or raise MARGLIK_MAX_ADDITIONAL_DOSES."
        )
        raise MarglikError("too_large", detail, pointer)
