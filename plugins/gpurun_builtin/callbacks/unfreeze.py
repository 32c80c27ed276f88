"""The second stage of fine-tuning."""

from collections.abc import Mapping
from typing import Any

from torch import nn

import gpurun
from gpurun_builtin.callbacks import UnfreezeOptions


class Unfreeze(gpurun.Callback):
    def __init__(self, options: UnfreezeOptions) -> None:
        self._options, self._is_done = options, False

    def on_start(self, run: gpurun.Run) -> None:
        if self._is_done:
            return
        if self._options.modules:
            for layer in self._layers(run.model):
                _set_frozen(layer, True)
        elif not run.step and all(p.requires_grad for p in run.model.parameters()):
            raise gpurun.InputError('nothing is frozen. Name what should be: modules = ["body"].')
        elif not run.step and (head := getattr(run.model, "gpurun_head", None)):
            _check_rate(run, head)

    def on_step(self, run: gpurun.Run) -> None:
        steps, epochs = self._options.after_steps, self._options.after_epochs
        if not self._is_done and (run.step >= steps if steps else run.finished_epochs >= epochs):
            self._is_done = True
            for layer in self._layers(run.model):
                _set_frozen(layer, False)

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

    def _layers(self, model: nn.Module) -> list[nn.Module]:
        known = dict(model.named_modules())
        if missing := [name for name in self._options.modules if name not in known]:
            children = ", ".join(name for name, _ in model.named_children())
            raise gpurun.InputError(
                f"the model has no submodule {missing[0]!r}. It has: {children}."
            )
        return [layer for name in self._options.modules or [""] for layer in known[name].modules()]


def _check_rate(run: gpurun.Run, head: str) -> None:
    group = getattr(run.optimizers.get("default"), "param_groups", [{}])[0]
    if len(run.optimizers) == 1 and "betas" in group and (rate := float(group["lr"])) >= 1e-3:
        run.warn(
            f"Once unfrozen, the body will train at the head's rate of {rate:g}, which can "
            "wipe out what it has learnt. Set optimizer.lr = 5e-5, and "
            f"optimizers.{head}.lr = {rate:g}."
        )


def _set_frozen(layer: nn.Module, is_frozen: bool) -> None:
    for parameter in layer.parameters(recurse=False):
        parameter.requires_grad_(
            not is_frozen and (parameter.is_floating_point() or parameter.is_complex())
        )
    # A frozen BatchNorm would otherwise go on changing its statistics.
    if getattr(layer, "track_running_stats", False):
        layer.train(not is_frozen)
