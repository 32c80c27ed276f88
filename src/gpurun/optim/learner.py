"""Holds everything that training changes: the model, the optimizers and the loss scale."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError
from gpurun.model.attributes import attributes_of, is_attribute, load_attributes, note_as_built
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
    """Scales an fp16 loss by GradScaler's rule, for functional optimizers, with no host read."""

    GROWTH_INTERVAL = 2000

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), 2.0**16, dtype=torch.float32, device=device)
        self.good_steps = torch.zeros((), dtype=torch.float32, device=device)

    def unscale(self, gradients: list[Tensor]) -> Tensor:
        """Divides the gradients in place, and adapts the scale. Returns 1 to skip the step."""
        finite = nn.utils.get_total_norm(gradients, torch.inf).isfinite()
        torch._foreach_mul_(gradients, self.scale.reciprocal())
        self.good_steps.add_(1).mul_(finite)
        grows = self.good_steps >= self.GROWTH_INTERVAL
        self.good_steps.mul_(~grows)
        # 2 where it grows, 0.5 after an overflow, and otherwise 1.
        factor = torch.where(finite, 1.0 + grows, 0.5)
        self.scale.mul_(factor).clamp_(max=2.0**127)
        return (~finite).float()

    def state_dict(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "good_steps": self.good_steps}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


@dataclass(kw_only=True)
class Learner:
    """A model with its objective and optimizers: the parts of a step that all engines share."""

    model: nn.Module
    objective: Objective
    parameters: dict[str, Tensor]
    """Those that are or have been trainable; a tied one under its first name."""
    optimizers: Optimizers
    carried: Carried | None = None
    """Set where the step function or the objective takes a `state`."""
    device: torch.device
    precision: str = "fp32"
    clip_norm: float | None = None
    orders_masks: bool = False
    """The layout is channels-last, in which a dropout would draw other masks."""

    def __post_init__(self) -> None:
        if self.objective.instance is not None:
            note_as_built(self.objective.instance)
        self.loss_scale = None
        if self.precision == "fp16":
            self.loss_scale = LossScale(self.device)
        self._frozen = {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if name not in self.parameters
        }

    @property
    def optimizer(self) -> Optimizer:
        """The only optimizer, or else the first."""
        return self.optimizers.first

    def score(
        self,
        data: Any,
        state: dict[str, Any] | None = None,
        rows: Tensor | None = None,
        mixes_precision: bool = True,
    ) -> Scored:
        """Runs the model and the objective on a batch, by default in the run's precision."""
        mixed = autocast(self.device, self.precision) if mixes_precision else None
        if self.orders_masks and self.model.training:
            with RowMajorMasks():
                return self.objective(self.model, data, mixed, state, rows)
        return self.objective(self.model, data, mixed, state, rows)

    def adopt(self, names: Iterable[str]) -> None:
        """Has the optimizer train these too, as it would in a loop that gave it every parameter."""
        added = {}
        for name in names:
            if name in self._frozen:
                added[name] = self._frozen.pop(name)
        if not added:
            return
        # In the model's order, which sums over the gradients depend on in their last bits.
        self.parameters.clear()
        for name, parameter in self.model.named_parameters():
            if name not in self._frozen:
                self.parameters[name] = parameter
        self.optimizers.adopt(added=added, trained=self.parameters)

    def adopt_unfrozen(self) -> None:
        """Adopts the parameters that the user's code has unfrozen since the run began."""
        if not (self._frozen and self.parameters):
            return
        unfrozen = [
            name
            for name, parameter in self._frozen.items()
            if parameter.requires_grad or parameter.grad is not None
        ]
        self.adopt(unfrozen)

    def forget_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Backpropagates the loss, scaled under fp16. `options` are those of Tensor.backward."""
        if not loss.requires_grad:
            raise InputError(
                "the loss does not depend on any trainable parameter. Look for .detach(), "
                ".item() or torch.no_grad() in the model and the loss."
            )
        if self.loss_scale:
            loss = loss * self.loss_scale.scale
        loss.backward(**options)

    def gradients(self) -> dict[str, Tensor]:
        """Returns the gradient of each parameter that has one, also of a newly unfrozen one."""
        self.adopt_unfrozen()
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def update(self, gradients: Named) -> None:
        """Unscales and clips the gradients in place, and steps the optimizers."""
        skip = None
        if self.loss_scale:
            skip = self.loss_scale.unscale(list(gradients.values()))
        if self.clip_norm:
            tensors = list(gradients.values())
            factor = self.clip_norm / (nn.utils.get_total_norm(tensors) + 1e-6)
            torch._foreach_mul_(tensors, factor.clamp(max=1.0))
        self.optimizers.step(gradients, skip)

    @property
    def checkpointed(self) -> dict[str, Stateful]:
        """What has a state for the checkpoint, by its name there.

        Each gives its live tensors and restores in place, so an engine's references hold.
        """
        parts: dict[str, Stateful] = {"model": Weights(self.model), "modules": ModuleExtras(self)}
        if self.objective.module:
            parts["loss"] = LossState(self.objective.module)
        parts.update(self.optimizers.checkpointed)
        if self.carried:
            parts["carried"] = self.carried
        if self.loss_scale:
            parts["scaler"] = self.loss_scale
        return parts

    def tensors(self) -> dict[str, Tensor]:
        """Returns every tensor that a step may change, by its path in a checkpoint.

        A module's attributes are left out, since its numbers are tensors only in the checkpoint.
        """
        state = {name: part.state_dict() for name, part in self.checkpointed.items()}
        tensors, _ = pack(state)
        return {path: tensor for path, tensor in tensors.items() if not is_attribute(path)}


@dataclass(frozen=True)
class ModuleExtras:
    """Checkpoints what a state_dict leaves out, and which layers are frozen or in eval mode."""

    learner: Learner

    def state_dict(self) -> dict[str, Any]:
        self.learner.adopt_unfrozen()
        model = self.learner.model
        trained = self.learner.parameters
        scorer = self.learner.objective.instance
        return {
            "loss_attributes": {} if scorer is None else attributes_of(scorer, self.learner.device),
            "buffers": loose_buffers(model),
            "attributes": attributes_of(model),
            "in_eval_mode": [name for name, module in model.named_modules() if not module.training],
            "trained": list(trained),
            "frozen": [name for name, parameter in trained.items() if not parameter.requires_grad],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        model = self.learner.model
        trained = state.get("trained", self.learner.parameters)
        load_buffers(model, state["buffers"])
        load_attributes(model, state.get("attributes", {}))
        scorer = self.learner.objective.instance
        if scorer is not None:
            load_attributes(scorer, state.get("loss_attributes", {}), self.learner.device)
        modules = dict(model.named_modules())
        in_eval_mode = [modules[name] for name in state["in_eval_mode"] if name in modules]
        train_except(model, in_eval_mode)
        self.learner.adopt(list(trained))
        for name, parameter in self.learner.parameters.items():
            parameter.requires_grad_(name in trained and name not in state["frozen"])
