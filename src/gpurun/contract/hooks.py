"""The hooks through which a plugin offers its components and its experiments.

Each is called once a process, when gpurun lists its plugins, and must not import torch.
"""

from collections.abc import Iterable
from pathlib import Path

import pluggy

from gpurun.contract.component import Component

hookspec = pluggy.HookspecMarker("gpurun")
hookimpl = pluggy.HookimplMarker("gpurun")


class Hooks:
    """A hook for each kind of component, and one for experiments. Each is optional."""

    @hookspec
    def gpurun_models(self) -> Iterable[Component] | None:
        """Components whose `build(options, data: DataInfo)` returns a torch.nn.Module.

        A further parameter called `context` gets a Context.
        """

    @hookspec
    def gpurun_datasets(self) -> Iterable[Component] | None:
        """Components whose `build(options, context: Context)` returns Data."""

    @hookspec
    def gpurun_losses(self) -> Iterable[Component] | None:
        """Components whose `build(options, data: DataInfo)` returns `loss(output, target)`."""

    @hookspec
    def gpurun_metrics(self) -> Iterable[Component] | None:
        """Components whose `build(options, data: DataInfo)` returns `metric(outputs, targets)`."""

    @hookspec
    def gpurun_optimizers(self) -> Iterable[Component] | None:
        """Components whose `build(options, parameters)` returns a torch.optim.Optimizer.

        A further parameter called `model` gets the model.
        """

    @hookspec
    def gpurun_schedulers(self) -> Iterable[Component] | None:
        """Components whose `build(options, plan)` returns `rate(step, base)`.

        `plan` has `total_steps` and `steps_per_epoch`. `step` counts from 0, and `base` is a
        parameter group's own learning rate.
        """

    @hookspec
    def gpurun_callbacks(self) -> Iterable[Component] | None:
        """Components whose `build(options)` returns a Callback."""

    @hookspec
    def gpurun_backends(self) -> Iterable[Component] | None:
        """Components whose `build(options)` returns a Backend."""

    @hookspec
    def gpurun_trackers(self) -> Iterable[Component] | None:
        """Components whose `build(options)` returns a Tracker."""

    @hookspec
    def gpurun_executors(self) -> Iterable[Component] | None:
        """Components whose `build(options)` returns an Executor."""

    @hookspec
    def gpurun_experiments(self) -> Iterable[Path] | None:
        """The absolute paths of experiment files. Each is known by its stem."""
