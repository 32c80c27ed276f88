"""Fits the preprocessing to the training rows, once the others are held out."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpurun.config.parts import dump
from gpurun.config.settings import Preprocess
from gpurun.contract.data import Data, DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.images import Resize
from gpurun.contract.messages import warn
from gpurun.data.augmentation import whitest
from gpurun.data.batches import is_object, leaves, split_batch, without_extras
from gpurun.data.kinds.split import Split
from gpurun.data.preprocessing import PreprocessSpec, statistics
from gpurun.setup.model_defaults import InputSettings
from gpurun.setup.stored import StoredRun

# In deviations, or as a factor between two of them: targets that far off are of another kind.
_FAR_OFF = 10
_KEYS_FOR_IMAGES = ("resize", "flip", "crop", "resized_crop", "color_jitter")
_SAMPLED_IMAGES = 16


def fit_preprocessing(
    settings: InputSettings,
    data: Data,
    info: DataInfo,
    train: Split,
    earlier: StoredRun | None,
    trains: bool,
) -> PreprocessSpec:
    """Decides the preprocessing. The weights of an `earlier` run get the one that they expect."""
    wanted = settings.preprocess
    resize = _resize(settings, data, info, earlier)
    spec = PreprocessSpec(
        divisor=data.divisor, resize=resize, flatten=bool(wanted.flatten), shape=wanted.shape
    )
    inputs = split_batch(train.first(1))[0] if data.divisor else None
    if is_object(inputs):
        raise InputError("`divisor` cannot reach into an object. Divide there.", key="dataset")
    if isinstance(inputs, Mapping):
        spec = replace(spec, divides_dicts=True)
    _check(wanted, spec, info, train)
    spec = _with_statistics(spec, wanted, data, info, train)
    if earlier and not data.recoded:
        spec = _with_earlier_input_scaling(spec, wanted, info, earlier)
        if info.task == earlier.setup.info.task == "regression":
            spec = _with_earlier_target_scaling(spec, earlier, trains)
    if earlier and wanted.flatten is None and len(info.input_shape) > 1:
        spec = replace(spec, flatten=earlier.setup.preprocess.flatten)
    if spec.fill or spec.mean:
        has_doubles = any(tensor.dtype == torch.float64 for tensor in leaves(train.first(1)))
        spec = replace(spec, wide=has_doubles)
    return spec


def _resize(
    settings: InputSettings, data: Data, info: DataInfo, earlier: StoredRun | None
) -> dict[str, Any] | None:
    wanted = settings.preprocess.resize
    inherited = earlier.setup.preprocess.resize if earlier else None
    if not data.resize:
        if wanted is None and len(info.input_shape) == 3:
            return inherited
        return wanted or None
    if wanted:
        problem = "this data set sizes its own images. Set dataset.size."
        raise InputError(problem, key="preprocess.resize")
    is_plain = data.resize == Resize(size=data.resize.size, channels=data.resize.channels)
    is_done = data.resize.size == info.input_shape[1:]
    if is_plain and is_done and not (inherited or settings.has_dataset_defaults):
        # gpurun.load's model then takes any size as it comes, as a convolutional net can.
        return None
    return dump(data.resize)


def _with_statistics(
    spec: PreprocessSpec, wanted: Preprocess, data: Data, info: DataInfo, train: Split
) -> PreprocessSpec:
    """Adds the numbers that fill empty cells, and that standardize the inputs and the targets."""
    normalize = data.tabular if wanted.normalize is None else wanted.normalize
    if data.tabular or normalize is True:
        mean, std, is_indicator = statistics(train, part=0, divisor=data.divisor)
        if not (mean.isfinite().all() and std.isfinite().all()):
            raise InputError("the training inputs hold an infinite value", key="dataset")
        if data.tabular:
            spec = replace(spec, fill=mean.tolist())
            # Standardized, a rare category would become a huge number.
            mean = torch.where(is_indicator, 0, mean)
            std = torch.where(is_indicator, 1, std)
        if normalize is True:
            spec = replace(spec, mean=mean.tolist(), std=std.tolist())
    if isinstance(normalize, dict):
        spec = replace(spec, mean=normalize["mean"], std=normalize["std"])
    if data.tabular and info.task == "regression":
        targets = statistics(train, part=1)
        spec = replace(spec, target_mean=targets.mean.tolist(), target_std=targets.std.tolist())
    return spec


def _with_earlier_input_scaling(
    spec: PreprocessSpec, wanted: Preprocess, info: DataInfo, earlier: StoredRun
) -> PreprocessSpec:
    """Scales the inputs as the earlier run did, unless the experiment asks otherwise."""
    old = earlier.setup.preprocess
    if old.fill and len(old.fill) == len(spec.fill or ()):
        spec = replace(spec, fill=old.fill)
    is_open = wanted.normalize is None or (wanted.normalize is True and old.mean)
    channels = spec.resized(info.input_shape)[:1]
    fits = not old.mean or len(old.mean) in (1, *channels)
    if is_open and fits:
        spec = replace(spec, mean=old.mean, std=old.std)
    if (spec.divisor, spec.mean, spec.std) != (old.divisor, old.mean, old.std):
        warning = f"The inputs are not scaled as {earlier.record.id}'s weights expect."
        if not is_open:
            warning += " Leave preprocess.normalize out to keep that run's scaling."
        warn(warning)
    return spec


def _with_earlier_target_scaling(
    spec: PreprocessSpec, earlier: StoredRun, trains: bool
) -> PreprocessSpec:
    """Scales the targets as the earlier run did, unless they are of another kind."""
    old = earlier.setup.preprocess
    if old.target_mean and spec.target_mean and len(old.target_mean) != len(spec.target_mean):
        return spec
    if trains and spec.target_mean and _are_far_apart(spec, old):
        warn(f"The targets are unlike {earlier.record.id}'s, so they are standardized afresh.")
        return spec
    return replace(spec, target_mean=old.target_mean, target_std=old.target_std)


def _are_far_apart(new: PreprocessSpec, old: PreprocessSpec) -> bool:
    mean = torch.tensor(new.target_mean, dtype=torch.float64)
    std = torch.tensor(new.target_std, dtype=torch.float64)
    old_mean = torch.tensor(old.target_mean or [0], dtype=torch.float64)
    old_std = torch.tensor(old.target_std or [1], dtype=torch.float64)
    gaps = torch.cat([(mean - old_mean).abs() / old_std, std / old_std, old_std / std])
    return bool(gaps.max() > _FAR_OFF)


def _check(wanted: Preprocess, spec: PreprocessSpec, info: DataInfo, train: Split) -> None:
    """Raises an error if [preprocess] does not suit the rows."""
    for_images = [key for key in _KEYS_FOR_IMAGES if getattr(wanted, key)]
    if not (for_images or wanted.flatten or wanted.shape or wanted.normalize):
        return
    shape = info.input_shape
    inputs, _ = split_batch(train.first(1))
    if not shape or not isinstance(without_extras(inputs), Tensor):
        raise InputError("it needs rows whose input is one tensor", key="preprocess")
    if for_images and len(shape) != 3:
        problem = f"it needs (channels, height, width) images, not rows of {shape}"
        raise InputError(problem, key=f"preprocess.{for_images[0]}")
    if wanted.shape and wanted.flatten:
        raise InputError("stands in place of flatten: give only one", key="preprocess.shape")
    if wanted.shape and math.prod(wanted.shape) != math.prod(spec.resized(shape)):
        problem = f"rows of {spec.resized(shape)} cannot take the shape {tuple(wanted.shape)}"
        raise InputError(problem, key="preprocess.shape")
    moving = set(for_images) - {"color_jitter"}
    if moving and len(info.target_shape) > 1:
        problem = "it would move an image away from its targets"
        raise InputError(problem, key=f"preprocess.{min(moving)}")
    if wanted.color_jitter:
        images, _ = split_batch(train.first(_SAMPLED_IMAGES))
        _check_pixels(without_extras(images), spec.divisor)
    if isinstance(wanted.normalize, dict):
        _check_counts(wanted.normalize, channels=spec.resized(shape)[0])


def _check_pixels(images: Tensor, divisor: float | None) -> None:
    low = float(images.min())
    high = float(images.max())
    white = whitest(images, divisor)
    channels = images.shape[1]
    if channels not in (1, 3) or low < 0 or high > white:
        raise InputError(
            f"it needs grey or RGB pixels from 0 to {white:g}, and the rows have {channels} "
            f"channels from {low:.3g} to {high:.3g}. If the data set normalizes them, leave that "
            "to preprocess.normalize.",
            key="preprocess.color_jitter",
        )


def _check_counts(normalize: dict[str, list[float]], channels: int) -> None:
    for key, values in normalize.items():
        if len(values) not in (1, channels):
            raise InputError(
                f"has {len(values)} numbers, and the rows have {channels} channels or columns",
                key=f"preprocess.normalize.{key}",
            )
