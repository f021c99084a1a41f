"""A dosing table's commented rows, and the columns whose NONMEM meaning `ignore_columns` disables."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from marglik.language import Formula
from marglik.language.spec import ModelSpec
from marglik.tables.cells import quote_text
from marglik.tables.columns import Column, TextColumn
from marglik.tables.table import Table, fold_name

IGNORE_REMEDY = "If the column has no such meaning, list it in model.ignore_columns."
_NUMBER = r"[0-9]*\.?[0-9]+"


class DosingTable:
    """`table` keeps every row's number, but a commented row's text cells are missing, so they cannot fail to parse."""

    def __init__(self, table: Table, spec: ModelSpec, formula: Formula) -> None:
        self.table, self.spec = table, spec
        self._ignored_columns = set(map(fold_name, spec.ignore_columns or ()))
        groups = [column for term in formula.random for column in term.columns]
        model_columns = [column for variable in formula.response for column in variable.columns]
        model_columns += [symbol.value[1] for symbol in formula.mean_inputs]
        self._model_columns = set(
            map(fold_name, [*model_columns, *groups, spec.subject_weights or "", spec.censoring or ""])
        )
        self.is_commented = self._find_commented_rows()
        if self.is_commented.any():
            is_commented = self.is_commented
            self.table = Table(
                table.names, table.n_rows, lambda index: _clear_cells(table.column(index), is_commented), table.pointer
            )
        for name in dict.fromkeys([*table.names[:1], *groups]):
            if self.has_column(name):
                self._check_comment_prefix(name)

    def has_column(self, name: str) -> bool:
        """Return True if the table has the column and `ignore_columns` does not list it."""
        return not self.is_ignored(name) and self.table.find_column(name) is not None

    def is_ignored(self, name: str) -> bool:
        return fold_name(name) in self._ignored_columns

    def is_read_by_model(self, name: str) -> bool:
        return fold_name(name) in self._model_columns

    def get_name(self, name: str) -> str:
        """Return the table's own spelling of a column that it has."""
        return self.table.names[self.table.find_column(name) or 0]

    def _find_commented_rows(self) -> np.ndarray:
        table = self.table
        if list(map(fold_name, table.names[:1])) != ["c"] or self.is_ignored("C") or self.is_read_by_model("C"):
            return np.zeros(table.n_rows, bool)
        codes, texts = table.read_labels(table.names[0])
        is_comment = _match_labels(texts, "^[Cc#]")
        is_unknown = np.append(~is_comment & ~_match_labels(texts, f"^-?{_NUMBER}$"), False)[codes]
        if is_unknown.any():
            row = is_unknown.argmax()
            raise table.build_error(
                f"The comment column {quote_text(table.names[0])} has {quote_text(texts[codes[row]])} "
                f"in row {row + 1}. Write C or # to exclude a row, or leave the cell empty. {IGNORE_REMEDY}"
            )
        return np.append(is_comment, False)[codes]

    def _check_comment_prefix(self, name: str) -> None:
        """Reject a label such as C1 among numeric labels: it may be a label or a commented row of subject 1."""
        column = self.table.column(self.table.find_column(name) or 0)
        if not isinstance(column, TextColumn):
            return
        if not pc.any(pc.match_substring_regex(column.cells, r"^\s*[C#]")).as_py():
            return
        codes, texts = column.read_labels()
        is_prefixed = _match_labels(texts, rf"^[C#]\s*{_NUMBER}$")
        if is_prefixed.any() and _match_labels(texts, f"^{_NUMBER}$").any():
            row = np.append(is_prefixed, False)[codes].argmax()
            raise self.table.build_error(
                f"{quote_text(name)} has {quote_text(texts[codes[row]])} in row {row + 1}, among numbers, "
                "which NONMEM would read as a commented row. Remove the row, or mark it in a first column named C. "
                + IGNORE_REMEDY
            )


def _match_labels(texts: np.ndarray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(pa.array(texts, pa.large_string()), pattern).to_numpy(zero_copy_only=False)


def _clear_cells(column: Column, mask: np.ndarray) -> Column:
    if not isinstance(column, TextColumn):
        return column
    return replace(column, cells=pc.if_else(pa.array(mask), pa.scalar(None, column.cells.type), column.cells))
