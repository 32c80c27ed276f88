"""The model `torchvision`: any of its classifiers, fitted to the data's images and outputs."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlparse

import gpurun
from gpurun_builtin.models import pretrained

if TYPE_CHECKING:
    from torch import nn

# These return extra outputs while training, and rescale their input as if it were RGB.
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


class TorchvisionOptions(gpurun.Options):
    architecture: str = "resnet18"
    """Any of torchvision's classifiers. Images of a size that it cannot take are resized."""
    pretrained: bool = False
    """Start from its default weights, downloaded once, and prepare images as they expect."""
    freeze: bool = False
    """Train only the head. BatchNorm in the body keeps its statistics."""


def defaults(options: TorchvisionOptions) -> dict[str, Any]:
    """Returns the defaults that prepare images as the pretrained weights expect."""
    if not options.pretrained:
        return {}
    transform = _default_weights(_model_name(options)).transforms()
    (cropped_side,) = transform.crop_size
    (resized_side,) = transform.resize_size
    # Rounded down, so that dividing by it gives the same whole number again.
    crop_fraction = (10_000 * cropped_side // resized_side) / 10_000
    resize = gpurun.Resize(
        size=(cropped_side, cropped_side),
        channels=3,
        fit="crop",
        crop_fraction=crop_fraction,
        interpolation=transform.interpolation.value,
    )
    return pretrained.defaults(
        resize, mean=transform.mean, std=transform.std, is_frozen=options.freeze
    )


def build(
    options: TorchvisionOptions, data: gpurun.DataInfo, context: gpurun.Context
) -> "nn.Module":
    from torch import nn

    name = _model_name(options)
    pretrained.require_images(name, data)
    channels, height, width = data.input_shape
    size = _nearest_size(name, height=height, width=width, is_pretrained=options.pretrained)
    if options.pretrained and not context.restoring:
        model = _create_pretrained(name, offline=context.offline)
    else:
        model = _create_untrained(name, size)

    if name in _WITH_AUXILIARY_HEADS:
        _remove_auxiliary_heads(model)
        model.transform_input = options.pretrained and channels == 3
    if name.startswith("squeezenet"):
        # The ReLU after its head would forbid a negative logit or amount.
        model.classifier[2] = nn.Identity()
    _fit_channels(model, channels)
    if size != (height, width):
        model.register_forward_pre_hook(partial(_resize_input, size))
    head_name = _replace_head(model, data.outputs)
    if options.freeze:
        pretrained.freeze_all_but(model, [model.get_submodule(head_name)])
    # The whole submodule, with the dropout that some have before their last layer.
    model.gpurun_head = head_name.partition(".")[0]
    return cast("nn.Module", model)


def _model_name(options: TorchvisionOptions) -> str:
    """Checks the architecture's name, and returns it as torchvision spells it."""
    name = options.architecture.lower()
    known = _architectures()
    if name not in known:
        hint = gpurun.suggest(name, known)
        raise gpurun.InputError(f"torchvision has no {name!r}. {hint}", key="model.architecture")
    return name


def _architectures() -> list[str]:
    from torchvision import models

    return list(models.list_models(module=models))


def _default_weights(name: str) -> Any:
    """Returns torchvision's description of an architecture's weights. Downloads nothing."""
    from torchvision import models

    return models.get_model_weights(name).DEFAULT


def _nearest_size(name: str, *, height: int, width: int, is_pretrained: bool) -> tuple[int, int]:
    """Returns the nearest size of image that the architecture can take."""
    if name.startswith("swin"):  # It pads, whatever its weights declare.
        return height, width
    if name.startswith("vit_") and not is_pretrained:
        patch_size = int(name.rpartition("_")[2])
        side = math.ceil(max(height, width) / patch_size) * patch_size
        return side, side
    min_height, min_width = _default_weights(name).meta["min_size"]
    if name.startswith(("vit_", "maxvit")):  # These take no other size.
        return min_height, min_width
    return max(height, min_height), max(width, min_width)


def _create_untrained(name: str, size: tuple[int, int]) -> Any:
    from torchvision import models

    if name in _WITH_AUXILIARY_HEADS:
        return models.get_model(name, init_weights=False)
    if name.startswith("vit_"):
        return models.get_model(name, image_size=size[0])
    return models.get_model(name)


def _create_pretrained(name: str, *, offline: bool) -> Any:
    """Creates the model from its default weights, which torch downloads once."""
    import torch
    from torchvision import models

    weights = _default_weights(name)
    file_name = Path(urlparse(weights.url).path).name
    file = Path(torch.hub.get_dir(), "checkpoints", file_name)
    advice = f"Put {weights.url} at {file}."
    if offline and not file.exists():
        raise gpurun.InputError(
            f"GPURUN_OFFLINE forbids the download. {advice}", key="model.pretrained"
        )
    try:
        return models.get_model(name, weights=weights)
    except Exception as error:
        if file.exists():
            raise gpurun.InputError(
                f"{file} cannot be loaded ({type(error).__name__}). "
                "Delete it, and it is downloaded again.",
                key="model.pretrained",
            ) from error
        raise gpurun.RunError(
            f"the download failed: {error}. {advice}", key="model.pretrained"
        ) from error


def _remove_auxiliary_heads(model: Any) -> None:
    model.aux_logits = False
    children = dict(model.named_children())
    for name in ("aux1", "aux2", "AuxLogits"):
        if name in children:
            setattr(model, name, None)


def _fit_channels(model: "nn.Module", channels: int) -> None:
    """Makes the first convolution take this many channels."""
    from torch import nn

    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    if channels == first.in_channels:
        return
    # Summed, so that a grey image gives what its three-channel copy would.
    summed = first.weight.detach().sum(1, keepdim=True)
    first.weight = nn.Parameter(summed.repeat(1, channels, 1, 1) / channels)
    first.in_channels = channels


def _resize_input(size: tuple[int, int], model: "nn.Module", arguments: tuple[Any, ...]) -> Any:
    """Resizes the model's images, as a forward pre-hook."""
    from torch.nn import functional

    return functional.interpolate(arguments[0], size, mode="bilinear")


def _replace_head(model: "nn.Module", outputs: int) -> str:
    """Replaces the last layer by a new one with this many outputs, and returns its name."""
    from torch import nn

    layers = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            layers.append((name, module))
    head_name, old_head = layers[-1]
    head: nn.Module
    if isinstance(old_head, nn.Linear):
        head = nn.Linear(old_head.in_features, outputs)
    else:
        head = nn.Conv2d(old_head.in_channels, outputs, kernel_size=1)
    model.set_submodule(head_name, head)
    return str(head_name)


COMPONENT = gpurun.Component(
    name="torchvision",
    summary="A torchvision classifier, fitted to the data",
    options=TorchvisionOptions,
    defaults=defaults,
    build=build,
    choices={"architecture": _architectures},
)
