"""What `torchvision` and `timm` share: their weights' inputs, and freezing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gpurun

if TYPE_CHECKING:
    from torch import nn

# Adam's usual rate would wipe out what the body has learnt.
_FINE_TUNING_RATE = 1e-4


def defaults(
    resize: gpurun.Resize, mean: Sequence[float], std: Sequence[float], is_frozen: bool
) -> dict[str, Any]:
    """A data set that takes these keys resizes as it decodes. For any other, gpurun does."""
    keys = resize.model_dump(exclude_none=True)
    return {
        "dataset": keys,
        "preprocess": {"resize": keys, "normalize": {"mean": mean, "std": std}},
        **({} if is_frozen else {"optimizer": {"lr": _FINE_TUNING_RATE}}),
    }


def require_images(name: str, data: gpurun.DataInfo) -> None:
    if len(data.input_shape) != 3:
        raise gpurun.InputError(
            f"model: {name} takes (channels, height, width) images, not rows of {data.input_shape}"
        )


def freeze_all_but(model: "nn.Module", heads: Sequence["nn.Module"]) -> None:
    from torch import nn

    model.requires_grad_(False)
    for head in heads:
        head.requires_grad_(True)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.register_forward_pre_hook(_hold_statistics)


def _hold_statistics(module: "nn.Module", arguments: object) -> None:
    if not any(parameter.requires_grad for parameter in module.parameters()):
        module.training = False
