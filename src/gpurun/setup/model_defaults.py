"""Takes back those of a model's defaults that do not suit the first weights or the data."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from statistics import fmean

import pydantic

from gpurun.config.experiment import Experiment
from gpurun.config.layers import BY_STEPS, Table
from gpurun.config.parts import Code, Part, dump
from gpurun.config.settings import Preprocess
from gpurun.config.toml_file import assignments
from gpurun.contract.data import Data, DataInfo
from gpurun.contract.messages import note
from gpurun.data.kinds.split import Split
from gpurun.setup.stored import StoredRun

_RESIZE = "preprocess.resize"
_NORMALIZE = "preprocess.normalize"


@dataclass(frozen=True)
class InputSettings:
    """The [dataset] and [preprocess] that hold."""

    dataset: Part
    preprocess: Preprocess
    defaults: Table
    """The model's defaults that still apply, by dotted key."""

    @property
    def has_dataset_defaults(self) -> bool:
        return any(key.startswith("dataset.") for key in self.defaults)

    def without(self, keys: Collection[str]) -> "InputSettings":
        """Takes these defaults back, and unsets those of them that are in [preprocess]."""
        taken_back = [key for key in (_RESIZE, _NORMALIZE) if key in keys and key in self.defaults]
        unset = {key.removeprefix("preprocess."): None for key in taken_back}
        return replace(
            self,
            preprocess=self.preprocess.model_copy(update=unset),
            defaults={key: value for key, value in self.defaults.items() if key not in keys},
        )

    def changes_to(self, experiment: Experiment) -> Table:
        """Returns how they differ from the experiment's, by dotted key. None removes a key."""
        dataset = _changes("dataset", experiment.dataset.arguments, self.dataset.arguments)
        return dataset | _changes("preprocess", dump(experiment.preprocess), dump(self.preprocess))


def _changes(table: str, before: Table, after: Table) -> Table:
    return {
        f"{table}.{name}": after.get(name)
        for name in before | after
        if before.get(name) != after.get(name)
    }


def as_trained(experiment: Experiment, earlier: StoredRun | None) -> InputSettings:
    """Replaces the model's defaults for the inputs with what an earlier run's weights expect."""
    settings = InputSettings(experiment.dataset, experiment.preprocess, experiment.defaults)
    if not (earlier and experiment.defaults):
        return settings
    names = experiment.dataset_defaults
    if names:
        settings = replace(settings, dataset=_dataset_as_in(earlier, experiment.dataset, names))
    return settings.without([_RESIZE, _NORMALIZE, *(f"dataset.{name}" for name in names)])


def _dataset_as_in(earlier: StoredRun, dataset: Part, names: list[str]) -> Part:
    """Gives these options of the data set the values that an earlier run had."""
    options = dataset.options
    assert not isinstance(options, Code)
    if earlier.has(dataset):
        trained = earlier.record.experiment["dataset"]
    else:
        trained = earlier.setup.preprocess.resize or {}
    table = {name: value for name, value in dump(options).items() if name not in names}
    table |= {name: trained[name] for name in names if name in trained}
    try:
        return replace(dataset, options=type(options).model_validate_json(json.dumps(table)))
    except pydantic.ValidationError:
        # The data set requires something that the earlier run does not say.
        return dataset


def for_the_data(settings: InputSettings, data: Data, info: DataInfo) -> InputSettings:
    """Keeps the defaults for resizing and normalizing only where the rows are raw pixels.

    Any other rows may be prepared already.
    """
    for_pixels = {}
    if _RESIZE in settings.defaults:
        for_pixels[_RESIZE] = settings.defaults[_RESIZE]
    if isinstance(settings.defaults.get(_NORMALIZE), dict):
        for_pixels[_NORMALIZE] = settings.defaults[_NORMALIZE]
    are_raw_pixels = data.divisor and len(info.input_shape) == 3
    if for_pixels and are_raw_pixels:
        settings = _for_pixels(settings, data, channels=info.input_shape[0])
    elif for_pixels:
        settings = settings.without(for_pixels)
        note(
            "The rows may be prepared already, so they are left as they are. If they are pixels "
            f"from 0 to 1, give the model what it expects: {_listed(for_pixels)}."
        )
    if settings.defaults:
        note(f"The model's defaults are {_listed(settings.defaults)}.")
    return settings


def lengths_for_the_data(experiment: Experiment, train: Split) -> Table:
    """Returns by dotted key the longer of steps and epochs, where a model's defaults give both."""
    rows = train.length
    batch_size = experiment.train.batch_size
    if not (rows and isinstance(batch_size, int)):
        return {}
    steps_an_epoch = math.ceil(rows / (train.batch_size(batch_size) * experiment.train.accumulate))
    longer = {}
    for step_key, epoch_key in BY_STEPS.items():
        steps = experiment.defaults.get(f"train.{step_key}")
        epochs = experiment.defaults.get(f"train.{epoch_key}")
        if steps and epochs and epochs * steps_an_epoch > steps:
            longer[f"train.{step_key}"] = epochs * steps_an_epoch
    if longer:
        note(f"For {rows:,} training rows, {_listed(longer)}.")
    return longer


def _for_pixels(settings: InputSettings, data: Data, channels: int) -> InputSettings:
    """Leaves resizing to a data set that does it, and fits the normalization to the channels."""
    if data.resize:
        settings = settings.without([_RESIZE])
    resize = data.resize or settings.preprocess.resizing
    if channels == 1 and resize:
        channels = resize.channels or 1
    if not isinstance(settings.defaults.get(_NORMALIZE), dict):
        return settings
    normalize = settings.preprocess.normalize
    if len(normalize["mean"]) == channels:
        return settings
    averaged = {name: [round(fmean(numbers), 6)] for name, numbers in normalize.items()}
    return replace(
        settings,
        preprocess=settings.preprocess.model_copy(update={"normalize": averaged}),
        defaults={**settings.defaults, _NORMALIZE: averaged},
    )


def _listed(values: Table) -> str:
    return ", ".join(assignments(values))
