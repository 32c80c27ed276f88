"""What a data set gets and gives, and what a model is told of the data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor
    from torch.utils.data import DataLoader, Dataset

    from gpurun.contract.holding_out import Fold, HeldOutLog
    from gpurun.contract.images import Resize

Task = Literal["classification", "binary", "multi-label", "regression", "other"]
YES_OR_NO = ("binary", "multi-label")
"""The tasks in which each output says yes or no."""
Split: TypeAlias = "tuple[Tensor, Tensor] | Dataset[Any] | DataLoader[Any]"


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a data set's or a model's `build`, or a `read`, may depend on besides its options."""

    seed: int
    data_dir: Path
    """Where downloads and caches go. It may not exist yet, and may be read-only."""
    offline: bool = False
    """Download nothing."""
    state: Mapping[str, Any] | None = None
    """The `Data.state` of the run that is resumed, or that start_from names, if that had the same
    data set. Code the inputs by it, since the weights expect that."""
    classes: Sequence[str] | None = None
    """That run's classes. gpurun puts `Data.classes` back into their order."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """In a sweep's worker, lasts from one seed's build to the next, as for a parsed file. Keep in
    it only what no seed changes."""
    restoring: bool = False
    """For a model: stored weights will replace all of its own, so fetch none. For a data set:
    `state` is this very run's."""
    files: Path | None = None
    """A folder that lasts for this call. The run keeps what is left in it, and later calls for that
    run, or for one that starts from it, find it there."""
    fold: Fold | None = None
    """Under cross-validation. A data set that fits a coding to its training rows should take these
    out first, and give them as its validation split. Otherwise gpurun takes them out afterwards."""
    _held_out: HeldOutLog | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Data:
    """A data set's rows.

    A pair of tensors lives on the device when it fits. A Dataset is read a batch at a time,
    through `__getitems__` where it has one; its `targets` attribute, if any, spares a pass. It may
    be an IterableDataset, or be in a DataLoader, whose settings the run takes over.
    """

    train: Split
    validation: Split | None = None
    test: Split | None = None
    classes: Sequence[str] | None = None
    task: Task | None = None
    """Inferred from the targets when None."""
    times: ArrayLike | None = None
    """One for each training row. Validation rows are then the latest, and folds go forward."""
    groups: ArrayLike | None = None
    """One for each training row. Without `times`, a group's rows are held out together."""
    identities: Mapping[str, Sequence[Hashable]] = field(default_factory=dict)
    """By split, a value for each row that only its copies share, in place of its inputs."""
    collate: Callable[[list[Any]], Any] | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    """JSON values for the model, such as a vocabulary's size."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that the run stores and hands to `read`."""
    divisor: float | None = None
    """Inputs are stored compactly, such as uint8 pixels; each batch is divided by this."""
    resize: Resize | None = None
    """How its images get their size. gpurun does that to any rows of another size."""
    deterministic: bool = False
    """Its Datasets give the same rows each time that they are read."""
    texts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By split, each row as the report should show it."""
    lines: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By split, each row's line in its file, for the report."""
    input_names: Sequence[str] | None = None
    """One for each input column. An export carries them, and `predict` finds a frame's by them."""
    target_names: Sequence[str] | None = None
    """For `predict -o` and the report. Default: the data set's option `target`, if any."""
    tabular: bool = False
    """Inputs are a table's raw columns. gpurun fills NaN with the training rows' mean, and
    standardizes the columns and a regression target."""
    notes: Sequence[str] = ()
    """What was inferred or dropped, shown to the user."""
    fingerprint: str | None = None
    """Changes whenever the rows do. When None, gpurun hashes the tensors, or a Dataset's labels
    and a sample of its rows."""
    recoded: str | None = None
    """Why the inputs could not be coded by `Context.state`. The run warns, and scales afresh."""


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    """What a model needs to size itself. Shapes are one row's."""

    input_shape: tuple[int, ...]
    target_shape: tuple[int, ...] = ()
    outputs: int
    classes: tuple[str, ...] | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    """`Data.extra`. A table's "numbers" lists the inputs that are numbers, and not one-hot."""
    task: Task = "classification"


@dataclass(frozen=True, kw_only=True)
class Rows:
    """What a data set's `read` returns, when it has more to say than the bare inputs.

    `read(state, inputs)` gets one item for each thing the user typed: a string for an INPUT
    (usually a path), and a list of cells for each `--values`.
    """

    inputs: Any
    """A tensor, or a tuple or dict of them, in the form of the splits' inputs."""
    collate: Callable[[list[Any]], Any] | None = None
    """With it, `inputs` is a list of rows, and this turns some of them into a batch."""
    names: Sequence[str] | None = None
    """Where each row came from, such as its file."""
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The input's columns as they were typed, for `predict --keep`."""
    notes: Sequence[str] = ()
