"""Picks the engine. `auto` takes only what is known to compute the same as eager."""

from collections.abc import Callable

from gpurun.contract.errors import InputError
from gpurun.engines import Declined
from gpurun.engines.dense import Dense
from gpurun.engines.eager import Compiled, Eager
from gpurun.engines.graph import Graph
from gpurun.engines.stacked import Stacked
from gpurun.engines.static import check_static
from gpurun.training.feed import Feed
from gpurun.training.learner import Learner
from gpurun.training.loop import Engine
from gpurun.training.placement import Placement

# Above this, one model's products already fill the cores, and a stack leaves the cache.
MAX_STACKED_PARAMETERS = 100_000

_ENGINES: dict[str, Callable[[Learner, Feed], Engine]] = {
    "eager": Eager,
    "compile": Compiled,
    "dense": Dense,
    "stacked": Stacked,
}


def choose(wanted: str, learner: Learner, feed: Feed, placement: Placement, seeds: int) -> Engine:
    """`seeds` counts those that may train together, this one included."""
    supported = ("eager", *placement.backend.engines)
    if wanted != "auto":
        if wanted not in supported:
            raise InputError(
                f"train.engine: the {placement.backend_name} backend has no engine {wanted!r}. "
                f"Choose from: auto, {', '.join(supported)}."
            )
        try:
            return _build(wanted, learner, feed, placement)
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
            return _build(name, learner, feed, placement)
        except Declined as reason:
            notes = [f"The engine is eager, not {name}: {reason}."]
    engine = Eager(learner, feed)
    engine.notes += notes
    return engine


def _build(name: str, learner: Learner, feed: Feed, placement: Placement) -> Engine:
    if name == "graph":
        return Graph(learner, feed, placement)
    return _ENGINES[name](learner, feed)
