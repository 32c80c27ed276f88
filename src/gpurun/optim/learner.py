"""Everything that training changes: the model, the optimizers and the loss scale."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError
from gpurun.model.carried import Carried
from gpurun.model.dropout import RowMajorMasks
from gpurun.model.objective import Objective, Scored
from gpurun.model.precision import autocast
from gpurun.model.state import (
    LossState,
    Weights,
    load_buffers,
    loose_buffers,
    train_except,
)
from gpurun.optim.named_optimizers import Optimizers
from gpurun.optim.optimizers import Named, Optimizer
from gpurun.store.checkpoints import pack


class Stateful(Protocol):
    """Anything that a checkpoint holds."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class LossScale:
    """GradScaler's rule, for functional optimizers and with no host read."""

    GROWTH_INTERVAL = 2000

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), 2.0**16, dtype=torch.float32, device=device)
        self.good_steps = torch.zeros((), dtype=torch.float32, device=device)

    def unscale(self, gradients: list[Tensor]) -> Tensor:
        """Divides in place and adapts the scale. Returns 1 if the step must be skipped."""
        finite = nn.utils.get_total_norm(gradients, torch.inf).isfinite()
        torch._foreach_mul_(gradients, self.scale.reciprocal())
        self.good_steps.add_(1).mul_(finite)
        grows = self.good_steps >= self.GROWTH_INTERVAL
        self.good_steps.mul_(~grows)
        self.scale.mul_(torch.where(finite, 1.0 + grows, 0.5)).clamp_(max=2.0**127)
        return (~finite).float()

    def state_dict(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "good_steps": self.good_steps}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


@dataclass(kw_only=True)
class Learner:
    model: nn.Module
    objective: Objective
    parameters: dict[str, Tensor]
    """Those that are or have been trainable; a tied one under its first name."""
    optimizers: Optimizers
    carried: Carried | None = None
    """Where the step function or the objective takes a `state`."""
    device: torch.device
    precision: str = "fp32"
    clip_norm: float | None = None
    orders_masks: bool = False
    """The layout is channels-last, in which a dropout would draw other masks."""

    def __post_init__(self) -> None:
        self.loss_scale = LossScale(self.device) if self.precision == "fp16" else None
        self._frozen = {n: p for n, p in self.model.named_parameters() if n not in self.parameters}

    @property
    def optimizer(self) -> Optimizer:
        """The only one, or else the first."""
        return self.optimizers.first

    def score(
        self, data: Any, state: dict[str, Any] | None = None, rows: Tensor | None = None
    ) -> Scored:
        with RowMajorMasks() if self.orders_masks and self.model.training else nullcontext():
            return self.objective(
                self.model, data, autocast(self.device, self.precision), state, rows
            )

    def adopt(self, names: Iterable[str]) -> None:
        """Has the optimizer train these too, as it would in a loop that gave it every parameter."""
        if added := {name: self._frozen.pop(name) for name in names if name in self._frozen}:
            # In the model's order, which sums over the gradients depend on in their last bits.
            self.parameters.clear()
            every = self.model.named_parameters()
            self.parameters |= {name: p for name, p in every if name not in self._frozen}
            self.optimizers.adopt(added, self.parameters)

    def adopt_unfrozen(self) -> None:
        if self._frozen and self.parameters:
            frozen = self._frozen.items()
            self.adopt([name for name, p in frozen if p.requires_grad or p.grad is not None])

    def forget_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def backward(self, loss: Tensor, **options: Any) -> None:
        if not loss.requires_grad:
            raise InputError(
                "the loss does not depend on any trainable parameter. Look for .detach(), "
                ".item() or torch.no_grad() in the model and the loss."
            )
        (loss * self.loss_scale.scale if self.loss_scale else loss).backward(**options)

    def gradients(self) -> dict[str, Tensor]:
        self.adopt_unfrozen()
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def update(self, gradients: Named) -> None:
        skip = self.loss_scale.unscale(list(gradients.values())) if self.loss_scale else None
        if self.clip_norm:
            each = list(gradients.values())
            factor = self.clip_norm / (nn.utils.get_total_norm(each) + 1e-6)
            torch._foreach_mul_(each, factor.clamp(max=1.0))
        self.optimizers.step(gradients, skip)

    @property
    def checkpointed(self) -> dict[str, Stateful]:
        """Each gives its live tensors and restores in place, so an engine's references hold."""
        return {
            "model": Weights(self.model),
            "modules": ModuleExtras(self),
            **({"loss": LossState(module)} if (module := self.objective.module) else {}),
            **self.optimizers.checkpointed,
            **({"carried": self.carried} if self.carried else {}),
            **({"scaler": self.loss_scale} if self.loss_scale else {}),
        }

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor that a step may change, by its path in a checkpoint."""
        return pack({name: each.state_dict() for name, each in self.checkpointed.items()})[0]


@dataclass(frozen=True)
class ModuleExtras:
    """Non-persistent buffers, and the layers that are frozen, unfrozen or in eval mode."""

    learner: Learner

    def state_dict(self) -> dict[str, Any]:
        self.learner.adopt_unfrozen()
        model, trained = self.learner.model, self.learner.parameters
        return {
            "buffers": loose_buffers(model),
            "in_eval_mode": [name for name, m in model.named_modules() if not m.training],
            "trained": list(trained),
            "frozen": [name for name, p in trained.items() if not p.requires_grad],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        model, trained = self.learner.model, state.get("trained", self.learner.parameters)
        load_buffers(model, state["buffers"])
        modules = dict(model.named_modules())
        train_except(model, [modules[n] for n in state["in_eval_mode"] if n in modules])
        self.learner.adopt(list(trained))
        for name, parameter in self.learner.parameters.items():
            parameter.requires_grad_(name in trained and name not in state["frozen"])
