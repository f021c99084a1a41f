import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from marglik.design import cache, evict_designs
from marglik.language.spec import ModelSpec
from marglik.model.preparation import prepare_design
from marglik.tables.inline import read_columns
from marglik.tables.store import TableStore
from tests.errors import override_settings

A, B, C = (ModelSpec(formula=f"y ~ {terms} + (1 | id)", family="gaussian") for terms in ("1", "x", "0 + x"))


@pytest.fixture
def table(tmp_path):
    store = TableStore(tmp_path)
    columns = {"id": [1] * 10_000, "x": [1] * 10_000, "y": [1] * 10_000}
    return store.open_table(store.save_table(read_columns(columns), "")["id"], "")


def test_a_design_is_cached_until_evicted(table):
    design = prepare_design(table, A)
    assert prepare_design(table, A) is design
    assert prepare_design(table, A, response=False) is not design
    evict_designs(table.key)
    assert prepare_design(table, A) is not design


def test_the_least_recently_used_design_is_evicted_first(table):
    with override_settings(cache_bytes=800_000):  # a design here has four or five arrays of 80,000 bytes
        a, b = prepare_design(table, A), prepare_design(table, B)
        prepare_design(table, A)
        prepare_design(table, C)
        assert prepare_design(table, A) is a
        assert prepare_design(table, B) is not b


def test_one_build_for_concurrent_callers(table, monkeypatch):
    build = cache.build_design
    monkeypatch.setattr(cache, "build_design", lambda *args: time.sleep(0.1) or build(*args))
    with ThreadPoolExecutor(4) as pool:
        designs = list(pool.map(lambda _: prepare_design(table, A), range(4)))
    assert all(design is designs[0] for design in designs)


def test_a_table_deleted_during_its_build_is_not_cached(table, monkeypatch):
    build = cache.build_design
    monkeypatch.setattr(cache, "build_design", lambda *args: evict_designs(table.key) or build(*args))
    assert prepare_design(table, A) is not prepare_design(table, A)
