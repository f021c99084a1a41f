import pytest

from marglik.language.spec import ModelSpec
from marglik.model.preparation import prepare_design
from marglik.tables.inline import read_columns, read_csv


@pytest.fixture
def design():
    """design(formula, columns or CSV text, **the model's other fields)"""

    def build(formula, data, family="gaussian", response=True, **fields):
        table = read_csv(data) if isinstance(data, str) else read_columns(data)
        return prepare_design(table, ModelSpec(formula=formula, family=family, **fields), response=response)

    return build
