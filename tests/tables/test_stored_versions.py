"""Tables stored by a released version open in every later one. The fixture files must never be regenerated."""

from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

from marglik.errors import MarglikError
from marglik.tables.columns import LevelOrder
from marglik.tables.store import TableStore
from tests.errors import assert_raises_error


def test_version_1():
    table = TableStore(Path(__file__).with_name("version_1")).open_table("0" * 32, "owner")
    assert (table.names, table.n_rows) == (("id", "dose", "y", "arm", "nested"), 2)
    assert table.read_labels("id").texts.tolist() == ["1.1", "1.10"]
    assert_array_equal(table.read_numbers("dose"), [0.5, np.nan])
    assert_array_equal(table.read_numbers("y"), [1.5, np.nan])
    assert table.column(3).infer_kind()[0] == "text"
    with assert_raises_error("invalid_data", "array or object"):
        table.read_numbers("nested")


def test_version_2():
    table = TableStore(Path(__file__).with_name("version_2")).open_table("0" * 32, "owner")
    assert (table.names, table.n_rows, table.sheet) == (("y", "arm"), 2, "trial")
    assert_array_equal(table.read_numbers("y"), [1.5, np.nan])
    assert table.read_labels("arm").texts.tolist() == ["high", "low"]
    assert table.get_level_order("arm") == LevelOrder(["low", "high"], is_ordered=True)


def test_damaged_version_1_raises_only_invalid_data(tmp_path):
    (source,) = Path(__file__).with_name("version_1").iterdir()
    data, codes = source.read_bytes(), set()
    for index in range(0, len(data), 3):
        (tmp_path / source.name).write_bytes(data[:index] + bytes([data[index] ^ 1 << index % 8]) + data[index + 1 :])
        try:
            table = TableStore(tmp_path).open_table("0" * 32, "owner")
            for name in table.names[:4]:
                table.read_labels(name)
        except MarglikError as error:
            codes.add(error.code)
    assert codes == {"invalid_data"}
