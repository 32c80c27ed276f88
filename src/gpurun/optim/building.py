"""Builds the optimizers, each for its own parameters, and their schedules."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from gpurun.components import core_parts
from gpurun.config.experiment import Experiment
from gpurun.config.layers import is_within
from gpurun.config.parts import Part, dump
from gpurun.contract.errors import InputError, suggest
from gpurun.data.batch_source import BatchSource
from gpurun.model.functions import make_function
from gpurun.model.ties import tied_views
from gpurun.optim import optimizers, schedules
from gpurun.optim.named_optimizers import DEFAULT, Optimizers
from gpurun.optim.schedules import Groups, Plan, Rate, Schedule, WarmUp
from gpurun.optim.torch_optimizers import Adapted
from gpurun.optim.torch_schedulers import Replayed
from gpurun.runtime import randomness

ScheduleMaker = Callable[[Groups], Schedule]
"""Gives the schedule for an optimizer's groups."""


def make_optimizers(
    experiment: Experiment,
    model: nn.Module,
    trained: Mapping[str, Tensor],
    fused: bool,
    schedule_for: ScheduleMaker | None,
) -> Optimizers:
    """Builds [optimizer] and each table under [optimizers], with their schedules."""
    name_by_parameter = _assign_parameters(model, list(experiment.optimizers))
    by_name = {}
    for name, part in {DEFAULT: experiment.optimizer, **experiment.optimizers}.items():
        assigned = {
            path: parameter
            for path, parameter in model.named_parameters()
            if name_by_parameter[path] == name
        }
        if experiment.optimizers and not assigned:
            continue
        trainable = {path: parameter for path, parameter in assigned.items() if path in trained}
        key = "optimizer" if name == DEFAULT else f"optimizers.{name}"
        optimizer: optimizers.Optimizer
        if part.core_name:
            _check_no_sparse_gradients(key, part, model, assigned)
            optimizer = _built_in_optimizer(part, model, trainable, fused)
        else:
            optimizer = _torch_optimizer(key, part, model, assigned=assigned, trainable=trainable)
        if schedule_for:
            optimizer.set_schedule(schedule_for(optimizer.groups))
        by_name[name] = optimizer
    return Optimizers(by_name, name_by_parameter)


def _assign_parameters(model: nn.Module, submodules: list[str]) -> dict[str, str]:
    """Returns the name of each parameter's optimizer. A tied one goes by any of its names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    submodule_by_id: dict[int, str] = {}
    for submodule in submodules:
        key = f"optimizers.{submodule}"
        paths = [path for path in parameters if is_within(path, submodule)]
        if not paths:
            hint = suggest(submodule, _prefixes(parameters, most_parts=submodule.count(".") + 1))
            raise InputError(f"the model has no such submodule with parameters. {hint}", key=key)
        for path in paths:
            earlier = submodule_by_id.setdefault(id(parameters[path]), submodule)
            if earlier != submodule:
                raise InputError(
                    f"{path} belongs to optimizers.{earlier} too, and a "
                    "parameter can have only one optimizer",
                    key=key,
                )
    return {
        path: submodule_by_id.get(id(parameter), DEFAULT) for path, parameter in parameters.items()
    }


def _prefixes(paths: Iterable[str], most_parts: int) -> set[str]:
    """Returns the beginnings of dotted paths: "a" and "a.b" for "a.b.c", with at most two parts."""
    prefixes = set()
    for path in paths:
        parts = path.split(".")
        for length in range(1, most_parts + 1):
            prefixes.add(".".join(parts[:length]))
    return prefixes


def _check_no_sparse_gradients(
    key: str, part: Part, model: nn.Module, assigned: Mapping[str, Tensor]
) -> None:
    assigned_ids = set(map(id, assigned.values()))
    for module in model.modules():
        is_sparse = getattr(module, "sparse", False) is True
        if is_sparse and any(id(parameter) in assigned_ids for parameter in module.parameters()):
            raise InputError(
                f"{part.name} takes no sparse gradients. Drop sparse=True from the "
                'model, or name "torch.optim:SGD" or "torch.optim:SparseAdam".',
                key=key,
            )


def _built_in_optimizer(
    part: Part, model: nn.Module, trainable: Mapping[str, Tensor], fused: bool
) -> optimizers.Functional:
    has_ties = bool(tied_views(model))
    optimizer = optimizers.functional(trainable, part.options, fused=fused and not has_ties)
    optimizer.has_ties = has_ties
    return optimizer


def _torch_optimizer(
    key: str,
    part: Part,
    model: nn.Module,
    *,
    assigned: Mapping[str, Tensor],
    trainable: Mapping[str, Tensor],
) -> Adapted:
    """Builds the user's or a plugin's optimizer, and checks which parameters it holds."""
    # torch refuses an empty list, and skips what is frozen.
    given = trainable or assigned
    optimizer = part.build(list(given.values()), model=model)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"{part.name} gave {optimizer!r:.60}, not an Optimizer", key=key)
    held_ids: set[int] = set()
    for group in optimizer.param_groups:
        held_ids.update(map(id, group["params"]))
    if held_ids.issubset(map(id, assigned.values())):
        return Adapted(trainable, optimizer)
    if held_ids.issubset(map(id, model.parameters())):
        whose = "another optimizer"
    else:
        whose = "another copy of the model"
    raise InputError(
        f"{part.name} holds parameters of {whose}. Build it from the parameters that it is given.",
        key=key,
    )


def unused_keys(experiment: Experiment) -> list[str]:
    """Returns the keys that [optimizer] sets, and no table under [optimizers] has taken over."""
    part = experiment.optimizer
    defaults = {}
    if part.core_name:
        defaults = dump(part.component.options())
    others = experiment.optimizers.values()
    unused = []
    for key, value in part.arguments.items():
        is_taken_over = any(other.arguments.get(key) == value for other in others)
        if value != defaults.get(key) and not is_taken_over:
            unused.append(key)
    return unused


def is_plateau(experiment: Experiment) -> bool:
    """Whether the scheduler waits for a metric to stall.

    It goes by the name, since that is all there is before the scheduler is made.
    """
    part = experiment.scheduler
    return part is not None and "plateau" in part.name.rpartition(":")[2].lower()


def counts_epochs(experiment: Experiment) -> bool:
    """Whether the schedule counts epochs, and so would stand still on data with no end."""
    part = experiment.scheduler
    if not part or is_plateau(experiment):
        return False
    if part.code:
        return experiment.scheduling.interval != "step"
    return isinstance(part.options, core_parts.StepDecay) and not part.options.every_steps


def to_count_steps(experiment: Experiment) -> str:
    """Returns the advice that makes a schedule count steps, in place of epochs."""
    if experiment.scheduler and experiment.scheduler.code:
        return 'set scheduler.interval = "step"'
    return "set scheduler.every_steps"


def schedule_maker(
    experiment: Experiment, source: BatchSource, total_steps: int
) -> ScheduleMaker | None:
    """Returns what gives each optimizer its schedule, or None if there is no scheduler."""
    part = experiment.scheduler
    if not part:
        return None
    plan = Plan(total_steps=total_steps, steps_per_epoch=source.steps_per_epoch or total_steps)
    if part.code:
        return _torch_schedule_maker(part, experiment, source, plan)
    schedule = _component_schedule(part, experiment, source, plan)
    return lambda groups: schedule


def _torch_schedule_maker(
    part: Part, experiment: Experiment, source: BatchSource, plan: Plan
) -> ScheduleMaker:
    """Returns the maker for a scheduler that is named as code. Each optimizer gets its own."""
    assert part.code
    scheduling = experiment.scheduling
    warmup_steps = scheduling.warmup_steps or 0
    offered: dict[str, object] = {"plan": plan}
    if scheduling.warmup_steps is not None:
        offered["warmup_steps"] = warmup_steps
    taken = part.code.keywords(positional=1, plan=plan, warmup_steps=warmup_steps)
    if "warmup_steps" in taken:
        # The scheduler warms up by itself.
        warmup_steps = 0

    def calls_before(step: int) -> int:
        if scheduling.interval == "step":
            return step
        return source.epochs_after(step)

    return partial(
        Replayed,
        lambda optimizer: part.build(optimizer, dict(offered)),
        calls_before=calls_before,
        warm_up=WarmUp(warmup_steps),
        scores=[],
    )


def _component_schedule(
    part: Part, experiment: Experiment, source: BatchSource, plan: Plan
) -> Schedule:
    """Builds the schedule of a built-in or a plugin's scheduler. All optimizers share it."""
    warmup_steps = experiment.scheduling.warmup_steps or 0
    warm_up = WarmUp(warmup_steps, delays=part.core_name in ("cosine", "linear"))
    if warm_up.delays:
        steps_left = max(1, plan.total_steps - warmup_steps)
        plan = Plan(total_steps=steps_left, steps_per_epoch=plan.steps_per_epoch)
    with randomness.seeded(randomness.derive(experiment.seed, "scheduler")):
        rate = make_function("scheduler", part, plan, torch.zeros(()))
    if not part.core_name:
        return Schedule(rate=warm_up.around(_checked(rate, part.name)))

    plateau = None
    if isinstance(rate, schedules.Plateau):
        plateau = rate
    momentum = None
    if isinstance(rate, schedules.OneCycle) and rate.options.cycle_momentum:
        momentum = rate.momentum
    if counts_epochs(experiment):
        rate = _by_real_epochs(rate, source, plan)
    return Schedule(
        rate=warm_up.around(rate),
        momentum=momentum,
        plateau=plateau,
        is_same_for_all_seeds=not plateau,
    )


def _by_real_epochs(rate: Rate, source: BatchSource, plan: Plan) -> Rate:
    """Makes a rate follow the epochs as they end, since they may differ in length."""

    def by_epochs(step: int, base: float) -> float:
        return float(rate(source.epochs_after(step) * plan.steps_per_epoch, base))

    return by_epochs


def _checked(rate: Rate, scheduler_name: str) -> Rate:
    """Makes a plugin's rate refuse all but a finite number from 0 up, and tries it once."""

    def checked(step: int, base: float) -> float:
        value = rate(step, base)
        if not (hasattr(value, "__float__") and 0 <= float(value) < math.inf):
            raise InputError(
                f"{scheduler_name} gave the rate {value!r:.60} for step {step}", key="scheduler"
            )
        return float(value)

    checked(0, 1.0)
    return checked
