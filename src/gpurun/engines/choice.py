"""Picks the engine. `auto` takes only what is known to compute the same as eager."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpurun.callbacks.dispatch import Named
from gpurun.config.settings import Train
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note, remark
from gpurun.data.batch_source import BatchSource
from gpurun.devices.active import ActiveDevice
from gpurun.engines import Declined, Fixable
from gpurun.engines.dense import Dense
from gpurun.engines.eager import Compiled, Eager
from gpurun.engines.engine import Engine
from gpurun.engines.graph import Graph
from gpurun.engines.stacked import Stacked
from gpurun.engines.static_models import check_static
from gpurun.engines.supported import check_supported
from gpurun.optim.learner import Learner
from gpurun.optim.torch_schedulers import Replayed

# Above this, one model's products already fill the cores, and a stack leaves the cache.
MAX_STACKED_PARAMETERS = 100_000
# Importing Dynamo and tracing take seconds, and a replay saves milliseconds.
STEPS_THAT_REPAY_DYNAMO = 1_000


@dataclass(frozen=True, kw_only=True)
class Job:
    """What an engine is chosen for."""

    settings: Train
    learner: Learner
    batch_source: BatchSource
    device: ActiveDevice
    steps: int
    """The length of the whole run, so that a resume chooses alike."""
    seeds: int
    """How many seeds may train together, this one included."""
    writers: Sequence[Named]
    """The callbacks that may change the model or the optimizer."""


def choose(wanted: str, job: Job) -> Engine:
    """Builds the engine that is wanted or, for "auto", the fastest that takes the job."""
    if wanted == "auto":
        return _build_fastest(job)
    offered = ("eager", *job.device.backend.engines)
    if wanted not in offered:
        raise InputError(
            f"the {job.device.backend_name} backend has no engine {wanted!r}. "
            f"Choose from: auto, {', '.join(offered)}.",
            key="train.engine",
        )
    try:
        return _build(wanted, job, is_named=True)
    except Declined as reason:
        raise InputError(
            f'{wanted} cannot run this: {reason}. "auto" picks one that can.',
            key="train.engine",
        ) from None


def _build_fastest(job: Job) -> Engine:
    """Builds the first fast engine that takes the job. Otherwise it builds eager, and says why."""
    message = None
    is_fixable = False
    for name in _candidates(job):
        try:
            return _build(name, job, is_named=False)
        except Declined as reason:
            message = f"The engine is eager, not {name}: {reason}."
            is_fixable = isinstance(reason, Fixable)
    engine = Eager(job.learner, job.batch_source)
    if message and is_fixable:
        note(message)
    elif message:
        remark(message)
    return engine


def _candidates(job: Job) -> list[str]:
    """Returns the engines that "auto" tries, in order."""
    offered = job.device.backend.engines
    candidates = [name for name in offered if name in ("dense", "graph")]
    size = sum(parameter.numel() for parameter in job.learner.parameters.values())
    if job.seeds > 1 and size <= MAX_STACKED_PARAMETERS and "stacked" in offered:
        candidates.insert(0, "stacked")
    return candidates


def _build(name: str, job: Job, is_named: bool) -> Engine:
    """Builds one engine, or raises Declined. `is_named` says that the user has asked for it."""
    learner = job.learner
    if name == "eager":
        return Eager(learner, job.batch_source)
    if name == "compile":
        return Compiled(learner, job.batch_source)
    check_supported(name, job.settings, learner, job.batch_source)
    if name == "graph":
        return _build_graph(job, is_named)
    if job.writers and not is_named:
        # So that the callback is named only where nothing else stands in the way.
        Dense(learner, job.batch_source)
    change = _change_between_steps(job)
    if change:
        raise change
    if name == "dense":
        return Dense(learner, job.batch_source)
    return Stacked(learner, job.batch_source)


def _build_graph(job: Job, is_named: bool) -> Graph:
    """Builds a graph, with Dynamo's guards unless reading the code shows that it needs none."""
    change = _change_between_steps(job)
    doubt = _doubt_about_the_step(job.learner) or change
    if doubt and not is_named and job.steps < STEPS_THAT_REPAY_DYNAMO:
        raise type(doubt)(
            f"{doubt}, and a run of under {STEPS_THAT_REPAY_DYNAMO:,} steps is too short to trace"
        )
    graph = Graph(job.learner, job.batch_source, job.device, keeps_grads=bool(change))
    if not doubt:
        return graph
    try:
        graph.add_guards()
    except Declined as reason:
        # Whoever names the engine vouches for the model and the loss.
        if change or not is_named:
            raise
        note(f"The graph is not guarded: {reason}. A replay runs none of your Python.")
    return graph


def _doubt_about_the_step(learner: Learner) -> Declined | None:
    """Says why reading the code does not show that the step is always the same."""
    try:
        check_static(learner.model)
    except Declined as reason:
        return reason
    if not learner.objective.built_in:
        return Declined("the loss is not a built-in one")
    return None


def _change_between_steps(job: Job) -> Declined | None:
    """Says what may change the model or the optimizer between two steps."""
    for optimizer in job.learner.optimizers.scheduled:
        schedule = optimizer.schedule
        if isinstance(schedule, Replayed) and not _is_from_torch(schedule.scheduler):
            return Declined("the scheduler is not one of torch's, and may change the model")
    if not job.writers:
        return None
    reason = f"the callback {job.writers[0].name} does not set reads_only = True"
    if all(writer.is_users for writer in job.writers):
        return Fixable(reason)
    return Declined(reason)


def _is_from_torch(scheduler: object) -> bool:
    """Whether torch defines this scheduler, and all that it chains."""
    chained = getattr(scheduler, "_schedulers", ())
    return scheduler.__module__.startswith("torch.") and all(map(_is_from_torch, chained))
