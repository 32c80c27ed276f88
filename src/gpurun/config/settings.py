"""The keys that the core owns. A table with a `name` is checked in part_tables.py."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator

from gpurun.components import core_parts
from gpurun.components.core_parts import Count, Direction, Fraction, NotNegative, Positive
from gpurun.contract.component import Options
from gpurun.contract.images import Resize
from gpurun.usercode.live import NAMED_IN_TRAIN


def _count_or_all(value: Any, check: Any) -> Any:
    """Makes one complaint, where pydantic would make one for each side of the union."""
    try:
        return check(value)
    except ValidationError as error:
        wanted = error.errors()[0]["msg"].removeprefix("Input ")
        if not isinstance(value, int):
            wanted += ' or "all"'
        raise ValueError(f"{wanted}, not {json.dumps(value):.60}") from None


def _switch_or_auto(value: Any) -> Any:
    if value != "auto" and not isinstance(value, bool):
        raise ValueError(f'should be true, false or "auto", not {json.dumps(value):.60}')
    return value


LONGEST_TAG = 100
Tag = Annotated[str, Field(min_length=1, max_length=LONGEST_TAG)]
Switch = Annotated[bool | Literal["auto"], BeforeValidator(_switch_or_auto)]
BatchSize = Annotated[Count | Literal["all"] | None, WrapValidator(_count_or_all)]

LABELS = ("name", "tags", "note")
"""The keys that only describe a run."""
LENGTHS = ("train.epochs", "train.steps")
CONDITIONS = (
    "train.workers",
    "train.cache",
    "train.worker_timeout_seconds",
    "train.engine",
    "train.checkpoint_every_seconds",
    "trackers",
    "device",
)
"""The keys that say how a run is computed and watched, and not what it computes."""


class Top(Options):
    name: str = Field(min_length=1, max_length=200)
    """The run's name. Default: the file's stem."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the first weights, splits, order of rows and augmentation."""
    deterministic: bool = False
    """Use only deterministic kernels, which a GPU needs to repeat a run bit for bit."""
    start_from: str | None = Field(None, min_length=1)
    """A weights file or an earlier run to start from."""
    script_args: list[str] = Field(default_factory=list)
    """The command line that your files' own argparse sees."""
    tags: list[Tag] = Field(default_factory=list)
    """Words to find the run by, with `gpurun runs --tag`."""
    note: str | None = None
    """What the run is for."""


class Preprocess(Options):
    flatten: bool | None = None
    """Make each row a vector. Default: only if the model needs it."""
    shape: list[Count] | None = Field(None, min_length=1)
    """Reshape each row to this, last of all."""
    normalize: Any = None
    """true standardizes by the training rows; or {mean = ..., std = ...}. On for tables."""
    resize: Any = None
    """Resize images to this square, or to [height, width]. false overrides the model's default."""
    flip: bool = False
    """Mirror half of the training images, left to right."""
    crop: int = Field(0, ge=0, le=1024)
    """Pad training images with this many black pixels, and crop back at a random place."""
    resized_crop: float | None = Field(None, gt=0, le=1)
    """Enlarge a random part of each training image, with at least this share of its area."""
    color_jitter: float | None = Field(None, ge=0, le=1)
    """Change each training image's brightness, contrast and saturation by up to this share."""

    @property
    def augments(self) -> bool:
        return bool(self.flip or self.crop or self.resized_crop or self.color_jitter)

    @property
    def resizing(self) -> Resize | None:
        if not self.resize:
            return None
        return Resize(**self.resize)


class Normalize(Options):
    mean: list[float] = Field(min_length=1)
    std: list[Positive] = Field(min_length=1)


class DeviceSettings(Options):
    name: str = "auto"
    """auto, cpu, cuda, cuda:1, mps, or a plugin's backend."""
    threads: int | None = Field(None, ge=1, le=1024)
    """CPU threads. Default: the cores that this process may use."""


class EarlyStop(Options):
    metric: str = "validation_loss"
    """A validation metric, or a number from an objective, a step function or a callback."""
    direction: Direction | None = None
    """For such a number, whether max or min is better."""
    patience: Count = 5
    """Stop after this many evaluations without a new best."""


class Train(Options):
    epochs: int = Field(10, ge=0, le=10**9)
    """Passes over the training rows. With 0, the model is only evaluated."""
    steps: Count | None = None
    """The run's length, in place of epochs."""
    batch_size: BatchSize = 32
    """Rows in a batch, over all ranks; or "all"."""
    drop_last: bool = False
    """Leave out an epoch's last batch if it is short."""
    workers: int | None = Field(None, ge=0, le=256)
    """Processes that read a Dataset. Default: a DataLoader's own, or else 0."""
    worker_timeout_seconds: Positive | None = None
    """How long to wait for a worker's batch. Default: a DataLoader's timeout, or 120."""
    cache: Switch = "auto"
    """Keep a Dataset's rows, and a frozen body's features. auto: where nothing can be random."""
    shuffle: bool = True
    """Draw a new order of rows each epoch."""
    validation: Fraction = 0.0
    """Share of the training rows held out, when the data has no such split."""
    folds: int | None = Field(None, ge=2, le=1000)
    """In place of validation: hold out fold number seed % folds. `sweep --folds` sets it."""
    precision: Literal["fp32", "tf32", "bf16", "fp16", "fp64"] = "fp32"
    """fp32, tf32, bf16, fp16 or fp64. bf16 and fp16 keep fp32 weights."""
    engine: Literal["auto", "eager", "dense", "graph", "stacked", "compile"] = "auto"
    """eager, dense, graph, stacked or compile. auto takes the fastest safe one."""
    accumulate: Count = 1
    """Batches in one step."""
    clip_norm: Positive | None = None
    """Scale the gradients down to at most this norm."""
    early_stop: EarlyStop | None = None
    """Stop when a metric stalls, and keep the best weights."""
    outputs: Literal["logits", "probabilities"] | None = None
    """Whether the model gives logits or probabilities to your own loss. Default: detected."""
    class_axis: int | None = Field(None, ge=-8, le=8)
    """Where an output of three or more dimensions has its classes. Default: by its shape."""
    log_every_steps: Count = 200
    """How often the training loss is shown and recorded."""
    evaluate_every_epochs: Count = 1
    """How often to evaluate. The last epoch is always evaluated."""
    evaluate_every_steps: Count | None = None
    """In place of evaluate_every_epochs."""
    evaluate_batches: Count | None = None
    """Evaluate only so many batches of each split. An endless stream needs it."""
    checkpoint_every_seconds: NotNegative = 60
    """How often a checkpoint is saved. 0 saves after every step."""

    @property
    def holds_out(self) -> bool:
        return bool(self.validation or self.folds)

    def total_steps(self, steps_per_epoch: int | None) -> int:
        """Returns the run's length in steps, or 0 for a run by epochs of unknown length."""
        return self.steps or self.epochs * (steps_per_epoch or 0)


class Scheduling(Options):
    """The keys of [scheduler] that are not the scheduler's own."""

    warmup_steps: int | None = Field(None, ge=0, le=10**9)
    """Steps in which the learning rate rises linearly."""
    interval: Literal["epoch", "step"] | None = None
    """Whether a PyTorch scheduler steps each epoch (the default) or each step."""
    metric: str | None = None
    """For ReduceLROnPlateau. Default: validation_loss, or train_loss without validation rows."""


class Sweep(Options):
    """The table's other keys are the settings to vary."""

    seeds: Count = 1
    """How many seeds each setting runs with, counting up from `seed`."""
    folds: int | None = Field(None, ge=2, le=1000)
    """Cross-validate: each seed runs so many times, and each training row validates once."""
    metric: str | None = None
    """What to rank by. Default: the validation rows' accuracy, rmse or else loss."""
    direction: Direction | None = None
    """For a number of your own, whether max or min is better."""
    trials: Count | None = None
    """Search with Optuna, trying this many settings, in place of a grid."""
    prune: bool = True
    """In a search, stop the trials that lag behind the median."""


def key_called(name: str) -> str | None:
    """Returns the dotted key of a run that a bare name, such as `epochs`, or a key stands for."""
    fields_by_table = {
        "train": [*Train.model_fields, *NAMED_IN_TRAIN],
        "optimizer": [*core_parts.Adam.model_fields, *core_parts.Sgd.model_fields],
        "scheduler": [*Scheduling.model_fields],
        "preprocess": [*Preprocess.model_fields],
        "device": [*DeviceSettings.model_fields],
        "model": [],
        "dataset": [],
    }
    if name in Top.model_fields or name.partition(".")[0] in fields_by_table:
        return name
    for table, fields in fields_by_table.items():
        if name in fields:
            return f"{table}.{name}"
    return None
