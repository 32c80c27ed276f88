"""A torch.optim.Optimizer of the user's or a plugin's, with all that a checkpoint needs of it."""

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
    """It reads the gradients itself."""

    def __init__(self, parameters: Named, public: torch.optim.Optimizer) -> None:
        super().__init__(parameters, public)
        self._used_lr: float | None = None
        self._lost: str | None = None
        closure = inspect.signature(public.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        if (hooks := getattr(public, "_optimizer_step_post_hooks", None)) is not None:
            # First, since a later hook may step a scheduler of the user's.
            hooks.move_to_end(public.register_step_post_hook(self._note_rate).id, last=False)

    def _note_rate(self, *arguments: Any) -> None:
        self._used_lr = self.lr

    @property
    def last_lr(self) -> float:
        return self.lr if self._used_lr is None else self._used_lr

    @property
    def unsaved_state(self) -> str | None:
        if self._lost:
            return f"the optimizer's `{self._lost}` cannot be restored. Keep that in its `state`"
        hooks = [getattr(self.public, f"_optimizer_step_{at}_hooks", ()) for at in ("pre", "post")]
        if sum(map(len, hooks)) > 1:
            return "no checkpoint holds what the optimizer's hooks keep, such as a scheduler"
        return None

    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        self._used_lr = None
        if skip is None or not skip:
            self.public.step()

    def step_with(self, closure: Callable[[], Tensor]) -> None:
        self._used_lr = None
        self.public.step(closure)

    def adopt(self, added: Named) -> None:
        held = {id(parameter) for group in self.groups for parameter in group["params"]}
        missing = {name: p for name, p in added.items() if id(p) not in held}
        if missing and len(self.groups) > 1:
            raise InputError(
                f"{next(iter(missing))} has been unfrozen, and none of its groups holds "
                "that. Put the frozen parameters into a group too: it skips them until then.",
                key="optimizer",
            )
        self.groups[0]["params"].extend(missing.values())

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            state |= {f"{k}/{name}": v for k, v in self.public.state.get(parameter, {}).items()}
        for number, group in enumerate(self.groups):
            kept = (key for key, v in group.items() if isinstance(v, Tensor) or _is_json(v))
            state |= {f"{key}/#{number}": group[key] for key in kept}
        state["own"] = self._own_state()
        try:
            found = pack(state)[0]
        except InputError as error:
            raise RunError(f"optimizer: {error}") from error
        return state | {"on_cpu": [path for path, t in found.items() if t.is_cpu and not t.ndim]}

    def _own_state(self) -> dict[str, Any]:
        """What it keeps beside the parameters' entries and the groups."""
        public = self.public
        attributes = {k: v for k, v in vars(public).items() if not k.startswith("_optimizer")}
        inners = [each for each in attributes.values() if isinstance(each, torch.optim.Optimizer)]
        attributes = {k: v for k, v in attributes.items() if all(v is not o.state for o in inners)}
        own = {
            "entries": {k: v for k, v in public.state.items() if not isinstance(k, Tensor)},
            "attributes": {
                k: v for k, v in attributes.items() if isinstance(v, Tensor | int | float)
            },
            "collections": {k: found for k, v in attributes.items() if (found := _held(k, v))},
            "inner": {k: v.state_dict() for k, v in attributes.items() if _is_inner(v)},
        }
        if type(public).state_dict is not torch.optim.Optimizer.state_dict:
            own["whole"] = public.state_dict()
        return own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        device, public = self.groups[0]["params"][0].device, self.public
        found, packed = pack({key: value for key, value in state.items() if key != "on_cpu"})
        # Copies, since a step changes them in place and `state` may load again.
        for path, tensor in found.items():
            like = self.parameters.get(path.partition("/")[2])
            if like is not None and like.shape == tensor.shape and path not in state["on_cpu"]:
                found[path] = torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
            else:
                found[path] = tensor.to("cpu" if path in state["on_cpu"] else device, copy=True)
        saved = unpack(found, deepcopy(packed))
        if own := saved.pop("own", None):
            self._load_own_state(own)
        groups = {f"#{number}": group for number, group in enumerate(self.groups)}
        for key, value in saved.items():
            slot, _, name = key.partition("/")
            if name not in groups and name not in self.parameters:
                raise InputError(f"the optimizer no longer fits the checkpoint: it has no {name}")
            holder = groups.get(name) or public.state[self.parameters[name]]
            holder[slot] = tuple(value) if isinstance(holder.get(slot), tuple) else value

    def _load_own_state(self, own: Mapping[str, Any]) -> None:
        public = self.public
        public.state.clear()
        for name, inner_state in own["inner"].items():
            inner = getattr(public, name)
            shares_groups = getattr(inner, "param_groups", None) is public.param_groups
            inner.load_state_dict(inner_state)
            if shares_groups:
                public.param_groups = inner.param_groups
        if "whole" in own:
            public.load_state_dict(own["whole"])
        public.state.update(own["entries"])
        vars(public).update(own["attributes"])
        for name, saved in own.get("collections", {}).items():
            live = _held(name, getattr(public, name, None))
            if [each.shape for each in live] == [each.shape for each in saved]:
                # In place, since they may be views, or keyed by the parameters.
                for tensor, values in zip(live, saved, strict=True):
                    tensor.detach().copy_(values)
            else:
                self._lost = name


def _held(name: str, value: Any) -> list[Tensor]:
    """The tensors in a list or a dict of its own, other than the parameters."""
    if name in ("state", "param_groups", "defaults") or isinstance(value, Tensor):
        return []
    return [each for each in leaves(value) if not isinstance(each, torch.nn.Parameter)]


def _is_inner(value: Any) -> bool:
    """Such as the optimizer that a Lookahead wraps, or a scheduler that it steps."""
    return isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
