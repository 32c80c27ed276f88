"""Adapts a torch.optim.Optimizer of the user's or a plugin's, with all that a checkpoint needs."""

import inspect
import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from gpurun.contract.errors import InputError, RunError
from gpurun.data.batches import leaves
from gpurun.optim.optimizers import Named, Optimizer
from gpurun.store.checkpoints import pack, unpack


class Adapted(Optimizer):
    """Wraps a torch.optim.Optimizer, which reads the gradients from the parameters itself."""

    def __init__(self, parameters: Named, public: torch.optim.Optimizer) -> None:
        super().__init__(parameters, public)
        self._used_lr: float | None = None
        self._unrestored: str | None = None
        """An attribute that a checkpoint held, and that could not be put back."""
        closure = inspect.signature(public.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        hooks = getattr(public, "_optimizer_step_post_hooks", None)
        if hooks is not None:
            handle = public.register_step_post_hook(self._note_learning_rate)
            # First, since a later hook may step a scheduler of the user's.
            hooks.move_to_end(handle.id, last=False)

    def _note_learning_rate(self, *arguments: Any) -> None:
        self._used_lr = self.lr

    @property
    def last_lr(self) -> float:
        if self._used_lr is None:
            return self.lr
        return self._used_lr

    @property
    def unsaved_state(self) -> str | None:
        if self._unrestored:
            return (
                f"the optimizer's `{self._unrestored}` cannot be restored. Keep that in its `state`"
            )
        pre_hooks = getattr(self.public, "_optimizer_step_pre_hooks", ())
        post_hooks = getattr(self.public, "_optimizer_step_post_hooks", ())
        # One of them is ours.
        if len(pre_hooks) + len(post_hooks) > 1:
            return "no checkpoint holds what the optimizer's hooks keep, such as a scheduler"
        return None

    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        self._used_lr = None
        if skip is None or not skip:
            self.public.step()

    def step_with(self, closure: Callable[[], Tensor]) -> None:
        """Steps an optimizer that `needs_closure`."""
        self._used_lr = None
        self.public.step(closure)

    def adopt(self, added: Named) -> None:
        held_ids: set[int] = set()
        for group in self.groups:
            held_ids.update(map(id, group["params"]))
        missing = [name for name, parameter in added.items() if id(parameter) not in held_ids]
        if missing and len(self.groups) > 1:
            raise InputError(
                f"{missing[0]} has been unfrozen, and none of its groups holds "
                "that. Put the frozen parameters into a group too: it skips them until then.",
                key="optimizer",
            )
        self.groups[0]["params"].extend(added[name] for name in missing)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            for slot, value in self.public.state.get(parameter, {}).items():
                state[f"{slot}/{name}"] = value
        for number, group in enumerate(self.groups):
            for key, value in group.items():
                if isinstance(value, Tensor) or _is_json(value):
                    state[f"{key}/#{number}"] = value
        state["own"] = self._extra_state()
        try:
            tensors, _ = pack(state)
        except InputError as error:
            raise RunError(str(error), key="optimizer") from error
        state["on_cpu"] = [
            path for path, tensor in tensors.items() if tensor.is_cpu and tensor.ndim == 0
        ]
        return state

    def _extra_state(self) -> dict[str, Any]:
        """Returns what the optimizer keeps beside the parameters' entries and the groups."""
        public = self.public
        entries = {key: value for key, value in public.state.items() if not isinstance(key, Tensor)}
        extra: dict[str, Any] = {
            "entries": entries,
            "attributes": {},
            "collections": {},
            "inner": {},
        }
        for name, value in _attributes(public).items():
            if isinstance(value, Tensor | int | float):
                extra["attributes"][name] = value
            tensors = _tensors_in_collection(name, value)
            if tensors:
                extra["collections"][name] = tensors
            if _is_inner(value):
                extra["inner"][name] = value.state_dict()
        if type(public).state_dict is not torch.optim.Optimizer.state_dict:
            extra["whole"] = public.state_dict()
        return extra

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = self._copy_to_devices(state)
        extra = saved.pop("own", None)
        if extra:
            self._load_extra_state(extra)
        groups = {f"#{number}": group for number, group in enumerate(self.groups)}
        for key, value in saved.items():
            slot, _, name = key.partition("/")
            if name not in groups and name not in self.parameters:
                raise InputError(f"the optimizer no longer fits the checkpoint: it has no {name}")
            holder = groups.get(name) or self.public.state[self.parameters[name]]
            if isinstance(holder.get(slot), tuple):
                # JSON has made a list of it.
                value = tuple(value)
            holder[slot] = value

    def _copy_to_devices(self, state: Mapping[str, Any]) -> Any:
        """Returns a copy of the state, with each tensor on its device and in its layout.

        It is a copy, since a step changes the tensors in place and `state` may load again.
        """
        device = self.groups[0]["params"][0].device
        tensors, packed = pack({key: value for key, value in state.items() if key != "on_cpu"})
        for path, tensor in tensors.items():
            parameter = self.parameters.get(path.partition("/")[2])
            if path in state["on_cpu"]:
                tensors[path] = tensor.to("cpu", copy=True)
            elif parameter is not None and parameter.shape == tensor.shape:
                tensors[path] = torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)
            else:
                tensors[path] = tensor.to(device, copy=True)
        return unpack(tensors, deepcopy(packed))

    def _load_extra_state(self, extra: Mapping[str, Any]) -> None:
        public = self.public
        public.state.clear()
        for name, inner_state in extra["inner"].items():
            inner = getattr(public, name)
            shares_groups = getattr(inner, "param_groups", None) is public.param_groups
            inner.load_state_dict(inner_state)
            if shares_groups:
                public.param_groups = inner.param_groups
        if "whole" in extra:
            public.load_state_dict(extra["whole"])
        public.state.update(extra["entries"])
        vars(public).update(extra["attributes"])
        for name, saved in extra.get("collections", {}).items():
            self._load_collection(name, saved)

    def _load_collection(self, name: str, saved: list[Tensor]) -> None:
        live = _tensors_in_collection(name, getattr(self.public, name, None))
        if [tensor.shape for tensor in live] != [tensor.shape for tensor in saved]:
            self._unrestored = name
            return
        # In place, since they may be views, or keyed by the parameters.
        for tensor, values in zip(live, saved, strict=True):
            tensor.detach().copy_(values)


def _attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Returns its attributes, but for torch's hooks and the state of an optimizer that it wraps."""
    attributes = {
        name: value for name, value in vars(optimizer).items() if not name.startswith("_optimizer")
    }
    inner_state_ids = {
        id(value.state) for value in attributes.values() if isinstance(value, torch.optim.Optimizer)
    }
    return {name: value for name, value in attributes.items() if id(value) not in inner_state_ids}


def _tensors_in_collection(name: str, value: Any) -> list[Tensor]:
    """Returns the tensors, other than parameters, in an attribute that is a list or a dict."""
    if name in ("state", "param_groups", "defaults") or isinstance(value, Tensor):
        return []
    return [tensor for tensor in leaves(value) if not isinstance(tensor, torch.nn.Parameter)]


def _is_inner(value: Any) -> bool:
    """Whether it is an optimizer, as a Lookahead wraps one, or a scheduler that it steps."""
    return isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
