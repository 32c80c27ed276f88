"""Optimizers whose state is keyed by parameter name.

The built-in ones call torch's functional forms: making a torch.optim object imports
torch._dynamo, which costs more than a small run's training.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from gpurun.contract.errors import InputError, RunError
from gpurun.experiment import settings
from gpurun.training.schedules import Schedule

Named = Mapping[str, Tensor]


class Optimizer(ABC):
    lr: float

    @abstractmethod
    def follow(self, schedule: Schedule, step: int) -> None:
        """Take on the rate and momentum of this step."""

    @abstractmethod
    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        """`skip` is 1 when the gradients overflowed, and 0 otherwise."""

    @abstractmethod
    def state(self) -> tuple[dict[str, Tensor], Any]:
        """Tensors by "slot/parameter", and JSON for the rest."""

    @abstractmethod
    def restore(self, tensors: Named, values: Any) -> None: ...


class Functional(Optimizer):
    def __init__(self, parameters: Named, options: settings.Optimizer, fused: bool) -> None:
        self.parameters, self.options = parameters, options
        self.fused = fused and all(p.is_floating_point() for p in parameters.values())
        self.lr = options.lr
        self.lr_on_device: Tensor | None = None
        """Read in place of `lr` when set: a graph would freeze a float."""
        self.momentum = 0.0
        self.slots: dict[str, dict[str, Tensor]] = {}

    def follow(self, schedule: Schedule, step: int) -> None:
        self.lr = schedule.rate(step, self.options.lr)
        self.momentum = schedule.momentum(step) or self.momentum

    def state(self) -> tuple[dict[str, Tensor], Any]:
        slots = self.slots.items()
        return {f"{slot}/{name}": t for slot, each in slots for name, t in each.items()}, None

    @torch.no_grad()
    def restore(self, tensors: Named, values: Any) -> None:
        own = self.state()[0]
        if own.keys() != tensors.keys():
            odd = sorted(own.keys() ^ tensors.keys())[0]
            raise InputError(f"the optimizer no longer fits the checkpoint: they differ in {odd}")
        for key, tensor in own.items():
            tensor.copy_(tensors[key])

    def _add_slot(self, slot: str) -> None:
        # zeros_like keeps the parameter's layout, which fused kernels silently rely on.
        self.slots[slot] = {name: torch.zeros_like(p) for name, p in self.parameters.items()}

    def _slot(self, slot: str, names: Named) -> list[Any]:
        each = self.slots.get(slot)
        return [each[name] for name in names] if each else []

    @property
    def _rate(self) -> Any:
        return self.lr if self.lr_on_device is None else self.lr_on_device


class Sgd(Functional):
    options: settings.Sgd

    def __init__(self, parameters: Named, options: settings.Sgd, fused: bool, cycles: bool) -> None:
        super().__init__(parameters, options, fused)
        self.momentum = options.momentum
        if options.momentum or cycles:
            self._add_slot("momentum_buffer")
            if options.dampening:
                self.slots["begun"] = {name: torch.tensor(False) for name in parameters}

    @torch.no_grad()
    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        begun = self.slots.get("begun")
        if not begun:
            self._update(gradients, 0.0, skip)
        elif skip is None or not skip:
            # torch does not dampen a parameter's first step.
            first = {name: g for name, g in gradients.items() if not begun[name]}
            later = {name: g for name, g in gradients.items() if name not in first}
            self._update(first, 0.0, None)
            self._update(later, self.options.dampening, None)
            for name in first:
                begun[name].fill_(True)

    def _update(self, gradients: Named, dampening: float, skip: Tensor | None) -> None:
        if not self.fused and skip is not None and skip:
            return
        sgd(
            [self.parameters[name] for name in gradients],
            list(gradients.values()),
            self._slot("momentum_buffer", gradients) or [None] * len(gradients),
            fused=self.fused,
            found_inf=skip if self.fused else None,
            weight_decay=self.options.weight_decay,
            momentum=self.momentum,
            lr=self._rate,
            dampening=dampening,
            nesterov=self.options.nesterov,
            maximize=False,
        )


class Adam(Functional):
    options: settings.Adam

    def __init__(self, parameters: Named, options: settings.Adam, fused: bool) -> None:
        super().__init__(parameters, options, fused)
        self.momentum = options.betas[0]
        for slot in ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * options.amsgrad):
            self._add_slot(slot)
        self.slots["step"] = {
            name: torch.zeros((), dtype=torch.float32, device=p.device if self.fused else "cpu")
            for name, p in parameters.items()
        }

    @torch.no_grad()
    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        if not self.fused and skip is not None and skip:
            return
        adam(
            [self.parameters[name] for name in gradients],
            list(gradients.values()),
            self._slot("exp_avg", gradients),
            self._slot("exp_avg_sq", gradients),
            self._slot("max_exp_avg_sq", gradients),
            self._slot("step", gradients),
            fused=self.fused,
            found_inf=skip if self.fused else None,
            has_complex=not self.fused and any(g.is_complex() for g in gradients.values()),
            decoupled_weight_decay=isinstance(self.options, settings.AdamW),
            amsgrad=self.options.amsgrad,
            beta1=self.momentum,
            beta2=self.options.betas[1],
            lr=self._rate,
            weight_decay=self.options.weight_decay,
            eps=self.options.eps,
            maximize=False,
        )


def built_in(parameters: Named, options: Any, fused: bool, schedule: Schedule) -> Functional:
    if isinstance(options, settings.Sgd):
        return Sgd(parameters, options, fused, schedule.cycles_momentum)
    return Adam(parameters, options, fused)


class Adapted(Optimizer):
    """The user's torch.optim.Optimizer. It reads the gradients from the parameters."""

    def __init__(self, parameters: Named, optimizer: torch.optim.Optimizer) -> None:
        self.parameters, self.optimizer = parameters, optimizer
        self._bases = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        self.lr = self._bases[0]

    def follow(self, schedule: Schedule, step: int) -> None:
        momentum = schedule.momentum(step)
        for group, base in zip(self.optimizer.param_groups, self._bases, strict=True):
            group["lr"] = schedule.rate(step, base)
            if momentum and "betas" in group:
                group["betas"] = (momentum, *group["betas"][1:])
            elif momentum and "momentum" in group:
                group["momentum"] = momentum
        self.lr = self.optimizer.param_groups[0]["lr"]

    def step(self, gradients: Named, skip: Tensor | None = None) -> None:
        if skip is None or not skip:
            self.optimizer.step()

    def _holders(self) -> dict[str, dict[str, Any]]:
        groups = {f"#{i}": group for i, group in enumerate(self.optimizer.param_groups)}
        return {name: self.optimizer.state[p] for name, p in self.parameters.items()} | groups

    def state(self) -> tuple[dict[str, Tensor], Any]:
        tensors, values, on_cpu = {}, {}, []
        for name, holder in self._holders().items():
            for slot, value in holder.items():
                key = f"{slot}/{name}"
                if isinstance(value, Tensor):
                    tensors[key] = value
                    on_cpu += [key] * (value.is_cpu and not value.ndim)
                elif _is_json(value):
                    values[key] = value
                elif not name.startswith("#"):
                    raise RunError(
                        f"cannot save the optimizer's {slot!r}, a {type(value).__name__}"
                    )
        return tensors, {"values": values, "on_cpu": on_cpu}

    def restore(self, tensors: Named, values: Any) -> None:
        holders = self._holders()
        device = next(iter(self.parameters.values())).device
        for key, value in {**values["values"], **tensors}.items():
            slot, _, name = key.partition("/")
            if name not in holders:
                raise InputError(f"the optimizer no longer fits the checkpoint: it has no {name}")
            if isinstance(value, Tensor) and key not in values["on_cpu"]:
                like = self.parameters.get(name)
                if like is not None and like.shape == value.shape:
                    value = torch.empty_like(like, dtype=value.dtype).copy_(value)
                else:
                    value = value.to(device)
            elif isinstance(holders[name].get(slot), tuple):
                value = tuple(value)
            holders[name][slot] = value


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
