"""The keys of the data sets that are arrays."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

import gpurun
from gpurun_builtin.common.options import Name, TaskOptions


class MnistOptions(gpurun.Options):
    root: Path | None = None
    """A folder to look in first."""
    mirrors: list[Annotated[str, Field(pattern=r"^https?://")]] | None = None
    """Web folders to download the gzipped files from. Default: the ones torchvision uses."""


class FashionMnistOptions(MnistOptions):
    pass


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
