"""Fits the preprocessing to the training rows, once the others are set aside."""

from dataclasses import replace

import torch
from torch import Tensor

from gpurun.contract.data import Data, DataInfo
from gpurun.contract.errors import InputError
from gpurun.experiment.settings import Preprocess
from gpurun.training.batches import leaves, split_batch
from gpurun.training.preprocessing import STATISTICS, PreprocessSpec, statistics
from gpurun.training.splits import Split


def fit_preprocessing(
    wanted: Preprocess, data: Data, info: DataInfo, train: Split, inherited: PreprocessSpec | None
) -> PreprocessSpec:
    _check(wanted, info, train)
    spec = PreprocessSpec(divisor=data.divisor, flatten=bool(wanted.flatten))
    normalize = data.tabular if wanted.normalize is None else wanted.normalize
    if data.tabular or normalize is True:
        mean, std, only_0_and_1 = statistics(train, 0, data.divisor)
        if not (mean.isfinite().all() and std.isfinite().all()):
            raise InputError("dataset: the training inputs hold an infinite value")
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
    if (spec.fill or spec.mean) and torch.float64 in [
        t.dtype for t in leaves(train.take(train.rows[:1]))
    ]:
        spec = replace(spec, wide=True)
    if inherited and inherited.sizes == spec.sizes:
        return replace(spec, **{name: getattr(inherited, name) for name in STATISTICS})
    return spec


def _check(wanted: Preprocess, info: DataInfo, train: Split) -> None:
    shape, augments = info.input_shape, wanted.flip or wanted.crop
    if not (augments or wanted.flatten or wanted.normalize):
        return
    if not shape or not isinstance(split_batch(train.take(train.rows[:1]))[0], Tensor):
        raise InputError("preprocess: it needs rows whose input is one tensor")
    if augments and len(shape) != 3:
        raise InputError(
            f"preprocess: flip and crop need (channels, height, width) images, not rows of {shape}"
        )
    if augments and len(info.target_shape) > 1:
        raise InputError("preprocess: flip and crop would move an image away from its targets")
    if isinstance(wanted.normalize, dict):
        for key, values in wanted.normalize.items():
            if len(values) not in (1, shape[0]):
                raise InputError(
                    f"preprocess.normalize.{key}: has {len(values)} numbers, and the rows have "
                    f"{shape[0]} channels or columns"
                )
