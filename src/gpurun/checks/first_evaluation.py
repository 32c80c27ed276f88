"""Tries a scoring and a save before the first step, since either may first be due hours later."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from gpurun.contract.errors import InputError
from gpurun.data.splits import Split
from gpurun.evaluation.evaluator import Evaluator
from gpurun.evaluation.metrics import Metric
from gpurun.model.decoding import Decoder
from gpurun.optim.learner import Learner
from gpurun.store import tensor_format
from gpurun.store.checkpoints import pack


def rehearse(
    evaluator: Evaluator,
    splits: Mapping[str, Split],
    doubt: str | None,
    is_resumed: bool,
    warn: Callable[[str], None],
) -> list[str]:
    """Drops the usual metrics that cannot be had, and returns a note of that."""
    check_saving(evaluator.learner)
    every, evaluator.metrics = evaluator.metrics, _computable_metrics(evaluator, splits, warn)
    if not splits and any(metric.is_asked_for for metric in every):
        warn("train.metrics is not used: there are no validation or test rows.")
    lost, notes = [metric for metric in every if metric not in evaluator.metrics], []
    perplexity = next((m for m in lost if m.name == "perplexity" and not m.function), None)
    if perplexity and not evaluator.learner.objective.built_in:
        evaluator.metrics, evaluator.exponentiates_loss = [*evaluator.metrics, perplexity], True
        lost.remove(perplexity)
        notes.append(
            "The perplexity is e to your loss, which must be a label's mean cross-entropy."
        )
    if not lost:
        return notes
    why = doubt or _why_uncomputable(evaluator.decoder, bool(evaluator.learner.objective.function))
    if not is_resumed and (asked := [metric.name for metric in lost if metric.is_asked_for]):
        raise InputError(f"{asked[0]} cannot be computed: {why}", key="train.metrics")
    return [*notes, f"No {', '.join(metric.name for metric in lost)} is given: {why}"]


def _computable_metrics(
    evaluator: Evaluator, splits: Mapping[str, Split], warn: Callable[[str], None]
) -> list[Metric]:
    """Raises what a scoring would. The weights are untrained, and nothing is kept."""
    if evaluator.is_plain or not splits:
        return list(evaluator.metrics)
    # Of a stream, only the rows that were looked at.
    split = (smallest := min(splits.values(), key=len)).subset(torch.arange(len(smallest)))
    alone, rows = replace(evaluator, by_workers=False), split.batch_size(evaluator.batch_size)
    try:
        try:
            found = alone(split.subset(torch.arange(min(len(split), rows))))
        except Exception:
            # A metric may need every class, or more rows than these.
            found = alone(split)
    except ArithmeticError as error:
        # Such as a precision, while the model says no to every row.
        warn(f"Scoring the untrained model raises {error!r}. A later scoring may fail likewise.")
        return list(evaluator.metrics)
    except Exception as error:
        error.add_note("scoring fails, as it would after training:")
        raise
    return [metric for metric in evaluator.metrics if metric.name in found.metrics]


def _why_uncomputable(decoder: Decoder, has_objective: bool) -> str:
    is_unknown = decoder.task == "binary" and decoder.gives_probabilities is None
    if is_unknown and not has_objective:
        return f"the loss does not show where the model's output turns into a yes. {_OUTPUTS}"
    if not has_objective:
        return "the model's output is not one tensor that lines up with the target."
    why = (
        'the objective must return a dict whose "output" lines up with the target or its "target", '
        "as (rows, classes) does with (rows,)."
    )
    return f"{why} {_OUTPUTS}" if is_unknown else why


_OUTPUTS = 'Set train.outputs = "logits" to cut it at 0, or "probabilities" to cut it at 0.5.'


def check_saving(learner: Learner) -> None:
    """An optimizer of the user's shows its state only once it has taken a step."""
    try:
        tensor_format.check(pack({n: s.state_dict() for n, s in learner.checkpointed.items()})[0])
    except InputError as error:
        raise InputError(f"the run could not be saved: {error}") from error
