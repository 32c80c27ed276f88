"""Optimizers whose state is keyed by "slot/parameter", and by "key/#number" for a group.

The core's call torch's functional forms: making a torch.optim object imports torch._dynamo,
which costs more than a small run's training.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from gpurun.components import core_parts
from gpurun.contract.errors import InputError
from gpurun.optim.schedules import Schedule

Named = Mapping[str, Tensor]

_TORCH_NAMES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


def build(name: str, options: core_parts.Optimizer, parameters: list[Tensor]) -> Any:
    """torch's own, as the hook promises. A run takes the functional form in its place."""
    return getattr(torch.optim, _TORCH_NAMES[name])(parameters, **dict(options))


class Optimizer(ABC):
    needs_closure = False
    """It computes the loss itself, several times a step, as LBFGS does."""

    def __init__(self, parameters: Named, public: Any) -> None:
        """`public` is what a callback sees: it has torch's `param_groups` and `state`."""
        self.parameters, self.public = dict(parameters), public
        self.schedule: Schedule | None = None
        self.bases = [float(group.get("lr") or 0) for group in self.groups]

    @property
    def groups(self) -> Sequence[dict[str, Any]]:
        groups: Sequence[dict[str, Any]] = self.public.param_groups
        return groups

    @property
    def lr(self) -> float:
        return float(self.public.param_groups[0].get("lr") or 0)

    @property
    def last_lr(self) -> float:
        """The rate of the step that was just taken."""
        return self.lr

    @property
    def unsaved_state(self) -> str | None:
        """Words for anything that a resume would lose."""
        return None

    def set_schedule(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def follow(self, step: int) -> None:
        """Take on the rate and momentum of this step."""
        if self.schedule:
            self.schedule.apply(self.groups, self.bases, step)

    @abstractmethod
    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        """`skip` is 1 when the gradients overflowed, and 0 otherwise."""

    @abstractmethod
    def adopt(self, added: Named) -> None:
        """Takes on parameters that have been unfrozen. `parameters` has them already."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class BuiltInOptimizer:
    """The part of a torch.optim.Optimizer that callbacks get. What would be ignored is refused."""

    def __init__(self, inner: "Functional") -> None:
        self.param_groups, self._inner = (inner.group,), inner

    @property
    def state(self) -> Mapping[Tensor, Named]:
        def slots_of(name: str) -> Named:
            return MappingProxyType({slot: each[name] for slot, each in self._inner.slots.items()})

        return MappingProxyType({p: slots_of(name) for name, p in self._inner.parameters.items()})

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a built-in optimizer has only param_groups and state, not {name}. "
            'For torch\'s own, name one such as "torch.optim:Adam".'
        )


class Functional(Optimizer):
    def __init__(self, parameters: Named, options: core_parts.Optimizer, fused: bool) -> None:
        self.options = options
        self.group: dict[str, Any] = {"params": tuple(parameters.values()), **dict(options)}
        self.slots: dict[str, dict[str, Tensor]] = {}
        super().__init__(parameters, BuiltInOptimizer(self))
        self.fused = fused and all(p.is_floating_point() for p in parameters.values())
        self.lr_on_device: Tensor | None = None
        """Read in place of `lr` when set: a graph would freeze a float."""
        self.has_ties = False
        """Some parameters overlap in memory, so they must be updated one after the other."""
        self._blanks: dict[str, Callable[[Tensor], Tensor]] = {}

    def adopt(self, added: Named) -> None:
        self.group["params"] = tuple(self.parameters.values())
        for slot, blank in self._blanks.items():
            self.slots[slot] |= {name: blank(parameter) for name, parameter in added.items()}

    def state_dict(self) -> dict[str, Any]:
        changed = {f"{k}/#0": self.group[k] for k, given in self.options if self.group[k] != given}
        return self._tensors() | changed

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.group |= {key: state.get(f"{key}/#0", given) for key, given in self.options}
        self._add_slots()
        own = self._tensors()
        saved = {key for key in state if key != "on_cpu" and not key.endswith("/#0")}
        # `bench` goes back to a state from before a parameter was unfrozen.
        known = {key.partition("/")[2] for key in saved}
        later = {key for key in own if known and key.partition("/")[2] not in known}
        if odd := sorted((own.keys() - later) ^ saved):
            raise InputError(
                f"the optimizer no longer fits the checkpoint: they differ in {odd[0]}"
            )
        for key, tensor in own.items():
            tensor.zero_() if key in later else tensor.copy_(state[key])

    @abstractmethod
    def _add_slots(self) -> None:
        """Adds those that the group's settings need. A callback may change the settings."""

    def _add_zeros(self, slot: str, blank: Callable[[Tensor], Tensor] = torch.zeros_like) -> None:
        """zeros_like keeps the parameter's layout, which fused kernels silently rely on."""
        if slot not in self.slots:
            self._blanks[slot] = blank
            self.slots[slot] = {name: blank(p) for name, p in self.parameters.items()}

    def _tensors(self) -> dict[str, Tensor]:
        slots = self.slots.items()
        return {f"{slot}/{name}": t for slot, each in slots for name, t in each.items()}

    def _slot(self, slot: str, names: Named) -> list[Any]:
        each = self.slots.get(slot)
        return [each[name] for name in names] if each else []

    @property
    def _rate(self) -> Any:
        return self.group["lr"] if self.lr_on_device is None else self.lr_on_device


class Sgd(Functional):
    def __init__(self, parameters: Named, options: core_parts.Sgd, fused: bool) -> None:
        super().__init__(parameters, options, fused)
        if options.momentum:
            self._add_momentum()

    def set_schedule(self, schedule: Schedule) -> None:
        super().set_schedule(schedule)
        if schedule.cycles_momentum:
            self._add_momentum()

    def _add_momentum(self) -> None:
        self._add_zeros("momentum_buffer")
        if self.group["dampening"]:
            self._add_zeros("begun", lambda parameter: torch.tensor(False))

    def _add_slots(self) -> None:
        if self.group["momentum"]:
            self._add_zeros("momentum_buffer")

    @torch.no_grad()
    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        self._add_slots()
        begun, dampening = self.slots.get("begun"), self.group["dampening"]
        if not begun:
            self._update(gradients, dampening, skip)
        elif skip is None or not skip:
            # torch does not dampen a parameter's first step.
            first = {name: g for name, g in gradients.items() if not begun[name]}
            later = {name: g for name, g in gradients.items() if name not in first}
            self._update(first, 0.0, None)
            self._update(later, dampening, None)
            for name in first:
                begun[name].fill_(True)

    def _update(self, gradients: Named, dampening: float, skip: Tensor | None) -> None:
        if not self.fused and skip is not None and skip:
            return
        buffers = self._slot("momentum_buffer", gradients) if self.group["momentum"] else None
        sgd(
            [self.parameters[name] for name in gradients],
            list(gradients.values()),
            buffers or [None] * len(gradients),
            foreach=False if self.has_ties else None,
            fused=self.fused,
            found_inf=skip if self.fused else None,
            weight_decay=self.group["weight_decay"],
            momentum=self.group["momentum"],
            lr=self._rate,
            dampening=dampening,
            nesterov=self.group["nesterov"],
            maximize=False,
        )


class Adam(Functional):
    def __init__(self, parameters: Named, options: core_parts.Adam, fused: bool) -> None:
        super().__init__(parameters, options, fused)
        self._add_zeros("exp_avg")
        self._add_zeros("exp_avg_sq")
        self._add_slots()
        self._add_zeros("step", self._counter)
        self._one = torch.ones((), dtype=torch.float32)

    def _counter(self, parameter: Tensor) -> Tensor:
        return torch.zeros(
            (), dtype=torch.float32, device=parameter.device if self.fused else "cpu"
        )

    def _add_slots(self) -> None:
        if self.group["amsgrad"]:
            self._add_zeros("max_exp_avg_sq")

    @torch.no_grad()
    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        if not self.fused and skip is not None and skip:
            return
        self._add_slots()
        group, is_decoupled = self.group, isinstance(self.options, core_parts.AdamW)
        tensors = (
            parameters := [self.parameters[name] for name in gradients],
            list(gradients.values()),
            self._slot("exp_avg", gradients),
            self._slot("exp_avg_sq", gradients),
            self._slot("max_exp_avg_sq", gradients) if group["amsgrad"] else [],
            counters := self._slot("step", gradients),
        )
        settings: dict[str, Any] = {key: group[key] for key in ("amsgrad", "weight_decay", "eps")}
        settings["beta1"], settings["beta2"] = group["betas"]
        if self.fused and skip is None and parameters and all(p.is_cpu for p in parameters):
            # What `adam` comes to, whose sorting and checking is a tenth of a small model's step.
            torch._foreach_add_(counters, self._one, alpha=1)
            kernel = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
            kernel(*tensors, lr=self._rate, maximize=False, **settings)
            return
        adam(
            *tensors,
            foreach=False if self.has_ties else None,
            fused=self.fused,
            found_inf=skip if self.fused else None,
            has_complex=not self.fused and any(g.is_complex() for g in gradients.values()),
            decoupled_weight_decay=is_decoupled,
            lr=self._rate,
            maximize=False,
            **settings,
        )


def functional(parameters: Named, options: Any, fused: bool) -> Functional:
    return (Sgd if isinstance(options, core_parts.Sgd) else Adam)(parameters, options, fused)
