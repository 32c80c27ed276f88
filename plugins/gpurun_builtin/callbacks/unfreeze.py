"""The second stage of fine-tuning, in which the frozen layers train too."""

from collections.abc import Mapping
from typing import Any

from torch import nn

import gpurun
from gpurun_builtin.callbacks import UnfreezeOptions

# From this learning rate on, Adam can wipe out what a pretrained body has learnt.
_HARMFUL_LR = 1e-3


class Unfreeze(gpurun.Callback):
    """Keeps layers frozen for some epochs or steps, and then lets them train."""

    def __init__(self, options: UnfreezeOptions) -> None:
        self._options = options
        self._is_done = False

    def on_start(self, run: gpurun.Run) -> None:
        if self._is_done:
            return
        if self._options.modules:
            for layer in self._layers(run.model):
                _set_frozen(layer, is_frozen=True)
        elif run.step == 0:
            _check_frozen_model(run)

    def on_step(self, run: gpurun.Run) -> None:
        if self._is_done or not self._is_due(run):
            return
        self._is_done = True
        for layer in self._layers(run.model):
            _set_frozen(layer, is_frozen=False)

    def on_finish(self, run: gpurun.Run) -> None:
        if run.step and not self._is_done:
            run.warn(
                "The run ended before `unfreeze` was due, so the frozen layers are untrained. "
                "Where epochs are long or endless, give it after_steps."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"is_done": self._is_done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._is_done = state["is_done"]

    def _is_due(self, run: gpurun.Run) -> bool:
        if self._options.after_steps:
            return run.step >= self._options.after_steps
        return run.finished_epochs >= self._options.after_epochs

    def _layers(self, model: nn.Module) -> list[nn.Module]:
        """Returns each layer of the named submodules, or of the whole model if none is named."""
        if not self._options.modules:
            return list(model.modules())
        submodules = dict(model.named_modules())
        layers: list[nn.Module] = []
        for name in self._options.modules:
            if name not in submodules:
                children = ", ".join(child for child, _ in model.named_children())
                raise gpurun.InputError(f"the model has no submodule {name!r}. It has: {children}.")
            layers.extend(submodules[name].modules())
        return layers


def _check_frozen_model(run: gpurun.Run) -> None:
    """Checks that the model has frozen something itself, and that unfreezing it is safe."""
    if all(parameter.requires_grad for parameter in run.model.parameters()):
        raise gpurun.InputError('nothing is frozen. Name what should be: modules = ["body"].')
    head = getattr(run.model, "gpurun_head", None)
    if head:
        _warn_of_high_learning_rate(run, head)


def _warn_of_high_learning_rate(run: gpurun.Run, head: str) -> None:
    """Warns if one optimizer of Adam's kind will train the body at a rate that suits the head."""
    if len(run.optimizers) != 1:
        return
    groups = getattr(run.optimizers.get("default"), "param_groups", None)
    if not groups or "betas" not in groups[0]:
        return
    learning_rate = float(groups[0]["lr"])
    if learning_rate >= _HARMFUL_LR:
        run.warn(
            f"Once unfrozen, the body will train at the head's rate of {learning_rate:g}, which "
            "can wipe out what it has learnt. Set optimizer.lr = 5e-5, and "
            f"optimizers.{head}.lr = {learning_rate:g}."
        )


def _set_frozen(layer: nn.Module, *, is_frozen: bool) -> None:
    """Freezes or unfreezes a layer's own parameters, and not those of its children."""
    for parameter in layer.parameters(recurse=False):
        can_train = parameter.is_floating_point() or parameter.is_complex()
        parameter.requires_grad_(can_train and not is_frozen)
    # A frozen BatchNorm would otherwise go on changing its statistics.
    if getattr(layer, "track_running_stats", False):
        layer.train(not is_frozen)
