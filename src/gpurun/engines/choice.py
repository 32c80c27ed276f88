"""Picks the engine. `auto` takes only what is known to compute the same as eager."""

from collections.abc import Callable, Sequence

from gpurun.contract.errors import InputError
from gpurun.devices.active import ActiveDevice
from gpurun.engines import Declined, Mendable
from gpurun.engines.dense import Dense
from gpurun.engines.eager import Compiled, Eager
from gpurun.engines.graph import Graph
from gpurun.engines.stacked import Stacked
from gpurun.engines.static import check_static
from gpurun.training.batch_source import BatchSource
from gpurun.training.callbacks import Named
from gpurun.training.learner import Learner
from gpurun.training.torch_schedulers import Replayed
from gpurun.training.training import Engine

# Above this, one model's products already fill the cores, and a stack leaves the cache.
MAX_STACKED_PARAMETERS = 100_000


def choose(
    wanted: str,
    learner: Learner,
    batch_source: BatchSource,
    device: ActiveDevice,
    seeds: int,
    writers: Sequence[Named],
    remark: Callable[[str], None],
) -> Engine:
    """`seeds` counts those that may train together, this one included.

    `writers` are the callbacks that may change the model or the optimizer. `remark` is told why
    the engine is eager, where the user could not easily change that.
    """

    def build(name: str) -> Engine:
        if name in ("eager", "compile"):
            return (Eager if name == "eager" else Compiled)(learner, batch_source)
        if not batch_source.is_regular:
            raise Declined("the batches come whole, from a stream or by your own sampler")
        if len(learner.optimizers.by_name) > 1:
            raise Declined("there are several optimizers")
        if learner.carried:
            raise Declined("the objective carries a state")
        if learner.objective.takes_rows:
            raise Declined("the objective takes the rows' numbers")
        schedule = learner.optimizer.schedule
        if isinstance(schedule, Replayed) and not _is_torchs(schedule.scheduler):
            raise Declined("the scheduler is not one of torch's, and may change the model")
        if writers:
            if name != "graph" and wanted == "auto":
                # So that the callback is named only where nothing else stands in the way.
                Dense(learner, batch_source)
            kind = Mendable if all(each.is_users for each in writers) else Declined
            raise kind(f"the callback {writers[0].name} does not set reads_only = True")
        if name == "graph":
            return Graph(learner, batch_source, device)
        return (Dense if name == "dense" else Stacked)(learner, batch_source)

    supported = ("eager", *device.backend.engines)
    if wanted != "auto":
        if wanted not in supported:
            raise InputError(
                f"train.engine: the {device.backend_name} backend has no engine {wanted!r}. "
                f"Choose from: auto, {', '.join(supported)}."
            )
        try:
            return build(wanted)
        except Declined as reason:
            raise InputError(
                f'train.engine: {wanted} cannot run this: {reason}. "auto" picks one that can.'
            ) from None
    candidates = [name for name in supported if name in ("dense", "graph")]
    small = sum(p.numel() for p in learner.parameters.values()) <= MAX_STACKED_PARAMETERS
    if seeds > 1 and small and "stacked" in supported:
        candidates.insert(0, "stacked")
    why, is_mendable = None, False
    for name in candidates:
        try:
            if name == "graph":
                check_static(learner.model)
                if not learner.objective.built_in:
                    raise Declined("the loss is not a built-in one")
            return build(name)
        except Declined as reason:
            why = f"The engine is eager, not {name}: {reason}."
            is_mendable = isinstance(reason, Mendable)
    engine = build("eager")
    if why:
        (engine.notes.append if is_mendable else remark)(why)
    return engine


def _is_torchs(scheduler: object) -> bool:
    chained = getattr(scheduler, "_schedulers", ())
    return scheduler.__module__.startswith("torch.") and all(map(_is_torchs, chained))
