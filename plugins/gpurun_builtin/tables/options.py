"""The keys of the table data set."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from gpurun_builtin.common.options import Name, TaskOptions

MAX_HEADER_ROWS = 10


class TableOptions(TaskOptions):
    path: Path | None = None
    """A file of text, which may be gzipped or zipped; a workbook; or a Parquet file."""
    frame: Any = None
    """From Python, in place of path: a pandas DataFrame."""
    target: Name | Annotated[list[Name], Field(min_length=1)]
    """The column to predict, or a list of columns of numbers, or of 0 and 1."""
    features: Annotated[list[Name], Field(min_length=1)] | None = None
    """The input columns. Default: all others, except identifiers and free text."""
    ignore: list[Name] = Field(default=[])
    """Columns to leave out."""
    categories: list[Name] = Field(default=[])
    """Columns to read as categories even if they hold numbers."""
    dates: list[Name] | None = None
    """Columns to read as dates or times. Default: those that look so."""
    date_format: Annotated[str, Field(pattern="%")] | None = None
    """As for strptime, such as "%d/%m/%Y". Default: detected."""
    test_path: Path | None = None
    """A second table with the test rows."""
    split: Literal["auto", "random", "time", "group"] = "auto"
    """How rows are held out: auto, time, group or random."""
    time: Name | None = None
    """The column of dates or numbers to split by. Default: a date whose order the rows are in."""
    group: Name | None = None
    """The column whose rows stay together. Default: an id with many values that repeat."""
    sheet: Name | None = None
    """The workbook's sheet. Default: the first that has the target."""
    header: bool | Annotated[int, Field(ge=1, le=MAX_HEADER_ROWS)] = True
    """Whether a row names the columns, or how many rows do. If none, they are "1", "2"..."""
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """The character between cells. Default: a comma, semicolon, tab, bar or spaces."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, "." or ",". Default: detected."""
    encoding: Name | None = None
    """Such as "shift_jis". Default: detected."""
    missing: list[str | int | float] | None = None
    """The words or numbers that mean an empty cell. Words replace NA, null, ? and the like."""
    case_sensitive: bool = False
    """Whether labels that differ only in letter case are different labels."""
    coding: Literal[1] | None = None
    """1 gives the inputs of release 0.1.0, with none for dates or for empty cells."""
    reading: Literal[1] | None = None
    """1 reads the file as release 0.2.0 did."""

    def model_post_init(self, context: Any, /) -> None:
        if (self.path is None) == (self.frame is None):
            raise ValueError("needs a `path`, or from Python a `frame`, and only one of them")
        if self.time and self.group and self.split == "auto":
            raise ValueError('has both `time` and `group`: set split = "time" or "group"')

    @property
    def targets(self) -> list[str]:
        if isinstance(self.target, str):
            return [self.target]
        return self.target
