"""Turns raw rows into what the model sees. The run stores how, so that `predict` does the same."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpurun.contract.images import Resize
from gpurun.data.batches import (
    beside_extras,
    is_object,
    join_batch,
    mapped,
    split_batch,
    without_extras,
)
from gpurun.data.kinds.split import Split

STATISTICS = ("fill", "mean", "std", "target_mean", "target_std")


@dataclass(frozen=True, kw_only=True)
class PreprocessSpec:
    """The steps from a raw row to the model's input, with their fitted numbers."""

    divisor: float | None = None
    divides_dicts: bool | None = None
    """The divisor is also for a dict's one input beside its extra keys. Older runs left that."""
    resize: dict[str, Any] | None = None
    """A Resize's fields."""
    fill: list[float] | None = None
    """For each of a table's columns, what stands in for NaN."""
    mean: list[float] | None = None
    std: list[float] | None = None
    flatten: bool = False
    shape: list[int] | None = None
    target_mean: list[float] | None = None
    target_std: list[float] | None = None
    wide: bool = False
    """Scale in float64, for raw columns that need the digits."""

    def resized(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns a row's shape after resizing."""
        if not self.resize:
            return shape
        channels = shape[0]
        if channels == 1:
            channels = self.resize.get("channels", 1)
        return (channels, *self.resize["size"])

    def model_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns a row's shape as the model gets it."""
        if self.shape:
            return tuple(self.shape)
        if self.flatten:
            return (math.prod(self.resized(shape)),)
        return self.resized(shape)

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


class Preprocessor(nn.Module):
    """Applies a PreprocessSpec. It is a module, so that an export can carry it."""

    fill: Tensor | None
    mean: Tensor | None
    std: Tensor | None
    target_mean: Tensor | None
    target_std: Tensor | None

    def __init__(self, spec: PreprocessSpec, dtype: torch.dtype) -> None:
        super().__init__()
        self.spec = spec
        self.dtype = dtype
        scaling_dtype = torch.float64 if spec.wide else dtype
        for name in STATISTICS:
            values = getattr(spec, name)
            if values is not None:
                values = torch.tensor(values, dtype=scaling_dtype)
            self.register_buffer(name, values)
        self._resize = Resize(**spec.resize) if spec.resize else None
        # Reading a module's buffer is slow enough to show in a small step.
        self._scales = spec.fill is not None or spec.mean is not None

    def forward(self, inputs: Any) -> Any:
        return self.inputs(inputs)

    def inputs(self, inputs: Any) -> Any:
        if not isinstance(inputs, Tensor):
            if self.spec.divides_dicts or not self.spec.divisor:
                inputs = beside_extras(self.inputs, inputs)
            return mapped(self._cast, inputs)
        if self.spec.divisor:
            inputs = inputs.to(self.dtype, copy=True).div_(self.spec.divisor)
        if self._resize:
            inputs = self._resized(inputs, self._resize)
        if self._scales:
            if self.fill is not None:
                inputs = torch.where(inputs.isnan(), self.fill, inputs)
            if self.mean is not None and self.std is not None:
                along = (-1,) + (1,) * (inputs.ndim - 2)
                inputs = (inputs - self.mean.view(along)) / self.std.view(along)
        inputs = self._cast(inputs)
        if self.spec.shape:
            return inputs.reshape(inputs.shape[0], *self.spec.shape)
        return inputs.flatten(1) if self.spec.flatten else inputs

    def _resized(self, images: Tensor, resize: Resize) -> Tensor:
        """Scales and crops images, unless they have the size already."""
        if images.shape[2:] != resize.size:
            *scaled, top, left = resize.geometry(*images.shape[2:])
            images = F.interpolate(
                images.to(self.dtype), scaled, mode=resize.interpolation, antialias=True
            )
            height, width = resize.size
            images = images[:, :, top : top + height, left : left + width]
            if self.spec.divisor:
                # A bicubic curve overshoots at edges.
                images = images.clamp(0, 1)
            else:
                images = images.contiguous()
        if images.shape[1] == 1 and resize.channels == 3:
            images = images.repeat(1, 3, 1, 1)
        return images

    def batch(self, data: Any) -> Any:
        if is_object(data):
            return mapped(self._cast, data)
        inputs, target = split_batch(data)
        if self.spec.target_mean is not None:
            target = (target - self.target_mean) / self.target_std
        return join_batch(data, self.inputs(inputs), mapped(self._cast, target))

    def in_target_units(self, values: Tensor) -> Tensor:
        """Undoes the scaling of a regression's targets."""
        mean = self.spec.target_mean
        std = self.spec.target_std
        if mean is None or std is None:
            return values

        def beside_values(numbers: list[float]) -> Tensor:
            # Copying a list to the device would wait for it.
            return torch.stack([values.new_full((), number) for number in numbers])

        return values * beside_values(std) + beside_values(mean)

    def _cast(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != self.dtype and tensor.is_floating_point():
            return tensor.to(self.dtype)
        return tensor


class Statistics(NamedTuple):
    """One value for each column or channel."""

    mean: Tensor
    std: Tensor
    """1 where the values are all the same."""
    has_only_0_and_1: Tensor


def statistics(split: Split, part: int, divisor: float | None = None) -> Statistics:
    """Measures each column or channel in one pass over a split. NaN is left out.

    `part` is 0 for the inputs and 1 for the target.
    """
    sums = torch.zeros(())
    shift = None
    for chunk in split.chunks(512):
        values = without_extras(split_batch(chunk)[part]).cpu().double() / (divisor or 1)
        if values.ndim == 2 or values.ndim >= 4:
            values = values.transpose(0, 1).flatten(1)
        else:
            values = values.reshape(1, -1)
        if shift is None:
            # Centred early, so that squaring a large offset does not eat the variance.
            shift = values.nanmean(1, keepdim=True).nan_to_num()
        known = ~values.isnan()
        centred = values - shift
        other = known & (values != 0) & (values != 1)
        terms = (known.sum(1), centred.nansum(1), centred.square().nansum(1), other.sum(1))
        sums = sums + torch.stack([term.double() for term in terms])
    assert shift is not None
    count, total, squares, others = sums
    offset = total / count.clamp(min=1)
    mean = shift[:, 0] + offset
    std = (squares / count.clamp(min=1) - offset.square()).clamp(min=0).sqrt()
    std = torch.where(std > 1e-12 * mean.abs(), std, 1.0)
    return Statistics(mean, std, has_only_0_and_1=others == 0)
