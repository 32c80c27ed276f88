"""Gives convolutions channels-last weights, which are faster, where the model is known to cope."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.config.experiment import Experiment
from gpurun.config.settings import Train
from gpurun.contract.messages import note
from gpurun.engines import Declined
from gpurun.engines.static_models import is_static
from gpurun.model.dropout import DropoutInputs
from gpurun.model.objective import Objective
from gpurun.model.state import untouched
from gpurun.model.ties import tied_views
from gpurun.runtime.runtime import Runtime


def use_channels_last(
    model: nn.Module,
    objective: Objective,
    *,
    first_batch: Callable[[], Any],
    experiment: Experiment,
    settings: Train,
    runtime: Runtime,
) -> bool:
    """Converts the convolutions' weights where that is faster, and known to be safe.

    Returns whether dropout must then be made to draw its usual masks, with RowMajorMasks.
    """
    suits_device = settings.precision in runtime.device.backend.channels_last
    is_plain = settings.engine == "eager" or experiment.step_function
    if is_plain or not suits_device or not _could_gain(model):
        return False

    def loss_of(trial: nn.Module) -> Tensor:
        return objective(trial, first_batch()).scalars["loss"]

    try:
        _check_optimizers_take_any_layout(experiment)
        with untouched(objective.module), runtime.generators.preserved():
            changes_masks = _try_on_a_copy(model, loss_of)
    except Declined as reason:
        note(f"The convolutions miss a faster layout: {reason}.")
        return False
    _convert(model)
    return changes_masks and settings.engine != "compile"


def _could_gain(model: nn.Module) -> bool:
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in model.modules())
    # For a model that is not static, the engine's note gives the reason.
    return has_convolutions and is_static(model)


def _check_optimizers_take_any_layout(experiment: Experiment) -> None:
    for part in (experiment.optimizer, *experiment.optimizers.values()):
        is_from_torch = part.name.startswith("torch.optim") and "LBFGS" not in part.name
        if not (part.core_name or is_from_torch):
            raise Declined(f"the optimizer {part.name} may take a `.view` of a weight")


def _try_on_a_copy(model: nn.Module, loss_of: Callable[[nn.Module], Tensor]) -> bool:
    """Runs a converted copy of the model, and raises Declined if it fails.

    Returns whether the layout would change its dropout masks.
    """
    if tied_views(model):
        raise Declined("some weights are views of others")
    trial = copy.deepcopy(model).eval()
    try:
        # A static model does the same every step, so one pass shows whether a `.view` objects.
        with DropoutInputs() as usual:
            loss_of(trial)
        with DropoutInputs() as converted:
            _convert(trial)
            loss = loss_of(trial)
        if loss.requires_grad:
            loss.backward()
    except RuntimeError as error:
        if "view size" in str(error):
            raise Declined("a `.view` rejects it; `.reshape` or `.flatten` would not") from error
        raise Declined(str(error).splitlines()[0]) from error
    changes_masks: bool = usual.layouts != converted.layouts
    if changes_masks and any(usual.layouts):
        raise Declined("a dropout after a transpose would draw other masks")
    return changes_masks


def _convert(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
