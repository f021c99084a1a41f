import errno
import subprocess
import sys

import numpy as np
import pytest

from marglik.errors import MarglikError
from marglik.tables.inline import read_columns, read_csv
from marglik.tables.store import TableStore
from tests.errors import assert_raises_error, override_settings

TEXT = "id;x;n;n\n1.1;0,5;;\n1.10;NA;;\n"


@pytest.fixture
def store(tmp_path):
    return TableStore(tmp_path / "tables")


def test_a_stored_table_reads_as_the_inline_one(store):
    description = store.save_table(read_csv(TEXT), "key")
    assert (description["n_rows"], description["columns"]) == (2, ["id", "x", "n", "n"])
    assert TableStore(store.directory).describe_table(description["id"], "key") == description
    table = store.open_table(description["id"], "key")
    assert table.read_labels("id").texts.tolist() == ["1.1", "1.10"]
    np.testing.assert_array_equal(table.read_numbers("x"), [0.5, np.nan])
    assert (table.key, table.copy_with_constant("x", "1").key) == (description["id"], None)


def test_column_kinds_are_stored(store):
    dataset_id = store.save_table(read_columns({"a": [1, 2], "b": ["1", "2"], "c": [True, False], "d": [[], []]}), "")[
        "id"
    ]
    table = store.open_table(dataset_id, "")
    assert [table.infer_kind(name)[0] for name in "abc"] == ["number", "text", "boolean"]
    with assert_raises_error("invalid_data", "'d'"):
        table.infer_kind("d")


def test_not_found(store):
    dataset_id = store.save_table(read_csv(TEXT), "key")["id"]
    table = store.open_table(dataset_id, "key")
    for call in store.open_table, store.describe_table, store.delete_table:
        for arguments in (dataset_id, "another key"), (table.path.stem, "key"), ("../\0", "key"):
            with assert_raises_error("not_found"):
                call(*arguments)
    store.delete_table(dataset_id, "key")
    with assert_raises_error("not_found"):
        table.read_numbers("x")


def test_stored_bytes(store):
    size = store.open_table(store.save_table(read_csv(TEXT), "")["id"], "").path.stat().st_size
    with override_settings(max_stored_bytes=2 * size):
        store.save_table(read_csv(TEXT), "")
    with override_settings(max_stored_bytes=3 * size - 1), assert_raises_error("too_large"):
        store.save_table(read_csv(TEXT), "")
    assert len(list(store.directory.iterdir())) == 2


def test_a_full_disk_leaves_nothing(store, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with assert_raises_error("too_large", "disk"):
        store.save_table(read_csv(TEXT), "")
    assert not list(store.directory.iterdir())


@pytest.mark.slow
def test_a_temporary_file_is_removed_only_after_its_writer_is_killed(store):
    script = f"""
import os, pathlib, time
from marglik.tables.inline import read_csv
from marglik.tables.store import TableStore
os.fsync = lambda _: print(flush=True) or time.sleep(60)
TableStore(pathlib.Path({str(store.directory)!r})).save_table(read_csv("x,y\\n1,2"), "")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            store.save_table(read_csv(TEXT), "")
            assert sorted(path.suffix for path in store.directory.iterdir()) == [".parquet", ".partial"]
        finally:
            writer.kill()
    store.save_table(read_csv(TEXT), "")
    assert [path.suffix for path in store.directory.iterdir()] == [".parquet", ".parquet"]


def test_damage_and_other_versions_are_refused(store, monkeypatch):
    dataset_id = store.save_table(read_columns({"x": [1.5]}), "")["id"]
    path = store.open_table(dataset_id, "").path
    path.write_bytes(path.read_bytes().replace(np.float64(1.5).tobytes(), np.float64(2.5).tobytes()))
    with assert_raises_error("invalid_data", "Upload it again"):
        store.open_table(dataset_id, "").read_numbers("x")
    monkeypatch.setattr("marglik.tables.stored.FORMAT_VERSION", 1)
    with assert_raises_error("invalid_data", "another version"):
        store.describe_table(dataset_id, "")


def test_the_quota_counts_changes_by_another_process(store):
    other = TableStore(store.directory)
    size = store.open_table(store.save_table(read_csv(TEXT), "")["id"], "").path.stat().st_size
    dataset_id = other.save_table(read_csv(TEXT), "")["id"]
    with override_settings(max_stored_bytes=2 * size):
        with assert_raises_error("too_large"):
            store.save_table(read_csv(TEXT), "")
        other.delete_table(dataset_id, "")
        store.save_table(read_csv(TEXT), "")


def test_damage_to_any_byte_is_refused_or_harmless(store):
    dataset_id = store.save_table(
        read_columns({"x": [1.5, 2.5], "arm": {"cells": ["a", "b"], "levels": ["b", "a"]}}), ""
    )["id"]
    path = store.open_table(dataset_id, "").path
    data = path.read_bytes()

    def read_contents():
        table = store.open_table(dataset_id, "")
        return (
            table.names,
            table.read_numbers("x").tolist(),
            table.read_labels("arm").texts.tolist(),
            table.get_level_order("arm"),
        )

    expected = read_contents()
    for index in range(len(data)):
        path.write_bytes(data[:index] + bytes([data[index] ^ 1 << index % 8]) + data[index + 1 :])
        try:
            assert read_contents() == expected
        except MarglikError as error:
            assert error.code == "invalid_data"
    for length in 0, 4, len(data) // 2, len(data) - 1:
        path.write_bytes(data[:length])
        with assert_raises_error("invalid_data", "Upload it again"):
            store.describe_table(dataset_id, "")
    store.delete_table(dataset_id, "")
