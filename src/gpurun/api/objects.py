"""The caller's objects: lending a module to a run, and passing objects to a stored run again."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from gpurun.contract.errors import InputError, suggest
from gpurun.experiment import live
from gpurun.experiment.live import LiveObjects
from gpurun.experiment.source import flatten, plain

if TYPE_CHECKING:
    from torch import nn


def passed_again(document: Mapping[str, Any], given: Mapping[str, Any], run: Any) -> LiveObjects:
    """`given` under the names that the stored document has for them. A Result brings its own."""
    objects = LiveObjects(dict(getattr(run, "_objects", {})))
    stored = list(dict.fromkeys(live.names_in(document)))
    for keyword, value in given.items():
        if keyword not in live.KEYWORDS:
            raise InputError(f"there is no keyword {keyword!r}. {suggest(keyword, live.KEYWORDS)}")
        if value is None:
            continue
        own = [(key, name) for key, name in stored if live.keyword_of(key) == keyword]
        found = _objects_in(value, keyword, document, takes_frame=("dataset.frame" in dict(own)))
        names = list(dict.fromkeys(name for _, name in own))
        if len(found) != len(names):
            names = list(filter(live.is_live, names))
        if len(found) != len(names):
            wanted = ", ".join(name.partition(":")[2] for name in names)
            way_out = f"give {wanted}" if names else "it has its own, so leave that out"
            raise InputError(f"{keyword}: this is not what the run was given: {way_out}.")
        objects.by_name |= dict(zip(names, found, strict=True))
    return objects


def _objects_in(
    value: Any, keyword: str, document: Mapping[str, Any], takes_frame: bool
) -> list[Any]:
    if takes_frame and not isinstance(value, Mapping | list):
        value = {"frame": value}
    key = keyword if live.keyword_of(keyword) else f"train.{keyword}"
    # Under `sweep.`, a list is one of choices.
    is_choices = key in document and isinstance(document[key], list) and isinstance(value, list)
    taken = LiveObjects()
    written = plain(taken.with_names(value, f"sweep.{key}" if is_choices else key), key)
    stored = flatten(document)
    for at, item in flatten({key: written}).items():
        then = stored.get(at, stored.get(f"{at}.name"))
        # A path is stored absolute, and an object under the name that it had then.
        is_comparable = not isinstance(item, list) and not any(live.names_in([item, then]))
        if is_comparable and item != then and not os.path.isabs(str(then)):  # noqa: PTH117
            raise InputError(f"{at}: the run has {then!r}, and that cannot change to {item!r}")
    return list(taken.by_name.values())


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

    from gpurun.training.ties import keeping_ties

    modes = [(each, each.training) for each in module.modules()]
    flags = [
        (p, p.requires_grad, not is_lazy(p) and p.is_contiguous()) for p in module.parameters()
    ]
    device = next((t.device for t in (*module.parameters(), *module.buffers())), None)
    # Or the first step would add to the gradients of the caller's last one.
    module.zero_grad()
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
