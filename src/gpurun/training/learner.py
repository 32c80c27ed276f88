"""Everything that training changes: the model, the optimizer and the loss scale."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError
from gpurun.training.objective import Objective, Scored
from gpurun.training.optimizers import Named, Optimizer
from gpurun.training.precision import autocast
from gpurun.training.schedules import Schedule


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


@dataclass(kw_only=True)
class Learner:
    model: nn.Module
    objective: Objective
    parameters: dict[str, Tensor]
    """The trainable ones; a tied one under its first name."""
    optimizer: Optimizer
    schedule: Schedule
    device: torch.device
    precision: str = "fp32"
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        self.loss_scale = LossScale(self.device) if self.precision == "fp16" else None

    def score(self, data: Any) -> Scored:
        return self.objective(self.model, data, autocast(self.device, self.precision))

    def begin(self, step: int) -> None:
        if self.schedule.options:
            self.optimizer.follow(self.schedule, step)

    def forget_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale.scale if self.loss_scale else loss).backward()

    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def update(self, gradients: Named) -> None:
        skip = self.loss_scale.unscale(list(gradients.values())) if self.loss_scale else None
        if self.clip_norm:
            each = list(gradients.values())
            factor = self.clip_norm / (nn.utils.get_total_norm(each) + 1e-6)
            torch._foreach_mul_(each, factor.clamp(max=1.0))
        self.optimizer.step(gradients, skip)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The live tensors, not copies, and JSON for the rest."""
        slots, values = self.optimizer.state()
        tensors = prefixed("model", self.model.state_dict()) | prefixed("optimizer", slots)
        buffers = self.model.named_buffers()
        tensors |= prefixed("buffers", {n: b for n, b in buffers if f"model/{n}" not in tensors})
        if self.loss_scale:
            tensors |= prefixed("scaler", vars(self.loss_scale))
        return tensors, {"optimizer": values, "reductions": self.schedule.reductions}

    def restore(self, tensors: Named, values: Mapping[str, Any]) -> None:
        """In place, so that an engine's references stay good."""
        load_weights(self.model, section("model", tensors), "the checkpoint")
        self.optimizer.restore(section("optimizer", tensors), values["optimizer"])
        for name, buffer in self.model.named_buffers():
            if (saved := tensors.get(f"buffers/{name}")) is not None:
                _refill(buffer, saved.to(buffer, copy=True))
        self.schedule.reductions = values["reductions"]
        if self.loss_scale:
            for name, tensor in section("scaler", tensors).items():
                getattr(self.loss_scale, name).copy_(tensor)


def _refill(buffer: Tensor, saved: Tensor) -> None:
    """In place where that can be done: a buffer may have grown, or be an expanded view."""
    if buffer.shape == saved.shape and 0 not in buffer.stride():
        buffer.data.copy_(saved)
    elif not torch.equal(buffer, saved):
        buffer.data = saved


def prefixed(prefix: str, tensors: Named) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Named) -> dict[str, Tensor]:
    start = f"{prefix}/"
    return {key.removeprefix(start): t for key, t in tensors.items() if key.startswith(start)}


def load_weights(model: nn.Module, weights: Named, origin: str) -> None:
    own = model.state_dict(keep_vars=True)
    problems = [f"it has no {name}" for name in own if name not in weights]
    for name, tensor in weights.items():
        if name not in own:
            problems.append(f"the model has no {name}")
        elif not nn.parameter.is_lazy(own[name]) and own[name].shape != tensor.shape:
            there, here = tuple(tensor.shape), tuple(own[name].shape)
            problems.append(f"{name} has shape {there} there and {here} in the model")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"the model does not fit {origin}: {'; '.join(problems[:3])}{more}")
    model.load_state_dict(weights)
