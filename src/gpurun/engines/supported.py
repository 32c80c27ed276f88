"""Lists what each fast engine supports. It declines a run that uses anything else.

A run uses a key when it sets it away from its default. The keys are the fields of `Train`, of a
built-in optimizer's options, of `Objective` and of `Loss`. So a new field sends the runs that set
it to the eager engine, until it is listed here: in `OUTSIDE_THE_STEP` if no engine sees it, or else
for each engine that has been shown to agree with eager. "key=value" supports only that value.

What depends on the model's code or on the batches is checked by each engine as it is built.
"""

import dataclasses
from typing import Any

from gpurun.config.settings import Train
from gpurun.contract.component import Options
from gpurun.data.batch_source import BatchSource
from gpurun.engines import Declined
from gpurun.optim.learner import Learner
from gpurun.optim.optimizers import Functional

# What a run can use besides keys.
CUSTOM_LOSS = "a loss or an objective that is not built in"
IRREGULAR_BATCHES = "whole batches, a stream or a custom sampler"
SEVERAL_OPTIMIZERS = "several optimizers"
SEVERAL_RANKS = "several ranks"

OUTSIDE_THE_STEP = {
    # The loop handles these,
    "train.epochs",
    "train.steps",
    "train.early_stop",
    "train.log_every_steps",
    "train.evaluate_every_epochs",
    "train.evaluate_every_steps",
    "train.evaluate_batches",
    "train.checkpoint_every_seconds",
    # the batch source these,
    "train.batch_size",
    "train.drop_last",
    "train.shuffle",
    "train.workers",
    "train.worker_timeout_seconds",
    "train.cache",
    # and the set-up these.
    "train.validation",
    "train.folds",
    "train.outputs",
    "train.class_axis",
    "train.engine",
}

_STACKED = {
    "train.precision=tf32",
    "train.precision=fp64",
    # Only where a step has one batch all the same, which `recognise` checks.
    "train.accumulate",
    "objective.task",
    "objective.loss",
    "objective.counter",
    "objective.class_axis",
    "objective.flattens_labels",
    "loss.name=cross-entropy",
    "loss.name=nll",
    "loss.name=bce-with-logits",
    "loss.name=mse",
    "loss.name=mae",
    "loss.label_smoothing",
    "optimizer.lr",
    "optimizer.weight_decay",
    "optimizer.momentum",
    "optimizer.dampening",
    "optimizer.nesterov",
    "optimizer.betas",
    "optimizer.eps",
    "optimizer.amsgrad",
}

# A stack is made of dense steps, so dense supports all that it does.
_DENSE = _STACKED | {"train.clip_norm"}

_GRAPH = {
    CUSTOM_LOSS,
    IRREGULAR_BATCHES,
    SEVERAL_OPTIMIZERS,
    "train.precision=tf32",
    "train.precision=bf16",
    "train.precision=fp16",
    "train.precision=fp64",
    "train.accumulate",
    "train.clip_norm",
    "objective.task",
    "objective.loss",
    "objective.function",
    "objective.is_models_loss",
    "objective.counter",
    "objective.ignored",
    "objective.class_axis",
    "objective.flattens_labels",
    "loss.name",
    "loss.class_weights",
    "loss.label_smoothing",
    "loss.ignore_index",
    "optimizer.lr",
    "optimizer.weight_decay",
    "optimizer.momentum",
    "optimizer.nesterov",
    "optimizer.betas",
    "optimizer.eps",
    "optimizer.amsgrad",
}

SUPPORTED = {"stacked": _STACKED, "dense": _DENSE, "graph": _GRAPH}

# Better words than "it does not support ...". Of several that apply, the first is given.
REASONS = {
    "objective.takes_state": "the objective carries a state",
    "objective.takes_rows": "the objective takes the rows' numbers",
    IRREGULAR_BATCHES: "the batches come whole, from a stream or by your own sampler",
    SEVERAL_OPTIMIZERS: "there are several optimizers",
    CUSTOM_LOSS: "the loss is not a built-in one",
    "loss.class_weights": "the loss has class weights or an ignored label",
    "loss.ignore_index": "the loss has class weights or an ignored label",
    "loss.name": "the loss is {value}",
    "train.precision": "the precision is {value}",
    SEVERAL_RANKS: "the run has several ranks",
    "train.clip_norm": "train.clip_norm acts on each seed apart",
    "optimizer.dampening": "the optimizer has dampening",
}


def check_supported(
    engine: str, settings: Train, learner: Learner, batch_source: BatchSource
) -> None:
    """Raises Declined if the run uses anything that is not listed for this engine."""
    listed = OUTSIDE_THE_STEP | SUPPORTED[engine]
    unsupported = {}
    for key, value in _used_by_the_run(settings, learner, batch_source):
        is_value_listed = isinstance(value, str) and f"{key}={value}" in listed
        if key not in listed and not is_value_listed:
            unsupported[key] = value
    for key, reason in REASONS.items():
        if key in unsupported:
            raise Declined(reason.format(value=unsupported[key]))
    if unsupported:
        raise Declined(f"it does not support {', '.join(unsupported)}")


def _used_by_the_run(
    settings: Train, learner: Learner, batch_source: BatchSource
) -> list[tuple[str, Any]]:
    """Returns all that the run uses, as (key, value)."""
    objective = learner.objective
    optimizers = learner.optimizers.by_name.values()
    used = _changed_fields("train", settings) + _changed_fields("objective", objective)
    if objective.built_in:
        used += _changed_fields("loss", objective.built_in)
    else:
        used.append((CUSTOM_LOSS, True))
    for optimizer in optimizers:
        if isinstance(optimizer, Functional):
            used += _changed_fields("optimizer", optimizer.options)
    if len(optimizers) > 1:
        used.append((SEVERAL_OPTIMIZERS, True))
    if not batch_source.is_regular:
        used.append((IRREGULAR_BATCHES, True))
    if batch_source.ranks.size > 1:
        used.append((SEVERAL_RANKS, True))
    return used


def _changed_fields(table: str, holder: Any) -> list[tuple[str, Any]]:
    """Returns the fields that differ from their default, or have none, as (key, value)."""
    changed = []
    for name, default in _defaults(holder).items():
        value = getattr(holder, name)
        # The type comes first, since `!=` on a tensor gives a tensor.
        is_comparable = isinstance(value, int | float | type(default))
        if not is_comparable or value != default:
            changed.append((f"{table}.{name}", value))
    return changed


def _defaults(holder: Any) -> dict[str, Any]:
    """Returns the default of each field of some options or of a dataclass."""
    defaults = {}
    if isinstance(holder, Options):
        for name, option in type(holder).model_fields.items():
            defaults[name] = option.get_default(call_default_factory=True)
        return defaults
    for field in dataclasses.fields(holder):
        if field.default_factory is dataclasses.MISSING:
            defaults[field.name] = field.default
        else:
            defaults[field.name] = field.default_factory()
    return defaults
