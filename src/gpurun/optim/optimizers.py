"""The interface of an optimizer, and the built-in SGD, Adam and AdamW.

In a checkpoint, a parameter's state is keyed by "slot/parameter", such as "exp_avg/head.bias", and
a group's setting by "key/#number", such as "lr/#0".

The built-in ones call torch's functional forms: making a torch.optim object imports torch._dynamo,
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
from gpurun.optim.pieces import in_pieces
from gpurun.optim.schedules import Schedule

Named = Mapping[str, Tensor]
"""Parameters or their gradients, by the parameters' names."""

_TORCH_NAMES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


def build(name: str, options: core_parts.Optimizer, parameters: list[Tensor]) -> Any:
    """Builds torch's optimizer, as the hook promises. A run takes the functional form instead."""
    return getattr(torch.optim, _TORCH_NAMES[name])(parameters, **dict(options))


class Optimizer(ABC):
    """What the engines, the schedules and a checkpoint need of any optimizer."""

    needs_closure = False
    """It computes the loss itself, several times a step, as LBFGS does."""

    def __init__(self, parameters: Named, public: Any) -> None:
        self.parameters = dict(parameters)
        self.public = public
        """What a callback sees. It has torch's `param_groups` and `state`."""
        self.schedule: Schedule | None = None
        self.bases = [float(group.get("lr") or 0) for group in self.groups]
        """Each group's learning rate without a schedule."""

    @property
    def groups(self) -> Sequence[dict[str, Any]]:
        groups: Sequence[dict[str, Any]] = self.public.param_groups
        return groups

    @property
    def lr(self) -> float:
        return float(self.public.param_groups[0].get("lr") or 0)

    @property
    def last_lr(self) -> float:
        """The learning rate of the step that was just taken."""
        return self.lr

    @property
    def unsaved_state(self) -> str | None:
        """Describes anything that a resume would lose."""
        return None

    def set_schedule(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def follow(self, step: int) -> None:
        """Takes on the learning rate and the momentum that the schedule has for this step."""
        if self.schedule:
            self.schedule.apply(self.groups, self.bases, step)

    @abstractmethod
    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        """Updates the parameters. `skip` is 1 when the gradients overflowed, and 0 otherwise."""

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
        self.param_groups = (inner.group,)
        self._inner = inner

    @property
    def state(self) -> Mapping[Tensor, Named]:
        state = {}
        for name, parameter in self._inner.parameters.items():
            slots = {slot: tensors[name] for slot, tensors in self._inner.slots.items()}
            state[parameter] = MappingProxyType(slots)
        return MappingProxyType(state)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a built-in optimizer has only param_groups and state, not {name}. "
            'For torch\'s own, name one such as "torch.optim:Adam".'
        )


class Functional(Optimizer):
    """A built-in optimizer. It has one group, and its state exists before the first step."""

    def __init__(self, parameters: Named, options: core_parts.Optimizer, fused: bool) -> None:
        self.options = options
        self.group: dict[str, Any] = {"params": tuple(parameters.values()), **dict(options)}
        self.slots: dict[str, dict[str, Tensor]] = {}
        """The state, by the slot's name and then the parameter's."""
        super().__init__(parameters, BuiltInOptimizer(self))
        is_real = all(parameter.is_floating_point() for parameter in parameters.values())
        self.fused = fused and is_real
        self.lr_on_device: Tensor | None = None
        """Read in place of `lr` when set: a graph would freeze a float."""
        self.is_replayed = False
        """A graph replays its step, so only the device's time counts, and not Python's."""
        self.has_ties = False
        """Some parameters overlap in memory, so they must be updated one after the other."""
        self._initializers: dict[str, Callable[[Tensor], Tensor]] = {}
        """For each slot, what gives a parameter its first value there."""

    def adopt(self, added: Named) -> None:
        self.group["params"] = tuple(self.parameters.values())
        for slot, initialize in self._initializers.items():
            for name, parameter in added.items():
                self.slots[slot][name] = initialize(parameter)

    def state_dict(self) -> dict[str, Any]:
        """Returns the slots, and those of the settings that have changed since the start."""
        state: dict[str, Any] = self._tensors()
        for key, initial in self.options:
            if self.group[key] != initial:
                state[f"{key}/#0"] = self.group[key]
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, initial in self.options:
            self.group[key] = state.get(f"{key}/#0", initial)
        self._add_needed_slots()
        live = self._tensors()
        saved = {key for key in state if key != "on_cpu" and not key.endswith("/#0")}
        # `bench` goes back to a state from before a parameter was unfrozen.
        saved_parameters = set(map(_parameter_of, saved))
        unfrozen_since = set()
        if saved_parameters:
            unfrozen_since = {key for key in live if _parameter_of(key) not in saved_parameters}
        expected = live.keys() - unfrozen_since
        if expected != saved:
            raise InputError(
                "the optimizer no longer fits the checkpoint: "
                f"they differ in {min(expected ^ saved)}"
            )
        for key, tensor in live.items():
            if key in unfrozen_since:
                tensor.zero_()
            else:
                tensor.copy_(state[key])

    @abstractmethod
    def _add_needed_slots(self) -> None:
        """Adds the slots that the group's settings need. A callback may change the settings."""

    def _add_slot(
        self, slot: str, initialize: Callable[[Tensor], Tensor] = torch.zeros_like
    ) -> None:
        """Adds a slot for every parameter, unless it is there.

        zeros_like keeps the parameter's layout, which fused kernels silently rely on.
        """
        if slot in self.slots:
            return
        self._initializers[slot] = initialize
        self.slots[slot] = {
            name: initialize(parameter) for name, parameter in self.parameters.items()
        }

    def _tensors(self) -> dict[str, Tensor]:
        """Returns the slots' tensors by their keys in a checkpoint."""
        by_key = {}
        for slot, tensors in self.slots.items():
            for name, tensor in tensors.items():
                by_key[f"{slot}/{name}"] = tensor
        return by_key

    def _slot(self, slot: str, names: Named) -> list[Any]:
        """Returns a slot's tensors for these parameters, or none if there is no such slot."""
        tensors = self.slots.get(slot)
        if not tensors:
            return []
        return [tensors[name] for name in names]

    def _for_kernels(self, gradients: Named, *slots: list[Any]) -> list[list[Any]]:
        """Returns the parameters, their gradients and these slots as an update takes them."""
        parameters = [self.parameters[name] for name in gradients]
        lists = [parameters, list(gradients.values()), *slots]
        if self.is_replayed:
            return in_pieces(*lists)
        return lists

    @property
    def _kernel_lr(self) -> Any:
        """The learning rate as the kernels get it: a float, or a tensor on the device."""
        if self.lr_on_device is None:
            return self.group["lr"]
        return self.lr_on_device

    @property
    def _foreach(self) -> bool | None:
        """torch's `foreach` argument. None leaves the choice to torch."""
        if self.has_ties:
            return False
        return None


def _parameter_of(key: str) -> str:
    """Returns the parameter's name in a key such as "exp_avg/head.bias"."""
    return key.partition("/")[2]


class Sgd(Functional):
    """Takes the steps of torch.optim.SGD."""

    def __init__(self, parameters: Named, options: core_parts.Sgd, fused: bool) -> None:
        super().__init__(parameters, options, fused)
        if options.momentum:
            self._add_momentum()

    def set_schedule(self, schedule: Schedule) -> None:
        super().set_schedule(schedule)
        if schedule.cycles_momentum:
            self._add_momentum()

    def _add_momentum(self) -> None:
        self._add_slot("momentum_buffer")
        if self.group["dampening"]:
            # Whether the parameter has taken a step.
            self._add_slot("begun", lambda parameter: torch.tensor(False))

    def _add_needed_slots(self) -> None:
        if self.group["momentum"]:
            self._add_slot("momentum_buffer")

    @torch.no_grad()
    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        self._add_needed_slots()
        begun = self.slots.get("begun")
        dampening = self.group["dampening"]
        if not begun:
            self._update(gradients, dampening, skip)
        elif skip is None or not skip:
            # torch does not dampen a parameter's first step.
            first = {name: gradient for name, gradient in gradients.items() if not begun[name]}
            later = {name: gradient for name, gradient in gradients.items() if name not in first}
            self._update(first, dampening=0.0, skip=None)
            self._update(later, dampening, skip=None)
            for name in first:
                begun[name].fill_(True)

    def _update(self, gradients: Named, dampening: float, skip: Tensor | None) -> None:
        if skip is not None and not self.fused:
            # Only the fused kernel can skip a step by itself.
            if skip:
                return
            skip = None
        buffers = []
        if self.group["momentum"]:
            buffers = self._slot("momentum_buffer", gradients)
        parameters, gradient_list, buffers = self._for_kernels(gradients, buffers)
        sgd(
            parameters,
            gradient_list,
            buffers or [None] * len(parameters),
            foreach=self._foreach,
            fused=self.fused,
            found_inf=skip,
            weight_decay=self.group["weight_decay"],
            momentum=self.group["momentum"],
            lr=self._kernel_lr,
            dampening=dampening,
            nesterov=self.group["nesterov"],
            maximize=False,
        )


class Adam(Functional):
    """Takes the steps of torch.optim.Adam, or with AdamW's options, those of torch.optim.AdamW."""

    def __init__(self, parameters: Named, options: core_parts.Adam, fused: bool) -> None:
        super().__init__(parameters, options, fused)
        self._add_slot("exp_avg")
        self._add_slot("exp_avg_sq")
        self._add_needed_slots()
        self._add_slot("step", self._new_counter)
        self._one = torch.ones((), dtype=torch.float32)
        self._is_decoupled = isinstance(options, core_parts.AdamW)

    def _new_counter(self, parameter: Tensor) -> Tensor:
        device = parameter.device if self.fused else "cpu"
        return torch.zeros((), dtype=torch.float32, device=device)

    def _add_needed_slots(self) -> None:
        if self.group["amsgrad"]:
            self._add_slot("max_exp_avg_sq")

    @torch.no_grad()
    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        if skip is not None and not self.fused:
            # Only the fused kernel can skip a step by itself.
            if skip:
                return
            skip = None
        self._add_needed_slots()
        maxima = []
        if self.group["amsgrad"]:
            maxima = self._slot("max_exp_avg_sq", gradients)
        parameters, gradient_list, averages, squares, maxima, counters = self._for_kernels(
            gradients,
            self._slot("exp_avg", gradients),
            self._slot("exp_avg_sq", gradients),
            maxima,
            self._slot("step", gradients),
        )
        tensors = (parameters, gradient_list, averages, squares, maxima, counters)
        settings = self._settings()
        if self.fused and skip is None and parameters and all(p.is_cpu for p in parameters):
            # What `adam` comes to, whose sorting and checking is a tenth of a small model's step.
            torch._foreach_add_(counters, self._one, alpha=1)
            if self._is_decoupled:
                torch._fused_adamw_(*tensors, **settings)
            else:
                torch._fused_adam_(*tensors, **settings)
            return
        has_complex = not self.fused and any(g.is_complex() for g in gradients.values())
        adam(
            *tensors,
            foreach=self._foreach,
            fused=self.fused,
            found_inf=skip,
            has_complex=has_complex,
            decoupled_weight_decay=self._is_decoupled,
            **settings,
        )

    def _settings(self) -> dict[str, Any]:
        """Returns the keywords that `adam` and its fused kernels have in common."""
        group = self.group
        beta1, beta2 = group["betas"]
        return {
            "lr": self._kernel_lr,
            "beta1": beta1,
            "beta2": beta2,
            "eps": group["eps"],
            "weight_decay": group["weight_decay"],
            "amsgrad": group["amsgrad"],
            "maximize": False,
        }


def functional(parameters: Named, options: Any, fused: bool) -> Functional:
    """Builds the built-in optimizer that these options are for."""
    if isinstance(options, core_parts.Sgd):
        return Sgd(parameters, options, fused)
    return Adam(parameters, options, fused)
