"""Channels-last weights, which make convolutions faster, for models that are known to take them."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpurun.engines.static import is_static


def use_channels_last(model: nn.Module, loss_of: Callable[[nn.Module], Tensor]) -> str | None:
    """Converts the model if that is safe. Returns why not, if the layout is the cause."""
    # For a model that is not static, the engine's note gives the reason.
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()) or not is_static(model):
        return None
    try:
        # A static model does the same every step, so one pass shows whether a `.view` objects.
        trial = _convert(copy.deepcopy(model)).eval()
        loss = loss_of(trial)
        if loss.requires_grad:
            loss.backward()
    except RuntimeError as error:
        if "view size" in str(error):
            return "a `.view` rejects it; `.reshape` or `.flatten` would not"
        return str(error).splitlines()[0]
    _convert(model)
    return None


def _convert(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    return model
