"""Fits the preprocessing to the training rows, once the others are set aside."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpurun.config.experiment import Experiment
from gpurun.config.parts import dump
from gpurun.config.settings import Preprocess
from gpurun.contract.data import Data, DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.images import Resize
from gpurun.data.augmentation import whitest
from gpurun.data.batches import leaves, split_batch
from gpurun.data.preprocessing import STATISTICS, PreprocessSpec, statistics
from gpurun.data.splits import Split
from gpurun.start_from.weights import EarlierRun

# In deviations, or as a factor between two of them: targets that far off are of another kind.
_FAR_OFF = 10
_OF_IMAGES = ("resize", "flip", "crop", "resized_crop", "color_jitter")
_SAMPLED_IMAGES = 16


def fit_preprocessing(
    experiment: Experiment,
    data: Data,
    info: DataInfo,
    train: Split,
    earlier: EarlierRun | None,
    warn: Callable[[str], None],
) -> PreprocessSpec:
    resize = _resize(experiment, data, info, earlier)
    spec = PreprocessSpec(
        divisor=data.divisor, resize=resize, flatten=bool(experiment.preprocess.flatten)
    )
    _check(experiment.preprocess, spec, info, train)
    spec = _fitted(spec, experiment.preprocess, data, info, train)
    if earlier and earlier.is_resumed:
        spec = replace(spec, **{name: getattr(earlier.spec, name) for name in STATISTICS})
    elif earlier and not data.recoded:
        spec = _with_input_scaling(spec, experiment.preprocess, info, earlier, warn)
        if info.task == earlier.info.task == "regression":
            spec = _with_target_scaling(spec, experiment.trains, earlier, warn)
    if earlier and experiment.preprocess.flatten is None and len(info.input_shape) > 1:
        spec = replace(spec, flatten=earlier.spec.flatten)
    types = [t.dtype for t in leaves(train.take(train.rows[:1]))] if spec.fill or spec.mean else []
    return replace(spec, wide=torch.float64 in types)


def _resize(
    experiment: Experiment, data: Data, info: DataInfo, earlier: EarlierRun | None
) -> dict[str, Any] | None:
    wanted, then = experiment.preprocess, earlier.spec.resize if earlier else None
    if earlier and earlier.is_resumed:
        return then
    if not data.resize:
        is_open = wanted.resize is None and len(info.input_shape) == 3
        return then if is_open else wanted.resize or None
    if wanted.resize:
        raise InputError(
            "this data set sizes its own images. Set dataset.size.", key="preprocess.resize"
        )
    # Otherwise gpurun.load's model takes any size as it comes, as a convolutional net can.
    is_chosen = data.resize != Resize(size=data.resize.size, channels=data.resize.channels)
    is_needed = is_chosen or then or data.resize.size != info.input_shape[1:]
    return dump(data.resize) if is_needed or experiment.dataset_defaults else None


def _with_input_scaling(
    own: PreprocessSpec,
    wanted: Preprocess,
    info: DataInfo,
    earlier: EarlierRun,
    warn: Callable[[str], None],
) -> PreprocessSpec:
    """The weights expect their inputs as they were then, unless the file asks otherwise."""
    then, spec = earlier.spec, own
    if then.fill and len(then.fill) == len(own.fill or ()):
        spec = replace(spec, fill=then.fill)
    is_open = wanted.normalize is None or (wanted.normalize is True and then.mean)
    if is_open and (
        not then.mean or (len(then.mean),) in ((1,), own.resized(info.input_shape)[:1])
    ):
        spec = replace(spec, mean=then.mean, std=then.std)
    if (spec.divisor, spec.mean, spec.std) != (then.divisor, then.mean, then.std):
        cause = "" if is_open else " Leave preprocess.normalize out to keep that run's scaling."
        warn(f"The inputs are not scaled as {earlier.record.id}'s weights expect.{cause}")
    return spec


def _with_target_scaling(
    own: PreprocessSpec, trains: bool, earlier: EarlierRun, warn: Callable[[str], None]
) -> PreprocessSpec:
    then = earlier.spec
    if then.target_mean and own.target_mean and len(then.target_mean) != len(own.target_mean):
        return own
    if trains and own.target_mean:
        scales = (own.target_mean, own.target_std, then.target_mean or [0], then.target_std or [1])
        mean, std, old_mean, old_std = (torch.tensor(each, dtype=torch.float64) for each in scales)
        gaps = torch.cat([(mean - old_mean).abs() / old_std, std / old_std, old_std / std])
        if gaps.max() > _FAR_OFF:
            warn(f"The targets are unlike {earlier.record.id}'s, so they are standardized afresh.")
            return own
    return replace(own, target_mean=then.target_mean, target_std=then.target_std)


def _fitted(
    spec: PreprocessSpec, wanted: Preprocess, data: Data, info: DataInfo, train: Split
) -> PreprocessSpec:
    normalize = data.tabular if wanted.normalize is None else wanted.normalize
    if data.tabular or normalize is True:
        mean, std, only_0_and_1 = statistics(train, 0, data.divisor)
        if not (mean.isfinite().all() and std.isfinite().all()):
            raise InputError("the training inputs hold an infinite value", key="dataset")
        if data.tabular:
            spec = replace(spec, fill=mean.tolist())
            # Standardized, a rare category would become a huge number.
            mean, std = torch.where(only_0_and_1, 0, mean), torch.where(only_0_and_1, 1, std)
        if normalize is True:
            spec = replace(spec, mean=mean.tolist(), std=std.tolist())
    if isinstance(normalize, dict):
        spec = replace(spec, mean=normalize["mean"], std=normalize["std"])
    if data.tabular and info.task == "regression":
        mean, std, _ = statistics(train, 1)
        spec = replace(spec, target_mean=mean.tolist(), target_std=std.tolist())
    return spec


def _check(wanted: Preprocess, spec: PreprocessSpec, info: DataInfo, train: Split) -> None:
    shape = info.input_shape
    of_images = [key for key in _OF_IMAGES if getattr(wanted, key)]
    if not (of_images or wanted.flatten or wanted.normalize):
        return
    if not shape or not isinstance(split_batch(train.take(train.rows[:1]))[0], Tensor):
        raise InputError("it needs rows whose input is one tensor", key="preprocess")
    if of_images and len(shape) != 3:
        raise InputError(
            f"it needs (channels, height, width) images, not rows of {shape}",
            key=f"preprocess.{of_images[0]}",
        )
    if (moving := set(of_images) - {"color_jitter"}) and len(info.target_shape) > 1:
        raise InputError(
            "it would move an image away from its targets", key=f"preprocess.{min(moving)}"
        )
    if wanted.color_jitter:
        _check_pixels(split_batch(train.take(train.rows[:_SAMPLED_IMAGES]))[0], spec.divisor)
    if isinstance(wanted.normalize, dict):
        for key, values in wanted.normalize.items():
            if len(values) not in (1, count := spec.resized(shape)[0]):
                raise InputError(
                    f"has {len(values)} numbers, and the rows have {count} channels or columns",
                    key=f"preprocess.normalize.{key}",
                )


def _check_pixels(images: Tensor, divisor: float | None) -> None:
    low, high, white = float(images.min()), float(images.max()), whitest(images, divisor)
    if images.shape[1] not in (1, 3) or low < 0 or high > white:
        raise InputError(
            f"it needs grey or RGB pixels from 0 to {white:g}, and the "
            f"rows have {images.shape[1]} channels from {low:.3g} to {high:.3g}. If the data set "
            "normalizes them, leave that to preprocess.normalize.",
            key="preprocess.color_jitter",
        )
