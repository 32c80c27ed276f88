"""The model `timm`: any of timm's classifiers, fitted to the data's channels and outputs."""

import re
from typing import TYPE_CHECKING, Any, cast

import gpurun
from gpurun_builtin.models import pretrained

if TYPE_CHECKING:
    from torch import nn

_WEIGHTS_FILE = "model.safetensors"


class TimmOptions(gpurun.Options):
    architecture: str = "resnet18"
    """Any of timm's classifiers. After a point comes the tag of its weights: resnet18.a1_in1k."""
    pretrained: bool = False
    """Start from those weights, which are downloaded once, and prepare images as they expect."""
    freeze: bool = False
    """Train only the head. BatchNorm in the body keeps its statistics."""


def defaults(options: TimmOptions) -> dict[str, Any]:
    """Returns the defaults that prepare images as the pretrained weights expect."""
    if not options.pretrained:
        return {}
    config = _pretrained_config(options)
    return pretrained.defaults(
        _resize_for(config), mean=config.mean, std=config.std, is_frozen=options.freeze
    )


def _resize_for(config: Any) -> gpurun.Resize:
    """Returns the resizing that is nearest to what timm's configuration asks for."""
    channels, height, width = config.input_size
    keys: dict[str, Any] = {"channels": 3, "fit": "crop", "interpolation": "bicubic"}
    if channels == 1:
        keys["channels"] = 1
    if config.crop_mode == "squash":
        keys["fit"] = "stretch"
    if config.interpolation == "bilinear":
        keys["interpolation"] = "bilinear"
    return gpurun.Resize(size=(height, width), crop_fraction=min(1.0, config.crop_pct), **keys)


def build(options: TimmOptions, data: gpurun.DataInfo, context: gpurun.Context) -> "nn.Module":
    config = _pretrained_config(options)
    name = _model_name(options)
    pretrained.require_images(name, data)

    channels, height, width = data.input_shape
    arguments: dict[str, Any] = {"num_classes": data.outputs, "in_chans": channels}
    if config and config.fixed_input_size and tuple(config.input_size[1:]) != (height, width):
        arguments["img_size"] = (height, width)
    if options.pretrained and not context.restoring:
        model = _create_pretrained(name, config, arguments, offline=context.offline)
    else:
        model = _timm().create_model(name, **arguments)

    heads = _heads(model)
    if options.freeze:
        pretrained.freeze_all_but(model, heads)
    model.gpurun_head = next(path for path, layer in model.named_modules() if layer is heads[0])
    return cast("nn.Module", model)


def _heads(model: Any) -> tuple["nn.Module", ...]:
    """Returns the model's classifiers. A distilled model has two."""
    classifier = model.get_classifier()
    if isinstance(classifier, tuple):
        return classifier
    return (classifier,)


def _timm() -> Any:
    return gpurun.require("timm", "the model timm")


def _model_name(options: TimmOptions) -> str:
    """Returns the architecture and its tag, without the prefix that the hub's pages show."""
    return re.sub(r"^(hf[-_]hub:)?timm/", "", options.architecture.strip().lower())


def _pretrained_config(options: TimmOptions) -> Any:
    """Checks the architecture's name, and returns timm's description of its weights, if any."""
    timm = _timm()
    name = _model_name(options)
    architecture, _, _ = name.partition(".")
    if not timm.is_model(architecture):
        hint = gpurun.suggest(architecture, timm.list_models())
        raise gpurun.InputError(f"timm has no {architecture!r}. {hint}", key="model.architecture")
    if options.pretrained:
        _require_weights(name)
    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise gpurun.InputError(str(error), key="model.architecture") from error


def _require_weights(name: str) -> None:
    """Raises unless timm has weights with the name's tag, or any weights if it has no tag."""
    architecture, _, tag = name.partition(".")
    known = [each for each in _timm().list_pretrained() if each.partition(".")[0] == architecture]
    if not known or (tag and name not in known):
        hint = gpurun.suggest(name, known)
        raise gpurun.InputError(
            f"timm has no weights for {name!r}. {hint}", key="model.architecture"
        )


def _create_pretrained(name: str, config: Any, arguments: dict[str, Any], *, offline: bool) -> Any:
    """Creates the model from its weights on the Hugging Face hub."""
    from safetensors import SafetensorError

    file = _fetch_weights(config, offline=offline)
    # A custom loader is for the weights' first home. The hub's copy is always a state_dict.
    overlay = {"file": file, "custom_load": False}
    try:
        return _timm().create_model(
            name, **arguments, pretrained=True, pretrained_cfg_overlay=overlay
        )
    except SafetensorError as error:
        raise gpurun.InputError(
            f"{file} cannot be loaded ({error}). Fetch it again: "
            f"hf download {config.hf_hub_id} {_WEIGHTS_FILE} --force-download",
            key="model.pretrained",
        ) from error


def _fetch_weights(config: Any, *, offline: bool) -> str:
    """Returns the path of the weights in the Hugging Face cache, downloading them if need be."""
    import huggingface_hub

    repository = config.hf_hub_id
    if not repository:
        raise gpurun.InputError(
            f"these weights are not on the Hugging Face hub, but at {config.url}.",
            key="model.pretrained",
        )
    cached = huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS_FILE)
    if isinstance(cached, str):
        return cached
    advice = (
        f"Where there is a network, run `hf download {repository} {_WEIGHTS_FILE}`, and copy that "
        f"machine's Hugging Face cache to {huggingface_hub.constants.HF_HUB_CACHE}."
    )
    if offline:
        raise gpurun.InputError(
            f"GPURUN_OFFLINE forbids the download. {advice}", key="model.pretrained"
        )
    try:
        return huggingface_hub.hf_hub_download(repository, _WEIGHTS_FILE)
    except Exception as error:
        cause, _, _ = str(error).partition("\n")
        raise gpurun.RunError(
            f"the download failed: {cause}\n{advice}", key="model.pretrained"
        ) from error


COMPONENT = gpurun.Component(
    name="timm",
    summary="A timm classifier, fitted to the data",
    options=TimmOptions,
    defaults=defaults,
    build=build,
    choices={"architecture": "timm:list_models"},
)
