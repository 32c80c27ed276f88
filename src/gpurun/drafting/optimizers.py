"""Finds a script's optimizer, its scheduler, and how it clips the gradients."""

import ast
import inspect
import itertools
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gpurun.components import core_parts
from gpurun.config.layers import Table
from gpurun.drafting import later_steps
from gpurun.drafting.draft import Unknown
from gpurun.drafting.loops import Loop
from gpurun.drafting.names import Names, construction_options, literal, options_of
from gpurun.drafting.repeated_code import RepeatedCode
from gpurun.drafting.watching import Watcher
from gpurun.usercode.libraries import installed_name

_BUILT_INS: dict[type, tuple[str, type[core_parts.Optimizer]]] = {
    torch.optim.SGD: ("sgd", core_parts.Sgd),
    torch.optim.Adam: ("adam", core_parts.Adam),
    torch.optim.AdamW: ("adamw", core_parts.AdamW),
}
# The parameters, and the keys that only choose a kernel.
_NOT_OPTIONS = ("params", "foreach", "fused", "capturable")
_FUNCTION_WANTED = "Name a function that takes the parameters and `model`, and returns it."
_SCHEDULER_WANTED = "Name a scheduler, or a function that takes the optimizer and returns one."


def optimizer(watcher: Watcher, names: Names) -> Table:
    """Returns the table of the optimizer that took the first step."""
    update = watcher.updates[0]
    used = update.optimizer
    assert used
    group = watcher.first_groups[used]
    if len(used.param_groups) > 1:
        raise Unknown(f"the script's optimizer has several groups. {_FUNCTION_WANTED}")
    is_the_only_one = all(each.optimizer is used for each in watcher.updates)
    if is_the_only_one and set(map(id, update.gradients)) - set(map(id, group["params"])):
        raise Unknown(f"the script's optimizer holds only some of the weights. {_FUNCTION_WANTED}")
    kind = type(used)
    accepted = inspect.signature(kind).parameters.keys() - set(_NOT_OPTIONS)
    options = options_of(kind, {key: value for key, value in group.items() if key in accepted})
    name = installed_name(kind) or names.of(kind)
    if options is None or not name:
        raise Unknown(f"a file cannot hold the options of {kind.__name__}. {_FUNCTION_WANTED}")
    if literal(group.get("lr")) is not None:
        options = {"lr": literal(group["lr"])} | options
    if kind in _BUILT_INS and options.keys() <= _BUILT_INS[kind][1].model_fields.keys():
        name = _BUILT_INS[kind][0]
    return {"name": name, **options}


def scheduler(
    watcher: Watcher, names: Names, code: RepeatedCode, batch_loop: Loop | None
) -> Table | None:
    """Returns the scheduler's table, or None if the learning rate is constant."""
    place = later_steps.learning_rate_by_hand(code)
    if place:
        raise Unknown(f"the script sets the rate in its loop, at {place}. {_SCHEDULER_WANTED}")
    used = watcher.updates[0].optimizer
    own = [each for each in watcher.schedulers if getattr(each, "optimizer", None) is used]
    if not own:
        return None
    made = own[-1]
    kind = type(made)
    name = installed_name(kind) or names.of(kind)
    options = construction_options(watcher.constructions[id(made)], skipped=1)
    if len(own) > 1 or options is None or not name:
        raise Unknown(f"a file cannot hold the options of {kind.__name__}. {_SCHEDULER_WANTED}")
    if isinstance(made, ReduceLROnPlateau):
        settings = "".join(f", {key} = {value!r}".lower() for key, value in options.items())
        metric = "validation_accuracy" if made.mode == "max" else "validation_loss"
        raise Unknown(
            "the first steps do not show what ReduceLROnPlateau follows. It may be "
            f"{{name = '{name}'{settings}, metric = '{metric}'}}"
        )
    if _is_stepped_with_each_update(watcher, made, code, batch_loop):
        options["interval"] = "step"
    return {"name": name, **options}


def _is_stepped_with_each_update(
    watcher: Watcher, made: Any, code: RepeatedCode, batch_loop: Loop | None
) -> bool:
    """Tells a scheduler that is stepped after each update from one stepped after each epoch."""
    position = watcher.schedulers.index(made)
    counts = [update.scheduler_steps[position] for update in watcher.updates]
    calls = [site for site in code.sites if isinstance(site.node, ast.Call)]
    sites = [site for site in calls if site.scope.value_of(site.node.func) == made.step]
    is_plain = not any(site.is_occasional or site.node.args or site.node.keywords for site in sites)
    if is_plain and len(sites) < 2 and counts[0] == 0:
        is_in_batch_loop = any(site.loop is batch_loop for site in sites)
        goes_up = all(after == before + 1 for before, after in itertools.pairwise(counts))
        if sites and not is_in_batch_loop:
            return False
        if goes_up and len(counts) > 1:
            return True
    raise Unknown(
        f"the script does not simply step its {type(made).__name__} after each epoch or each "
        f"update. {_SCHEDULER_WANTED} For a constant rate, delete this line."
    )


def clip_norm(watcher: Watcher) -> float | None:
    """Returns the norm that all gradients are clipped to. The first steps may never reach it."""
    advice = "gpurun clips by the norm of all gradients: give that, or name a train.step_function."
    update = watcher.updates[0]
    if any(weight._backward_hooks for weight in update.gradients):
        raise Unknown(f"the script has a hook on a weight's gradient. {advice}")
    if not update.clipping:
        return None
    norm = float(update.clipping["max_norm"])
    clippings = [each.clipping for each in watcher.updates]
    is_constant = all(each and float(each["max_norm"]) == norm for each in clippings)
    is_of_all = set(map(id, update.clipping["parameters"])) >= set(map(id, update.gradients))
    if not (is_constant and is_of_all and float(update.clipping["norm_type"]) == 2):
        raise Unknown(f"the script clips in a way of its own. {advice}")
    return norm if literal(norm) else None
