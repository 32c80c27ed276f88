"""Picks the engine. `auto` takes only what is known to compute the same as eager."""

from collections.abc import Sequence

from gpurun.contract.errors import InputError
from gpurun.devices.active import ActiveDevice
from gpurun.engines import Declined
from gpurun.engines.dense import Dense
from gpurun.engines.eager import Compiled, Eager
from gpurun.engines.graph import Graph
from gpurun.engines.stacked import Stacked
from gpurun.engines.static import check_static
from gpurun.training.batch_source import BatchSource
from gpurun.training.learner import Learner
from gpurun.training.training import Engine

# Above this, one model's products already fill the cores, and a stack leaves the cache.
MAX_STACKED_PARAMETERS = 100_000


def choose(
    wanted: str,
    learner: Learner,
    batch_source: BatchSource,
    device: ActiveDevice,
    seeds: int,
    writers: Sequence[str],
) -> Engine:
    """`seeds` counts those that may train together, this one included.

    `writers` names the callbacks that may change the model or the optimizer.
    """

    def build(name: str) -> Engine:
        if name in ("eager", "compile"):
            return (Eager if name == "eager" else Compiled)(learner, batch_source)
        if writers:
            raise Declined(f"the callback {writers[0]} does not set reads_only = True")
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
    notes = []
    for name in candidates:
        try:
            if name == "graph":
                check_static(learner.model)
                if not learner.objective.built_in:
                    raise Declined("the loss is not a built-in one")
            return build(name)
        except Declined as reason:
            notes = [f"The engine is eager, not {name}: {reason}."]
    engine = build("eager")
    engine.notes += notes
    return engine
