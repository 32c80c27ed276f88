"""The keys of the image data sets."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from gpurun_builtin.common.options import Name, SplitOptions

Side = Annotated[int, Field(ge=1, le=4096)]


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
    """bilinear (the default) or bicubic."""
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
    group: Name | bool = True
    """Its column whose images stay together in a split. true: an id whose values repeat."""

    task: Literal["classification", "multi-label"] | None = None
    """classification (the default), or multi-label for several labels an image."""
    page: int | None = Field(default=None, ge=1)
    """The page to read, of TIFF files that have several. The first is 1."""
    reading: Literal[1] | None = None
    """1 finds and decodes the files as release 0.2.0 did."""

    def model_post_init(self, context: Any, /) -> None:
        names_a_column = self.target or self.file_column or isinstance(self.group, str)
        if names_a_column and not self.labels:
            raise ValueError("target, file_column and group are columns of `labels`: give that")
        if self.page and self.reading:
            raise ValueError("reading = 1 always takes the first page: leave `page` out")
        if self.task == "multi-label" and not self.labels:
            raise ValueError("multi-label needs a table of each image's labels: give `labels`")


class TorchvisionOptions(ImageOptions):
    source: Name
    """The set's name in torchvision.datasets, such as "CIFAR10"."""
    root: Path | None = None
    """The folder that holds the set or receives it. Default: the data folder."""
    arguments: dict[str, bool | int | str] = Field(default={})
    """More arguments for the set's class, such as {split = "letters"} for EMNIST."""
