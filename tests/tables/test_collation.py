"""The expected orders are those of sort() in R 4 with ICU, under en_US."""

import pytest

from marglik.tables.collation import sort_texts


@pytest.mark.parametrize(
    "expected",
    [
        ["-", "+"],
        ["<18", ">64", "≥65", "18-64", "65+"],
        ["a", "A", "a b", "a_b", "a-b", "a.b", "a1", "a10", "a2", "aa", "ab", "Ab", "b"],
        ["cote", "Cote", "coté", "côte", "côté", "cotes"],
        ["ad", "ae", "æ", "af", "Łódź", "Lyon", "Øst", "Oz", "ss", "ß", "st", "z", "β", "µg"],
    ],
)
def test_sort_order_matches_r(expected):
    assert sort_texts(expected[::-1]) == expected
