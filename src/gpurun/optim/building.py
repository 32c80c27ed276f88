"""Builds the optimizers, each for its own parameters, and their schedules."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from gpurun.components import core_parts
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part, dump
from gpurun.config.source import is_within
from gpurun.contract.errors import InputError, suggest
from gpurun.data.batch_source import BatchSource
from gpurun.model.functions import make_function
from gpurun.model.ties import tied_views
from gpurun.optim import optimizers, schedules
from gpurun.optim.named_optimizers import DEFAULT, Optimizers
from gpurun.optim.schedules import Groups, Plan, Schedule, WarmUp
from gpurun.optim.torch_optimizers import Adapted
from gpurun.optim.torch_schedulers import Replayed
from gpurun.runtime import randomness


def make_optimizers(
    experiment: Experiment,
    model: nn.Module,
    trained: Mapping[str, Tensor],
    fused: bool,
    schedule_for: Callable[[Groups], Schedule] | None,
) -> Optimizers:
    owners, made = _owners(model, list(experiment.optimizers)), {}
    for owner, part in {DEFAULT: experiment.optimizer, **experiment.optimizers}.items():
        own = {name: p for name, p in model.named_parameters() if owners[name] == owner}
        if own or not experiment.optimizers:
            key = "optimizer" if owner == DEFAULT else f"optimizers.{owner}"
            trainable = {name: parameter for name, parameter in own.items() if name in trained}
            made[owner] = _optimizer(key, part, model, own, trainable, fused)
            if schedule_for:
                made[owner].set_schedule(schedule_for(made[owner].groups))
    return Optimizers(made, owners)


def _owners(model: nn.Module, named: list[str]) -> dict[str, str]:
    """Each parameter's optimizer. A tied one goes by any of its names."""
    every = dict(model.named_parameters(remove_duplicate=False))
    claimed: dict[int, str] = {}
    for owner in named:
        if not (own := [name for name in every if is_within(name, owner)]):
            holders = {name.rsplit(".", n)[0] for name in every for n in range(name.count(".") + 1)}
            near = {each for each in holders if each.count(".") <= owner.count(".")}
            raise InputError(
                f"the model has no such submodule with parameters. {suggest(owner, near)}",
                key=f"optimizers.{owner}",
            )
        for name in own:
            if (other := claimed.setdefault(id(every[name]), owner)) != owner:
                raise InputError(
                    f"{name} belongs to optimizers.{other} too, and a "
                    "parameter can have only one optimizer",
                    key=f"optimizers.{owner}",
                )
    return {name: claimed.get(id(parameter), DEFAULT) for name, parameter in every.items()}


def _optimizer(
    key: str,
    part: Part,
    model: nn.Module,
    owned: Mapping[str, Tensor],
    trainable: Mapping[str, Tensor],
    fused: bool,
) -> optimizers.Optimizer:
    own = set(map(id, owned.values()))
    if part.core_name:
        sparse = (m for m in model.modules() if getattr(m, "sparse", False) is True)
        if any(id(parameter) in own for module in sparse for parameter in module.parameters()):
            raise InputError(
                f"{part.name} takes no sparse gradients. Drop sparse=True from the "
                'model, or name "torch.optim:SGD" or "torch.optim:SparseAdam".',
                key=key,
            )
        has_ties = bool(tied_views(model))
        built_in = optimizers.functional(trainable, part.options, fused and not has_ties)
        built_in.has_ties = has_ties
        return built_in
    # torch refuses an empty list, and skips what is frozen.
    optimizer = part.build(list((trainable or owned).values()), model=model)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"{part.name} gave {optimizer!r:.60}, not an Optimizer", key=key)
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if held - own:
        is_a_copy = held - set(map(id, model.parameters()))
        whose = "another copy of the model" if is_a_copy else "another optimizer"
        raise InputError(
            f"{part.name} holds parameters of {whose}. "
            "Build it from the parameters that it is given.",
            key=key,
        )
    return Adapted(trainable, optimizer)


def unused_keys(experiment: Experiment) -> list[str]:
    """Those that [optimizer] sets, and that no table under [optimizers] has taken over."""
    part, others = experiment.optimizer, experiment.optimizers.values()
    usual = dump(part.component.options()) if part.core_name else {}
    return [
        key
        for key, value in part.arguments.items()
        if value != usual.get(key) and all(each.arguments.get(key) != value for each in others)
    ]


def is_plateau(experiment: Experiment) -> bool:
    """By its name, since that is all there is to go by before the scheduler is made."""
    part = experiment.scheduler
    return part is not None and "plateau" in part.name.rpartition(":")[2].lower()


def counts_epochs(experiment: Experiment) -> bool:
    """Whether the schedule would stand still on data with no end."""
    if not (part := experiment.scheduler) or is_plateau(experiment):
        return False
    if part.code:
        return experiment.scheduling.interval != "step"
    return isinstance(part.options, core_parts.StepDecay) and not part.options.every_steps


def to_count_steps(experiment: Experiment) -> str:
    is_code = experiment.scheduler and experiment.scheduler.code
    return 'set scheduler.interval = "step"' if is_code else "set scheduler.every_steps"


def schedule_maker(
    experiment: Experiment, source: BatchSource, total_steps: int
) -> Callable[[Groups], Schedule] | None:
    """Gives the schedule for an optimizer's groups."""
    if not (part := experiment.scheduler):
        return None
    steps = experiment.scheduling.warmup_steps or 0
    plan = Plan(total_steps=total_steps, steps_per_epoch=source.steps_per_epoch or total_steps)
    if not part.code:
        schedule = _schedule(part, experiment, source, plan, steps)
        return lambda groups: schedule
    by_step = experiment.scheduling.interval == "step"
    has_own = "warmup_steps" in part.code.keywords(positional=1, plan=plan, warmup_steps=steps)
    offered = {"warmup_steps": steps} if experiment.scheduling.warmup_steps is not None else {}
    return partial(
        Replayed,
        lambda optimizer: part.build(optimizer, {"plan": plan, **offered}),
        calls_before=(lambda step: step) if by_step else source.epochs_after,
        warm_up=WarmUp(0 if has_own else steps),
        scores=[],
    )


def _schedule(
    part: Part, experiment: Experiment, source: BatchSource, plan: Plan, steps: int
) -> Schedule:
    warm_up = WarmUp(steps, delays=part.core_name in ("cosine", "linear"))
    if warm_up.delays:
        plan = Plan(
            total_steps=max(1, plan.total_steps - steps), steps_per_epoch=plan.steps_per_epoch
        )
    with randomness.seeded(randomness.derive(experiment.seed, "scheduler")):
        rate = make_function("scheduler", part, plan, torch.zeros(()))

    def by_real_epochs(step: int, base: float) -> float:
        return float(rate(source.epochs_after(step) * plan.steps_per_epoch, base))

    def checked(step: int, base: float) -> float:
        value = rate(step, base)
        if not (hasattr(value, "__float__") and 0 <= float(value) < math.inf):
            raise InputError(
                f"{part.name} gave the rate {value!r:.60} for step {step}", key="scheduler"
            )
        return float(value)

    if not part.core_name:
        checked(0, 1.0)
        return Schedule(rate=warm_up.around(checked))
    plateau = rate if isinstance(rate, schedules.Plateau) else None
    cycle = rate if isinstance(rate, schedules.OneCycle) and rate.options.cycle_momentum else None
    return Schedule(
        rate=warm_up.around(by_real_epochs if counts_epochs(experiment) else rate),
        momentum=cycle.momentum if cycle else None,
        plateau=plateau,
        is_same_for_all_seeds=not plateau,
    )
