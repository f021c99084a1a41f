"""Resolution of a request's `data` to a table."""

from dataclasses import dataclass

from marglik.api.schemas.data import Data
from marglik.tables import inline
from marglik.tables.store import TableStore
from marglik.tables.table import Table


@dataclass(frozen=True)
class TableResolver:
    """Opens inline tables, and the stored tables of one owner."""

    store: TableStore
    owner: str
    file: Table | None = None  # from `marglik run --data`; it replaces the request's `data`

    def open_table(self, data: Data, pointer: str = "/data") -> Table:
        if self.file is not None and pointer == "/data":
            return self.file
        if data.dataset is not None:
            return self.store.open_table(data.dataset, self.owner, pointer)
        if data.columns is not None:
            return inline.read_columns(data.columns, pointer=f"{pointer}/columns")
        if data.records is not None:
            return inline.read_records(data.records, pointer=f"{pointer}/records")
        return inline.read_csv(data.csv or "", pointer=f"{pointer}/csv")

    def open_optional_table(self, data: Data | None, pointer: str) -> Table | None:
        return None if data is None else self.open_table(data, pointer)
