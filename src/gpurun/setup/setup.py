"""The Setup: all that a run has decided, and that it stores in data.json."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gpurun.components.registry import Registry
from gpurun.config.experiment import Experiment
from gpurun.config.layers import BY_STEPS, Table
from gpurun.config.parts import Part
from gpurun.config.settings import Train
from gpurun.contract.data import DataInfo
from gpurun.contract.holding_out import Mask
from gpurun.data.preprocessing import PreprocessSpec
from gpurun.model.decoding import Decoder
from gpurun.store.records import Json


@dataclass(frozen=True, kw_only=True)
class RowForm:
    """The form of one row's input, as the data set gives it."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, kw_only=True)
class ModelSetup:
    """What rebuilding the model and reading new inputs takes. Every release has stored this."""

    info: DataInfo
    """As the model got it, after resizing and flattening."""
    state: dict[str, Any]
    """The data set's `Data.state`."""
    preprocess: PreprocessSpec
    decoder: Decoder
    """Of the model's own output."""
    row: RowForm | None = None
    """None unless the input is one tensor that has the same shape in every row."""
    tokens: RowForm | None = None
    """In place of `row`, where the input is a sequence of whole numbers of any length."""
    input_columns: list[str] | None = None
    """Where the inputs came as a DataFrame, or the data set names them."""
    target_names: list[str] | None = None
    whole_batches: bool = False
    """The batches came ready-made, so their rows need not have been their first axis."""
    loss: dict[str, Any] | None = None
    """The table of the loss that was chosen, where the experiment named none."""
    padding: int | None = None
    """A label that the user's loss has turned out to skip."""
    own_scoring: bool = False
    """No built-in loss reads the outputs as the user's does."""


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """The rows that were drawn, so that a resume draws none."""

    by_dataset: tuple[Mask, ...] = ()
    """Through `gpurun.hold_out` and `Fold.validates`, in the order of the calls."""
    validation: Mask | None = None
    """Of the training rows, for train.validation or train.folds."""
    later: Mask | None = None
    """Of the rest, those after a fold in time. They are not used."""
    stopping: Mask | None = None
    """Of the rest, those that early stopping and a plateau follow in place of a fold."""

    def in_turn(self) -> dict[str, Mask]:
        """Returns the masks that take training rows out, each of those that the last has left."""
        masks = {"validation": self.validation, "later": self.later, "stopping": self.stopping}
        return {name: mask for name, mask in masks.items() if mask}


@dataclass(frozen=True, kw_only=True)
class Setup(ModelSetup):
    """All that a run has decided: the ModelSetup, and what a resume needs besides."""

    raw_shape: tuple[int, ...]
    """Of a row's input before resizing and flattening."""
    held_out: HeldOut
    settings: dict[str, Any] = field(default_factory=dict)
    """By dotted key, the values that hold in place of the experiment's. None removes a key."""
    loss_class_axis: int | None
    """Where the model has its classes, if the loss takes them second. See Objective."""
    metric_decoder: Decoder
    """Differs from `decoder` where an objective hands the metrics something else."""
    one_hot_classes: int = 0
    """Where one-hot targets are read as the numbers of their classes: how many there are."""
    label_shift: int = 0
    """Under the model's own loss: 1 if each output is for the next position's label."""
    doubt: str | None = None
    """Why the usual metrics would be wrong on the model's own output."""

    @property
    def data_info(self) -> DataInfo:
        """The data as a loss, a metric or a step function is told of it."""
        return replace(self.info, input_shape=self.raw_shape)

    def loss_part(self, experiment: Experiment, registry: Registry) -> Part | None:
        """Returns the loss that the experiment names, or else the one that was chosen."""
        if experiment.loss or not self.loss:
            return experiment.loss
        return registered_loss(self.loss, registry)

    def document(
        self, experiment: Experiment, code_places: Mapping[Path, str] | None = None
    ) -> Table:
        """Returns the experiment's file with what was decided written into it."""
        document = experiment.document(code_places)
        decided = dict(self.settings)
        if self.loss:
            decided["train.loss"] = self.loss
        for key, value in copy.deepcopy(decided).items():
            table_name, _, name = key.rpartition(".")
            # A run that does not train has no [train].
            table = document.get(table_name, {}) if table_name else document
            if value is None:
                table.pop(name, None)
                continue
            table[name] = value
            if table_name == "train" and name in BY_STEPS:
                table.pop(BY_STEPS[name], None)
        return document

    def as_json(self) -> Json:
        stored = dict(vars(self))
        for name in ("info", "decoder", "metric_decoder", "held_out", "row", "tokens"):
            if stored[name]:
                stored[name] = asdict(stored[name])
        stored["preprocess"] = self.preprocess.stored()
        return stored


def train_settings(experiment: Experiment, decided: Mapping[str, Any]) -> Train:
    """Returns [train] with those of a Setup's `settings` that belong to it."""
    changes = {
        key.removeprefix("train."): value
        for key, value in decided.items()
        if key.startswith("train.")
    }
    return experiment.train.model_copy(update=changes)


def registered_loss(table: Mapping[str, Any], registry: Registry) -> Part:
    """Returns the built-in's or plugin's loss that a stored table names."""
    options = dict(table)
    name = options.pop("name")
    entry = registry.find("loss", name)
    return Part(name, entry, entry.component.options(**options))
