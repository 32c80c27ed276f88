"""The caller's objects: lending a module to a run, and passing objects to a stored run again."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from gpurun.config.source import flatten, plain
from gpurun.contract.errors import InputError, suggest
from gpurun.store.folder import RunFolder
from gpurun.usercode import live
from gpurun.usercode.live import LiveObjects

if TYPE_CHECKING:
    from torch import nn


def passed_again(document: Mapping[str, Any], given: Mapping[str, Any], run: Any) -> LiveObjects:
    """`given` under the names that the stored document has for them. A Result brings its own."""
    objects, stored = LiveObjects(), _by_key(document)
    known = getattr(run, "_objects", {})
    for key, names in stored.items():
        for name in known.keys() & names:
            objects.put(name, known[name], key)
    for keyword, value in given.items():
        if keyword not in live.KEYWORDS:
            raise InputError(f"there is no keyword {keyword!r}. {suggest(keyword, live.KEYWORDS)}")
        if value is None:
            continue
        if keyword == "dataset" and "dataset.frame" in stored and not isinstance(value, Mapping):
            value = {"frame": value}
        key = keyword if live.keyword_of(keyword) else f"train.{keyword}"
        taken = LiveObjects()
        # A sweep's varied key has a list of choices, as under [sweep].
        is_choices = isinstance(document.get(key), list) and isinstance(value, list)
        written = {key: plain(taken.with_names(value, f"sweep.{key}" if is_choices else key), key)}
        _refuse_changes(flatten(document), flatten(written))
        for at, found in _by_key(written).items():
            for name, own in zip(_paired(at, stored.get(at, []), found), found, strict=True):
                objects.put(name, taken.by_name[own], at)
    return objects


def _by_key(document: Mapping[str, Any]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for key, name in live.names_in(document):
        found.setdefault(key.removesuffix(".name"), []).append(name)
    return found


def _paired(key: str, stored: list[str], given: list[str]) -> list[str]:
    """A list may be given whole, or only with what the run has no copy of."""
    for names in (stored, list(filter(live.is_live, stored))):
        if len(names) == len(given):
            return names
    wanted = ", ".join(name.partition(":")[2] for name in stored)
    way_out = f"give {wanted}" if stored else "it has its own, so leave that out"
    raise InputError(f"this is not what the run was given: {way_out}.", key=key)


def _refuse_changes(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for key, value in given.items():
        then = stored.get(key, stored.get(f"{key}.name"))
        # A run stores a path absolute, and a list of parts with their defaults.
        is_rewritten = os.path.isabs(str(then)) or key in ("callbacks", "train.metrics")  # noqa: PTH117
        if value != then and not (is_rewritten or any(live.names_in(value, key))):
            raise InputError(f"the run has {then!r:.60}, not {value!r:.60}", key=key)


def give_weights(model: Any, folder: RunFolder) -> None:
    """For a finished run, which `resume` leaves as it is."""
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        from gpurun.model.state import restore_weights
        from gpurun.store import checkpoints

        restore_weights(model, checkpoints.weights(folder), "the run's weights")


@contextmanager
def lending(objects: LiveObjects) -> Iterator[None]:
    """Instances are used in place. Each module comes back as it was, but for its weights."""
    objects.in_place = True
    torch = sys.modules.get("torch")
    with ExitStack() as stack:
        for value in objects.by_name.values():
            if torch and isinstance(value, torch.nn.Module):
                stack.enter_context(_lent(value))
        yield


@contextmanager
def _lent(module: "nn.Module") -> Iterator[None]:
    from torch.nn.parameter import is_lazy

    from gpurun.model.ties import keeping_ties

    modes = [(each, each.training) for each in module.modules()]
    flags = [
        (p, p.requires_grad, not is_lazy(p) and p.is_contiguous()) for p in module.parameters()
    ]
    device = next((t.device for t in (*module.parameters(), *module.buffers())), None)
    try:
        yield
    finally:
        module.zero_grad()
        for each, was_training in modes:
            each.training = was_training
        # A card that has had a fault refuses the copy.
        with suppress(RuntimeError):
            for parameter, was_trained, was_contiguous in flags:
                parameter.requires_grad = was_trained
                if was_contiguous:
                    parameter.data = parameter.data.contiguous()
            with keeping_ties(module):
                module.to(device)
