import pytest

from marglik.design import read_effects_table
from marglik.tables.inline import read_columns
from tests.errors import assert_raises_error

GIVEN = {"id": [2, 1, 1, 9], "v": [1, 2, 1, 1], "1 | id": [5, 4, 4, 0], "1|id:v": [3, 2, 1, 0]}


@pytest.fixture
def nested(design):
    return design("y ~ (1 | id/v)", "id,v,y\n1,1,0\n1,2,0\n2,1,0\n")


def test_effects_follow_the_design_order(nested):
    assert [b.tolist() for b in read_effects_table(read_columns(GIVEN), nested)] == [[[4], [5]], [[1], [2], [3]]]


@pytest.mark.parametrize(
    ("change", "mention"),
    [({"id": [3, 1, 1, 9]}, "'2'"), ({"1 | id": [5, 4, 3, 0]}, "row 3"), ({"t|id": [0] * 4}, "'t|id'")],
)
def test_problems(nested, change, mention):
    with assert_raises_error("invalid_data", mention):
        read_effects_table(read_columns(GIVEN | change), nested)
