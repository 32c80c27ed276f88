import re
from typing import TYPE_CHECKING, Any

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
    if not options.pretrained:
        return {}
    config = _config(options)
    channels, height, width = config.input_size
    resize = gpurun.Resize(
        size=(height, width),
        channels=1 if channels == 1 else 3,
        fit="stretch" if config.crop_mode == "squash" else "crop",
        crop_fraction=min(1.0, config.crop_pct),
        interpolation="bilinear" if config.interpolation == "bilinear" else "bicubic",
    )
    return pretrained.defaults(resize, config.mean, config.std, options.freeze)


def build(options: TimmOptions, data: gpurun.DataInfo, context: gpurun.Context) -> "nn.Module":
    config, name = _config(options), _name(options)
    pretrained.require_images(name, data)
    channels, *size = data.input_shape
    arguments: dict[str, Any] = {"num_classes": data.outputs, "in_chans": channels}
    if config and config.fixed_input_size and tuple(size) != tuple(config.input_size[1:]):
        arguments["img_size"] = tuple(size)
    file = None
    if options.pretrained and not context.restoring:
        file = _weights_file(config, context.offline)
        # A custom loader is for the weights' first home. The hub's copy is always a state_dict.
        overlay = {"file": file, "custom_load": False}
        arguments |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    from safetensors import SafetensorError

    try:
        model: Any = _timm().create_model(name, **arguments)
    except SafetensorError as error:
        raise gpurun.InputError(
            f"model.pretrained: {file} cannot be loaded ({error}). Fetch it again: "
            f"hf download {config.hf_hub_id} {_WEIGHTS_FILE} --force-download"
        ) from error
    # A distilled model has two.
    heads = found if isinstance(found := model.get_classifier(), tuple) else (found,)
    if options.freeze:
        pretrained.freeze_all_but(model, heads)
    model.gpurun_head = next(name for name, each in model.named_modules() if each is heads[0])
    made: nn.Module = model
    return made


def _timm() -> Any:
    return gpurun.require("timm", "the model timm")


def _name(options: TimmOptions) -> str:
    """Without the prefix that it has on the hub's pages."""
    return re.sub(r"^(hf[-_]hub:)?timm/", "", options.architecture.strip().lower())


def _config(options: TimmOptions) -> Any:
    timm, name = _timm(), _name(options)
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        hint = gpurun.suggest(architecture, timm.list_models())
        raise gpurun.InputError(f"model.architecture: timm has no {architecture!r}. {hint}")
    tagged = [each for each in timm.list_pretrained() if each.partition(".")[0] == architecture]
    if options.pretrained and not (name in tagged if tag else tagged):
        raise gpurun.InputError(
            f"model.architecture: timm has no weights for {name!r}. {gpurun.suggest(name, tagged)}"
        )
    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise gpurun.InputError(f"model.architecture: {error}") from error


def _weights_file(config: Any, offline: bool) -> str:
    import huggingface_hub

    repository, file = config.hf_hub_id, _WEIGHTS_FILE
    if not repository:
        raise gpurun.InputError(
            f"model.pretrained: these weights are not on the Hugging Face hub, but at {config.url}."
        )
    cached = huggingface_hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):
        return cached
    way_out = (
        f"Where there is a network, run `hf download {repository} {file}`, and copy that machine's "
        f"Hugging Face cache to {huggingface_hub.constants.HF_HUB_CACHE}."
    )
    if offline:
        raise gpurun.InputError(f"model.pretrained: GPURUN_OFFLINE forbids the download. {way_out}")
    try:
        return huggingface_hub.hf_hub_download(repository, file)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise gpurun.RunError(
            f"model.pretrained: the download failed: {cause}\n{way_out}"
        ) from error


COMPONENT = gpurun.Component(
    name="timm",
    summary="A timm classifier, fitted to the data",
    options=TimmOptions,
    defaults=defaults,
    build=build,
)
