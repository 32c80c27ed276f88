"""Takes back those of a model's defaults that do not suit the first weights or the data."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import pydantic

from gpurun.config.experiment import Experiment
from gpurun.config.parts import Code, dump
from gpurun.contract.data import Data, DataInfo
from gpurun.start_from.weights import EarlierRun

_OF_PIXELS = ("preprocess.resize", "preprocess.normalize")


def as_trained(experiment: Experiment, earlier: EarlierRun | None) -> Experiment:
    """An earlier run's weights expect that run's inputs."""
    if not (earlier and experiment.defaults):
        return experiment
    options, is_same = experiment.dataset.options, earlier.has(experiment.dataset)
    then = earlier.record.experiment["dataset"] if is_same else earlier.spec.resize or {}
    if names := experiment.dataset_defaults:
        assert not isinstance(options, Code)
        table = {name: value for name, value in dump(options).items() if name not in names}
        table |= {name: then[name] for name in names if name in then}
        # Otherwise the data set requires what that run does not say.
        with suppress(pydantic.ValidationError):
            options = type(options).model_validate_json(json.dumps(table))
        experiment = replace(experiment, dataset=replace(experiment.dataset, options=options))
    return _without(experiment, [*(f"dataset.{name}" for name in names), *_OF_PIXELS])


def for_the_data(
    experiment: Experiment, data: Data, info: DataInfo, note: Callable[[str], None]
) -> Experiment:
    """Only raw pixels are known not to be prepared already."""
    wanted = {key: experiment.defaults[key] for key in _OF_PIXELS if key in experiment.defaults}
    if not isinstance(wanted.get("preprocess.normalize"), dict):
        wanted.pop("preprocess.normalize", None)
    if wanted and not (data.divisor and len(info.input_shape) == 3):
        experiment = _without(experiment, wanted)
        note(
            "The rows may be prepared already, so they are left as they are. If they are pixels "
            f"from 0 to 1, give the model what it expects: {_listed(wanted)}."
        )
    elif wanted:
        experiment = _for_pixels(experiment, data, info.input_shape[0])
    if experiment.defaults:
        note(f"The model's defaults are {_listed(experiment.defaults)}.")
    return experiment


def _for_pixels(experiment: Experiment, data: Data, channels: int) -> Experiment:
    if data.resize:
        experiment = _without(experiment, ["preprocess.resize"])
    if channels == 1 and (resize := data.resize or experiment.preprocess.resizing):
        channels = resize.channels or 1
    normalize = experiment.defaults.get("preprocess.normalize")
    if isinstance(normalize, dict) and len(experiment.preprocess.normalize["mean"]) != channels:
        given = experiment.preprocess.normalize
        shared = {name: [round(fmean(numbers), 6)] for name, numbers in given.items()}
        experiment = replace(
            experiment,
            preprocess=experiment.preprocess.model_copy(update={"normalize": shared}),
            defaults={**experiment.defaults, "preprocess.normalize": shared},
        )
    return experiment


def _without(experiment: Experiment, keys: Collection[str]) -> Experiment:
    dropped = [key for key in keys if key in experiment.defaults and key in _OF_PIXELS]
    update = {key.partition(".")[2]: None for key in dropped}
    return replace(
        experiment,
        preprocess=experiment.preprocess.model_copy(update=update),
        defaults={key: value for key, value in experiment.defaults.items() if key not in keys},
    )


def _listed(values: Any) -> str:
    return ", ".join(f"{key} = {_as_toml(value)}" for key, value in values.items())


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{_listed(value)}}}"
    return json.dumps(value, ensure_ascii=False)
