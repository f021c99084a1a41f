import numpy as np
import pytest

from marglik.tables.inline import read_columns, read_records
from tests.errors import assert_raises_error, override_settings


def build_table(cells):
    return read_columns({"x": cells})


def read_row_labels(table, *listed):
    codes, texts = table.read_labels("x", listed)
    return [texts[code] if code >= 0 else None for code in codes]


def test_missing_cells():
    table = build_table([1.5, None, "", "NA", "NaN", "#N/A", ".", " NA ", float("nan")])
    np.testing.assert_array_equal(table.read_numbers("x"), [1.5] + [np.nan] * 8)
    assert read_row_labels(table) == ["1.5"] + [None] * 8
    assert read_row_labels(build_table(["NA", ".", None]), "NA") == ["NA", None, None]


def test_long_columns_keep_long_ids():
    assert read_row_labels(build_table([2**53, 2**53 + 1] * 500))[:2] == [str(2**53), str(2**53 + 1)]
    assert read_row_labels(build_table([1, 2.5] * 500))[:2] == ["1", "2.5"]


def test_labels_are_text():
    assert read_row_labels(build_table([1, 1.0, -0.0, 0, 2.5, None])) == ["1", "1", "0", "0", "2.5", None]
    assert read_row_labels(build_table(["1.1", "1.10", " a", "a \0"])) == ["1.1", "1.10", "a", "a"]
    assert read_row_labels(build_table([2**53, 2**53 + 1, 10**400])) == [str(2**53), str(2**53 + 1), str(10**400)]
    assert read_row_labels(build_table([-1.5, -0.0, 0, 2, 2])) == [
        "-1.5",
        "0",
        "0",
        "2",
        "2",
    ]  # sorted, which is a path of its own
    assert read_row_labels(build_table([float("nan")])) == [None]
    assert len(build_table([1, 1.0, "a"]).read_labels("x").texts) == 2


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([1, "NA"], "number"),
        (["NA", "NA", 1], "number"),
        (["0.5", "1"], "decimal_strings"),
        (["1", "2"], "text"),
        (["low", "high", "10"], "text"),
        (["10mg", "20mg", "0"], "text"),
        ([True, "NA", False], "boolean"),
    ],
)
def test_kinds(cells, kind):
    assert build_table(cells).infer_kind("x")[0] == kind


@pytest.mark.parametrize("cells", [["BLQ", 1, 2], ["45%", "50%"], ["1,234.5", "2,000.5"], ["1,234", 12]])
def test_numbers_with_text_never_become_a_factor(cells):
    with assert_raises_error("invalid_data", "'x'", cells[0], "row 1"):
        build_table(cells).infer_kind("x")


def test_unused_columns_may_hold_anything():
    table = read_columns({"x": [1, 2], "notes": [{"a": 1}, [2]]})
    assert table.read_numbers("x").tolist() == [1, 2]
    with assert_raises_error("invalid_data", "'notes'", "row 1"):
        table.read_labels("notes")


def test_names():
    table = read_columns({" Dose": 1, "t": 2, "T": 3, "ab": 4, "AB": 5})
    assert [table.read_numbers(name)[0] for name in ("dose", "t", "T")] == [1, 2, 3]
    with assert_raises_error("invalid_data", "'ab'", "'AB'"):
        table.read_numbers("Ab")


def test_records():
    rows = [{"x": 1}, {"y": 2, "x": None}]
    for table in read_records(rows), read_columns(rows):
        np.testing.assert_array_equal(table.read_numbers("y"), [np.nan, 2])
    with assert_raises_error("invalid_data", "row 2"):
        read_records([{"x": 1}, 2])


def test_records_are_read_by_key_and_not_by_position():
    assert read_records([{"x": 1, "y": 2}, {"y": 4, "x": 3}]).read_numbers("x").tolist() == [1, 3]
    np.testing.assert_array_equal(read_records([{"x": 1, "y": 2}, {"x": 3, "z": 4}]).read_numbers("z"), [np.nan, 4])
    assert read_row_labels(read_records([{"x": "ab"}, {"x": "cd"}])) == ["ab", "cd"]
    with assert_raises_error("invalid_data", "row 2"):
        read_records([{"x": 1, "y": 2}, "xy"])


def test_with_constant():
    table = read_columns({"x": [1, 2], "y": [3, 4]})
    changed = table.copy_with_constant("X", "0.5")
    assert [changed.read_numbers("x").tolist(), changed.read_numbers("y").tolist()] == [[0.5, 0.5], [3, 4]]
    assert table.read_numbers("x").tolist() == [1, 2]


def test_shape():
    with assert_raises_error("invalid_data", "'b'"):
        read_columns({"a": [1, 2], "b": [1]})
    with override_settings(max_rows=1), assert_raises_error("too_large"):
        build_table([1, 2])
