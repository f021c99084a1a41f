"""Tables: inside a request, and stored."""

from typing import Annotated, Any, Self

from pydantic import Field, SkipValidation, model_validator

from marglik.api.schemas.common import Reply
from marglik.fields import RequestModel

# The table readers validate these, one column at a time.
Columns = Annotated[dict[str, Any], SkipValidation]
Records = Annotated[list[dict[str, Any]], SkipValidation]


class Data(RequestModel):
    """A table with one row for each observation, in exactly one of four forms."""

    columns: Columns | None = Field(
        None, description="Column name -> its cells, or a factor as an object with `cells`, `levels` and `ordered`."
    )
    records: Records | None = Field(None, description="One object for each row; an absent key is a missing cell.")
    csv: str | None = Field(None, description="Delimited text with a header.")
    dataset: str | None = Field(None, description="The id of a stored table.")

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of columns, records, csv and dataset, and not an empty one")
        if not isinstance(self.columns or self.records, dict | list | None):
            raise ValueError("columns maps names to arrays, and records is an array of objects")
        return self


class Upload(RequestModel):
    """A file, for clients that can send only JSON."""

    base64: str = Field(description="The file's bytes in base 64.")
    sheet: str | None = Field(None, description="The worksheet to read, if the file is a workbook.")


class DatasetReply(Reply):
    """A stored table."""

    id: str = Field(description="What to give as `data.dataset`.")
    n_rows: int
    columns: list[str]
    sheet: str | None = Field(None, description="The worksheet that was read, if the file was a workbook.")
