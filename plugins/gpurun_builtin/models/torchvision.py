import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse

import gpurun
from gpurun_builtin.models import pretrained

if TYPE_CHECKING:
    from torch import nn


class TorchvisionOptions(gpurun.Options):
    architecture: str = "resnet18"
    """Any of torchvision's classifiers. Images of a size that it cannot take are resized."""
    pretrained: bool = False
    """Start from its default weights, downloaded once, and prepare images as they expect."""
    freeze: bool = False
    """Train only the head. BatchNorm in the body keeps its statistics."""


def _name(options: TorchvisionOptions) -> str:
    from torchvision import models

    name, known = options.architecture.lower(), models.list_models(module=models)
    if name not in known:
        raise gpurun.InputError(
            f"model.architecture: torchvision has no {name!r}. {gpurun.suggest(name, known)}"
        )
    return name


def defaults(options: TorchvisionOptions) -> dict[str, Any]:
    if not options.pretrained:
        return {}
    from torchvision import models

    wanted = models.get_model_weights(_name(options)).DEFAULT.transforms()
    (side,), (scaled,) = wanted.crop_size, wanted.resize_size
    resize = gpurun.Resize(
        size=(side, side),
        channels=3,
        fit="crop",
        # Rounded down, so that dividing by it gives the same whole number again.
        crop_fraction=10_000 * side // scaled / 10_000,
        interpolation=wanted.interpolation.value,
    )
    return pretrained.defaults(resize, wanted.mean, wanted.std, options.freeze)


def build(
    options: TorchvisionOptions, data: gpurun.DataInfo, context: gpurun.Context | None = None
) -> "nn.Module":
    from torch import nn
    from torchvision import models

    pretrained.require_images(name := _name(options), data)
    # These two return extra outputs while training, and rescale their input as if it were RGB.
    has_side_heads = name in ("googlenet", "inception_v3")
    arguments: dict[str, Any] = {"init_weights": False} if has_side_heads else {}
    size = _size_for(name, options.pretrained, *data.input_shape[1:])
    if name.startswith("vit_"):
        arguments["image_size"] = size[0]
    if options.pretrained and not (context and context.restoring):
        model = _downloaded(name, bool(context and context.offline))
    else:
        model = models.get_model(name, **arguments)
    if has_side_heads:
        model.aux_logits = False
        model.transform_input = options.pretrained and data.input_shape[0] == 3
        for side in {"aux1", "aux2", "AuxLogits"} & set(dict(model.named_children())):
            setattr(model, side, None)
    if name.startswith("squeezenet"):
        # The ReLU after its head would forbid a negative logit or amount.
        model.classifier[2] = nn.Identity()
    _fit_channels(model, data.input_shape[0])
    if size != data.input_shape[1:]:
        model.register_forward_pre_hook(partial(_resize, size))
    head = _fit_head(model, data.outputs)
    if options.freeze:
        pretrained.freeze_all_but(model, [model.get_submodule(head)])
    # With the dropout that some have before their last layer.
    model.gpurun_head = head.partition(".")[0]
    made: nn.Module = model
    return made


def _size_for(name: str, is_pretrained: bool, height: int, width: int) -> tuple[int, int]:
    """The nearest size of image that the architecture can take."""
    from torchvision import models

    if name.startswith("swin"):  # It pads, whatever its weights declare.
        return height, width
    if name.startswith("vit_") and not is_pretrained:
        patch = int(name.rpartition("_")[2])
        side = math.ceil(max(height, width) / patch) * patch
        return side, side
    least = models.get_model_weights(name).DEFAULT.meta["min_size"]
    if name.startswith(("vit_", "maxvit")):
        return least[0], least[1]
    return max(height, least[0]), max(width, least[1])


def _resize(size: tuple[int, int], model: "nn.Module", arguments: tuple[Any, ...]) -> Any:
    from torch.nn import functional

    return functional.interpolate(arguments[0], size, mode="bilinear")


def _downloaded(name: str, offline: bool) -> Any:
    import torch
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    file = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(weights.url).path).name)
    way_out = f"Put {weights.url} at {file}."
    if offline and not file.exists():
        raise gpurun.InputError(f"model.pretrained: GPURUN_OFFLINE forbids the download. {way_out}")
    try:
        return models.get_model(name, weights=weights)
    except Exception as error:
        if file.exists():
            raise gpurun.InputError(
                f"model.pretrained: {file} cannot be loaded ({type(error).__name__}). "
                "Delete it, and it is downloaded again."
            ) from error
        raise gpurun.RunError(
            f"model.pretrained: the download failed: {error}. {way_out}"
        ) from error


def _fit_channels(model: "nn.Module", channels: int) -> None:
    from torch import nn

    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    if channels != first.in_channels:
        # Summed, so that a grey image gives what its three-channel copy would.
        weight = first.weight.detach().sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
        first.weight, first.in_channels = nn.Parameter(weight), channels


def _fit_head(model: "nn.Module", outputs: int) -> str:
    """Returns the new layer's name."""
    from torch import nn

    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    name, last = layers[-1]
    head: nn.Module
    if isinstance(last, nn.Linear):
        head = nn.Linear(last.in_features, outputs)
    else:
        head = nn.Conv2d(last.in_channels, outputs, 1)
    model.set_submodule(name, head)
    return str(name)


COMPONENT = gpurun.Component(
    name="torchvision",
    summary="A torchvision classifier, fitted to the data",
    options=TorchvisionOptions,
    defaults=defaults,
    build=build,
)
