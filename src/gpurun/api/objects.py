"""The caller's objects: lending a module to a run, and passing objects to a stored run again."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from gpurun.config.layers import flatten
from gpurun.config.source import Source, plain
from gpurun.contract.errors import InputError, suggest
from gpurun.contract.secrets import is_stored_in
from gpurun.store.folder import RunFolder
from gpurun.store.records import RunRecord
from gpurun.usercode import live, trained_modules
from gpurun.usercode.live import LiveObjects

if TYPE_CHECKING:
    import torch
    from torch import nn

# A run stores these lists of parts with their defaults, and so not as they were given.
_STORED_WITH_DEFAULTS = ("callbacks", "train.metrics")


def remember(result: object, objects: LiveObjects, callbacks: Any = None) -> None:
    """Keeps on a Result or a Study the objects that the run has no copy of, for `passed_again`.

    It also keeps a module, which a resume trains in place, and those that `callbacks` names, whose
    copies would not fill the caller's lists. They go in no field, so that `asdict` gives only the
    record.
    """
    callback_names = {name for _, name in live.names_in(callbacks)}
    kept = {}
    for name, value in objects.by_name.items():
        if live.is_live(name) or name in callback_names or _is_module(value):
            kept[name] = value
    if kept:
        vars(result)["_objects"] = kept


def passed_again(document: Mapping[str, Any], given: Mapping[str, Any], run: Any) -> LiveObjects:
    """Returns the given objects under the names that a stored experiment has for them.

    `given` has them by keyword, such as `model`. If `run` is a Result or a Study, it brings those
    that it remembers.
    """
    objects = LiveObjects()
    remembered = getattr(run, "_objects", {})
    for key, names in _names_by_key(document).items():
        for name in remembered.keys() & names:
            objects.put(name, remembered[name], key)
    for keyword, value in given.items():
        if keyword not in live.KEYWORDS:
            raise InputError(f"there is no keyword {keyword!r}. {suggest(keyword, live.KEYWORDS)}")
        if value is not None:
            _put_under_stored_names(objects, document, keyword, value)
    return objects


def _put_under_stored_names(
    objects: LiveObjects, document: Mapping[str, Any], keyword: str, value: Any
) -> None:
    """Adds the objects in one keyword's value, which must otherwise be what the run has."""
    stored_names = _names_by_key(document)
    if keyword == "dataset" and "dataset.frame" in stored_names and not isinstance(value, Mapping):
        value = {"frame": value}
    key = keyword
    if keyword in live.NAMED_IN_TRAIN:
        key = f"train.{keyword}"
    naming_key = key
    if isinstance(document.get(key), list) and isinstance(value, list):
        # A sweep's varied key has a list of choices, as under [sweep].
        naming_key = f"sweep.{key}"
    new_objects = LiveObjects()
    written = {key: plain(new_objects.with_names(value, naming_key), key)}
    _refuse_changes(stored=flatten(document), given=flatten(written))
    for inner_key, new_names in _names_by_key(written).items():
        names = _names_to_fill(inner_key, stored_names.get(inner_key, []), new_names)
        for name, new_name in zip(names, new_names, strict=True):
            objects.put(name, new_objects.by_name[new_name], inner_key)


def _names_by_key(document: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the names of a caller's objects in an experiment, by the keys that have them."""
    names: dict[str, list[str]] = {}
    for key, name in live.names_in(document):
        names.setdefault(key.removesuffix(".name"), []).append(name)
    return names


def _names_to_fill(key: str, stored_names: list[str], new_names: list[str]) -> list[str]:
    """Returns the stored names that the given objects stand for.

    A list may be given whole, only with what the run has no copy of, or with any that it names.
    """
    count = len(new_names)
    if len(stored_names) == count:
        return stored_names
    without_copy = [name for name in stored_names if live.is_live(name)]
    if len(without_copy) == count:
        return without_copy
    if set(new_names) <= set(stored_names):
        return new_names
    if stored_names:
        wanted = ", ".join(name.partition(":")[2] for name in stored_names)
        advice = f"give {wanted}"
    else:
        advice = "it has its own, so leave that out"
    raise InputError(f"this is not what the run was given: {advice}.", key=key)


def _refuse_changes(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raises if a setting that came with the objects differs from the run's. Keys are dotted."""
    for key, value in given.items():
        stored_value = stored.get(key, stored.get(f"{key}.name"))
        if value == stored_value or key in _STORED_WITH_DEFAULTS or is_stored_in(stored_value):
            continue
        # A run stores a path absolute, whichever way it was given.
        is_path = os.path.isabs(str(stored_value))  # noqa: PTH117
        is_object = any(live.names_in(value, key))
        if not is_path and not is_object:
            raise InputError(f"the run has {stored_value!r:.60}, not {value!r:.60}", key=key)


def _is_module(value: Any) -> TypeGuard["nn.Module"]:
    """Tells whether the value is a torch module, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def with_history(source: Source) -> Source:
    """Adds the run that one of the caller's modules has trained in, for the warnings of leaks."""
    modules = filter(_is_module, source.objects.by_name.values())
    return replace(source, trained_in=trained_modules.run_that_trained(modules))


def load_weights_into(model: Any, folder: RunFolder) -> None:
    """Loads a finished run's weights into the caller's model, if that is a module."""
    if not _is_module(model):
        return
    from gpurun.model.state import restore_weights
    from gpurun.store import checkpoints

    restore_weights(model, checkpoints.learnt(folder).latest, "the run's weights")


def give_weights_to_model(objects: LiveObjects, record: RunRecord) -> None:
    """Loads a finished run's weights into the caller's model, unless it has just been trained."""
    model = objects.by_name.get(record.experiment["model"]["name"])
    if _is_module(model) and trained_modules.run_that_trained([model]) != record.path:
        folder = RunFolder(Path(record.path))
        load_weights_into(model, folder)
        trained_modules.remember(model, folder.path)


@contextmanager
def lending(objects: LiveObjects) -> Iterator[None]:
    """Lets a run use the caller's instances in place.

    Each module comes back as it was, but for its weights.
    """
    objects.in_place = True
    with ExitStack() as stack:
        for value in objects.by_name.values():
            if _is_module(value):
                stack.enter_context(_restoring(value))
        yield


@contextmanager
def _restoring(module: "nn.Module") -> Iterator[None]:
    """Clears the gradients on exit, and restores the modes, frozen flags, layout and device."""
    from torch.nn.parameter import is_lazy

    from gpurun.model.ties import keeping_ties

    modes = [(submodule, submodule.training) for submodule in module.modules()]
    flags = []
    for parameter in module.parameters():
        is_contiguous = not is_lazy(parameter) and parameter.is_contiguous()
        flags.append((parameter, parameter.requires_grad, is_contiguous))
    device = _device_of(module)
    try:
        yield
    finally:
        module.zero_grad()
        for submodule, was_training in modes:
            submodule.training = was_training
        # A GPU that has had a fault refuses the copy.
        with suppress(RuntimeError):
            for parameter, required_grad, was_contiguous in flags:
                parameter.requires_grad = required_grad
                if was_contiguous:
                    parameter.data = parameter.data.contiguous()
            with keeping_ties(module):
                module.to(device)


def _device_of(module: "nn.Module") -> "torch.device | None":
    tensors = [*module.parameters(), *module.buffers()]
    if not tensors:
        return None
    return tensors[0].device
