"""What `torchvision` and `timm` share: preparing images for their weights, and freezing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gpurun

if TYPE_CHECKING:
    from torch import nn

# Adam's usual learning rate would wipe out what the body has learnt.
_FINE_TUNING_LR = 1e-4


def defaults(
    resize: gpurun.Resize, *, mean: Sequence[float], std: Sequence[float], is_frozen: bool
) -> dict[str, Any]:
    """Returns the experiment's defaults that suit pretrained weights.

    The resizing is given twice. A data set that takes its keys resizes as it decodes. For any
    other, gpurun does.
    """
    resize_keys = resize.model_dump(exclude_none=True)
    tables: dict[str, Any] = {
        "dataset": resize_keys,
        "preprocess": {"resize": resize_keys, "normalize": {"mean": mean, "std": std}},
    }
    if not is_frozen:
        tables["optimizer"] = {"lr": _FINE_TUNING_LR}
    return tables


def require_images(name: str, data: gpurun.DataInfo) -> None:
    if len(data.input_shape) != 3:
        raise gpurun.InputError(
            f"{name} takes (channels, height, width) images, not rows of {data.input_shape}",
            key="model",
        )


def freeze_all_but(model: "nn.Module", heads: Sequence["nn.Module"]) -> None:
    """Freezes the weights outside the heads, and the statistics of each frozen BatchNorm."""
    from torch import nn

    model.requires_grad_(False)
    for head in heads:
        head.requires_grad_(True)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.register_forward_pre_hook(_hold_statistics)


def _hold_statistics(module: "nn.Module", arguments: object) -> None:
    """Keeps a BatchNorm in eval mode for as long as its weights are frozen."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        module.training = False
