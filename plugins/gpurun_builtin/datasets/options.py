"""Every data set's keys, apart from the code that needs heavy libraries."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

import gpurun

Name = Annotated[str, Field(min_length=1)]
Side = Annotated[int, Field(ge=1, le=4096)]


class MnistOptions(gpurun.Options):
    root: Path | None = None
    """A folder to look in first."""
    mirrors: list[Annotated[str, Field(pattern=r"^https?://")]] | None = None
    """Web folders to download the gzipped files from. Default: the ones torchvision uses."""


class FashionMnistOptions(MnistOptions):
    pass


class SplitOptions(gpurun.Options):
    test_fraction: float = Field(default=0.2, ge=0, lt=1)
    """The share of rows set aside for testing, when the data has no test rows of its own."""


class TaskOptions(SplitOptions):
    task: Literal["classification", "regression"] | None = None
    """Default: inferred from the targets."""


class IdxOptions(TaskOptions):
    train_inputs: Path
    """The IDX file of training images or other inputs, gzipped or not."""
    train_targets: Path
    """The IDX file of their labels."""
    test_inputs: Path | None = None
    """The IDX file of test inputs."""
    test_targets: Path | None = None
    """The IDX file of their labels."""


class NpzOptions(TaskOptions):
    path: Path
    """The .npz file."""
    train_inputs: Name | None = None
    """The array of training inputs. Default: one named like x_train, train_images or x."""
    train_targets: Name | None = None
    """The array of training targets. Default: one named like y_train, train_labels or y."""
    test_inputs: Name | None = None
    """The array of test inputs. Default: one named like x_test, if there is one."""
    test_targets: Name | None = None
    """The array of test targets. Default: one named like y_test, if there is one."""


class TableOptions(TaskOptions):
    path: Path | None = None
    """A file of text, which may be gzipped or zipped; a workbook; or a Parquet file."""
    frame: Any = None
    """From Python, in place of path: a pandas DataFrame."""
    target: Name | Annotated[list[Name], Field(min_length=1)]
    """The column to predict, or a list of columns of numbers."""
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
    sheet: Name | None = None
    """The workbook's sheet. Default: the first that has the target."""
    header: bool = True
    """Whether a row names the columns. If not, they are called "1", "2" and so on."""
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """The character between cells. Default: a comma, semicolon, tab, bar or spaces."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Default: detected."""
    encoding: Name | None = None
    """Such as "shift_jis". Default: detected among UTF-8, UTF-16, UTF-32 and Windows-1252."""
    missing: list[str] | None = None
    """The words that mean an empty cell. Default: NA, N/A, NaN, null, ? and the like."""
    case_sensitive: bool = False
    """Whether labels that differ only in letter case are different labels."""

    def model_post_init(self, context: Any, /) -> None:
        if (self.path is None) == (self.frame is None):
            raise ValueError("needs a `path`, or from Python a `frame`, and only one of them")

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target


class ImageOptions(SplitOptions):
    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = None
    """Resize to this square, or to [height, width]. Default: the images' own size if they
    share one of at most 256 a side, else 64."""
    channels: Literal[1, 3] | None = None
    """1 for grey, 3 for colour. Default: 1 if the images are grey."""
    fit: Literal["stretch", "crop"] | None = None
    """crop keeps the proportions, and cuts off the ends of the longer side. Default: stretch."""
    crop_fraction: float | None = Field(default=None, ge=0.25, le=1)
    """Scale to size / crop_fraction, and keep the centre. Default: 1."""
    interpolation: Literal["bilinear", "bicubic"] | None = None
    """Default: bilinear."""
    max_memory_mb: int = Field(default=2048, ge=0)
    """Images that need more than this once decoded are streamed from disk."""
    workers: int | None = Field(default=None, ge=1, le=256)
    """Threads that decode images. Default: one a core, at most 8."""


class ImageFolderOptions(ImageOptions):
    path: Path
    """A folder with a subfolder a class, or with train/ and test/ that each have them."""
    labels: Path | None = None
    """A table of the images' file names and classes, in place of a folder a class."""
    target: Name | None = None
    """Its column of classes. Default: the only one beside the file names."""
    file_column: Name | None = None
    """Its column of file names. Default: the one that names the most images."""

    def model_post_init(self, context: Any, /) -> None:
        if (self.target or self.file_column) and not self.labels:
            raise ValueError("target and file_column are columns of `labels`, which is not given")


class TorchvisionOptions(ImageOptions):
    source: Name
    """The set's name in torchvision.datasets, such as "CIFAR10"."""
    root: Path | None = None
    """The folder that holds the set or receives it. Default: the data folder."""
    arguments: dict[str, bool | int | str] = Field(default={})
    """More arguments for the set's class, such as {split = "letters"} for EMNIST."""
