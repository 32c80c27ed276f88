"""Puts the optimizers' update in a form that a graph can replay: fused, with no host read."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer

from gpurun.components import core_parts
from gpurun.engines import Declined, Fixable
from gpurun.model.ties import tied_views
from gpurun.optim.learner import Learner
from gpurun.optim.named_optimizers import Optimizers
from gpurun.optim.optimizers import Functional, Named, Optimizer, functional

_TORCH_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class FusedUpdate(Optimizers):
    """Steps a learner's optimizers group by group. Their settings and state stay their own."""

    def __init__(self, learner: Learner, has_fused_kernels: bool) -> None:
        """Prepares a fused update for each group, or raises Declined."""
        super().__init__(learner.optimizers.by_name, learner.optimizers.name_by_parameter)
        is_real = all(parameter.is_floating_point() for parameter in learner.parameters.values())
        if not has_fused_kernels or not is_real or tied_views(learner.model):
            raise Declined("the optimizer cannot be fused")
        self._groups: list[_Group] = []
        for optimizer in self.by_name.values():
            _check_replayable(optimizer, learner.precision)
            for group in optimizer.groups:
                self._groups.append(_Group(optimizer, group, learner.device))
        self.tensors: list[Tensor] = []
        """The state that the kernels write to."""
        for fused_group in self._groups:
            for slot in fused_group.fused.slots.values():
                self.tensors += slot.values()
        self._facts = copy.deepcopy(self._frozen_facts())

    def step(self, gradients: Named, skip: Tensor | None) -> None:
        for group in self._groups:
            parameters = group.fused.parameters
            share = {name: gradient for name, gradient in gradients.items() if name in parameters}
            if share:
                group.fused.step(share, skip)

    def prepare(self) -> None:
        """Takes on the learning rates and the state that the optimizers have now."""
        for group in self._groups:
            group.follow_learning_rate()
            group.share_state()

    def check(self) -> None:
        """Raises Declined if anything has changed that a replay would not follow."""
        if self._frozen_facts() != self._facts:
            raise Declined("the optimizer's settings or parameters have changed")

    def release(self) -> None:
        """Leaves the optimizers to step by themselves."""
        for group in self._groups:
            group.release()

    def _frozen_facts(self) -> list[Any]:
        """Returns all that a captured graph has built in."""
        optimizers = self.by_name.values()
        return [
            [group.settings() for group in self._groups],
            [(len(optimizer.parameters), _is_plain(optimizer)) for optimizer in optimizers],
            [tensor.data_ptr() for tensor in self.tensors],
        ]


class _Group:
    """One group of parameters, and the built-in optimizer that steps it."""

    def __init__(self, optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> None:
        self._optimizer = optimizer
        self._group = group
        self._shared: list[tuple[Tensor, str, Tensor]] = []
        """For torch's optimizer: each parameter, the key in its state, and the tensor there."""
        if isinstance(optimizer, Functional):
            self.fused = copy.copy(optimizer)
        else:
            self.fused = _built_in_twin(optimizer, group)
            for slot, tensors in self.fused.slots.items():
                for name, tensor in tensors.items():
                    self._shared.append((self.fused.parameters[name], slot, tensor))
        self.fused.is_replayed = True
        self._lr = group["lr"]
        if optimizer.schedule:
            self.fused.lr_on_device = torch.full((), self._lr, dtype=torch.float32, device=device)

    def settings(self) -> dict[str, Any]:
        """Returns the settings that a graph freezes, with an id in place of each tensor."""
        settings = dict(self._group)
        for key, value in self._group.items():
            if isinstance(value, Tensor):
                settings[key] = id(value)
        settings["params"] = list(map(id, self._group["params"]))
        if self._optimizer.schedule:
            del settings["lr"]
        return settings

    def follow_learning_rate(self) -> None:
        """Copies a scheduled learning rate to the device, if it has changed."""
        if self.fused.lr_on_device is not None and self._group["lr"] != self._lr:
            self._lr = self._group["lr"]
            self.fused.lr_on_device.fill_(self._lr)

    def share_state(self) -> None:
        """Puts our tensors into torch's optimizer, with the values that it has there.

        A checkpoint or a callback may have replaced or cleared them.
        """
        for parameter, slot, tensor in self._shared:
            state = self._optimizer.public.state[parameter]
            current = state.get(slot)
            if current is tensor:
                continue
            if current is None:
                tensor.zero_()
            else:
                tensor.copy_(torch.as_tensor(current).detach())
            state[slot] = tensor

    def release(self) -> None:
        """Moves Adam's counts to the CPU, where it would otherwise wait for each at every step."""
        if not self._shared or self._group.get("fused") or self._group.get("capturable"):
            return
        for parameter in self._group["params"]:
            state = self._optimizer.public.state.get(parameter)
            if state and isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].cpu()


def _built_in_twin(optimizer: Optimizer, group: dict[str, Any]) -> Functional:
    """Returns a built-in optimizer that takes the steps which torch's would take for this group."""
    kind: type[core_parts.Optimizer] = core_parts.Adam
    if isinstance(optimizer.public, torch.optim.SGD):
        kind = core_parts.Sgd
    elif group["decoupled_weight_decay"]:
        kind = core_parts.AdamW
    # An option that torch's optimizer lacks keeps its default.
    settings = {key: value for key, value in group.items() if key in kind.model_fields}
    options = kind.model_construct(**settings)
    held = set(map(id, group["params"]))
    parameters = {
        name: parameter for name, parameter in optimizer.parameters.items() if id(parameter) in held
    }
    return functional(parameters, options, fused=True)


def _is_plain(optimizer: Optimizer) -> bool:
    """Whether it is a built-in one, or torch's with nothing added to its step."""
    if isinstance(optimizer, Functional):
        return True
    if torch_optimizer._global_optimizer_pre_hooks or torch_optimizer._global_optimizer_post_hooks:
        return False
    public = optimizer.public
    is_step_replaced = "step" in vars(public)
    return (
        type(public) in _TORCH_OPTIMIZERS and not is_step_replaced and not optimizer.unsaved_state
    )


def _check_replayable(optimizer: Optimizer, precision: str) -> None:
    """Declines an optimizer or a schedule whose steps a replay would not repeat."""
    if not _is_plain(optimizer):
        raise Declined("the optimizer is not a plain SGD, Adam or AdamW")
    if optimizer.schedule and optimizer.schedule.cycles_momentum:
        raise Fixable("a graph would freeze the momentum: set scheduler.cycle_momentum = false")
    if optimizer.schedule and precision == "fp64":
        raise Declined("a graph reads a scheduled rate as fp32")
    for group in optimizer.groups:
        for key in ("dampening", "maximize", "differentiable"):
            if group.get(key):
                raise Declined(f"the optimizer has {key}")
        settings = (*group.values(), *group.get("betas", ()))
        if any(isinstance(setting, Tensor) for setting in settings):
            raise Declined("one of the optimizer's settings is a tensor")
