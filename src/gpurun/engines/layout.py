"""Channels-last weights, which make convolutions faster, for models that are known to take them."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpurun.engines import Declined
from gpurun.engines.static_models import is_static
from gpurun.model.dropout import DropoutInputs
from gpurun.model.ties import tied_views


def could_gain(model: nn.Module) -> bool:
    # For a model that is not static, the engine's note gives the reason.
    return any(isinstance(module, nn.Conv2d) for module in model.modules()) and is_static(model)


def use_channels_last(model: nn.Module, loss_of: Callable[[nn.Module], Tensor]) -> bool:
    """Converts the model, or raises Declined. Returns whether its dropout needs RowMajorMasks."""
    if tied_views(model):
        raise Declined("some weights are views of others")
    trial = copy.deepcopy(model).eval()
    try:
        # A static model does the same every step, so one pass shows whether a `.view` objects.
        with DropoutInputs() as usual:
            loss_of(trial)
        with DropoutInputs() as converted:
            loss = loss_of(_convert(trial))
        if loss.requires_grad:
            loss.backward()
    except RuntimeError as error:
        if "view size" in str(error):
            raise Declined("a `.view` rejects it; `.reshape` or `.flatten` would not") from error
        raise Declined(str(error).splitlines()[0]) from error
    reorders: bool = usual.layouts != converted.layouts
    if reorders and any(usual.layouts):
        raise Declined("a dropout after a transpose would draw other masks")
    _convert(model)
    return reorders


def _convert(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    return model
