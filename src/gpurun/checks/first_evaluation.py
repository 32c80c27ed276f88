"""Tries an evaluation and a save before the first step, since either may be due hours later."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from gpurun.contract.errors import InputError
from gpurun.contract.messages import note, warn
from gpurun.data.kinds.split import Split
from gpurun.evaluation.evaluator import Evaluator
from gpurun.optim.learner import Learner
from gpurun.store import tensor_format
from gpurun.store.checkpoints import pack

_SET_OUTPUTS = 'Set train.outputs = "logits" to cut it at 0, or "probabilities" to cut it at 0.5.'


def with_computable_metrics(
    evaluator: Evaluator, splits: Mapping[str, Split], doubt: str | None, is_resumed: bool
) -> Evaluator:
    """Tries an evaluation, and returns the evaluator without the metrics that cannot be had.

    One that the user has asked for is an error in a new run. `doubt` is the reason, if known.
    """
    if not splits and any(metric.is_asked_for for metric in evaluator.metrics):
        warn("train.metrics is not used: there are no validation or test rows.")
    names = {metric.name for metric in evaluator.metrics}
    found = _first_numbers(evaluator, splits)
    scalar_names = [name for name in found if name not in (*names, "loss")]
    evaluator = replace(evaluator, scalar_names=scalar_names)
    kept = [metric for metric in evaluator.metrics if metric.name in found]
    lost = [metric for metric in evaluator.metrics if metric not in kept]
    if not lost:
        return evaluator

    perplexity = next((m for m in lost if m.name == "perplexity" and not m.function), None)
    exponentiates_loss = False
    if perplexity and not evaluator.learner.objective.built_in:
        exponentiates_loss = True
        kept.append(perplexity)
        lost.remove(perplexity)
        note("The perplexity is e to your loss, which must be a label's mean cross-entropy.")

    why = doubt or _why_uncomputable(evaluator)
    asked_for = [metric.name for metric in lost if metric.is_asked_for]
    if asked_for and not is_resumed:
        raise InputError(f"{asked_for[0]} cannot be computed: {why}", key="train.metrics")
    if lost:
        note(f"No {', '.join(metric.name for metric in lost)} is given: {why}")
    return replace(evaluator, metrics=kept, exponentiates_loss=exponentiates_loss)


def _first_numbers(evaluator: Evaluator, splits: Mapping[str, Split]) -> list[str]:
    """Evaluates the untrained model on a few rows, and names the numbers that this gives.

    It raises what a later evaluation would.
    """
    every_metric = [metric.name for metric in evaluator.metrics]
    if evaluator.is_plain or not splits:
        return every_metric
    smallest = min(splits.values(), key=len)
    # Of a stream, this is only its preview.
    split = smallest.subset(torch.arange(len(smallest)))
    one_batch = split.at_most(split.batch_size(evaluator.batch_size), in_sequence=True)
    evaluate = replace(evaluator, by_workers=False)
    try:
        try:
            found = evaluate(one_batch)
        except Exception:
            # A metric may need every class, or more rows than these.
            found = evaluate(split)
    except ArithmeticError as error:
        # Such as a precision, while the model says no to every row.
        warn(f"Scoring the untrained model raises {error!r}. A later scoring may fail likewise.")
        return every_metric
    except Exception as error:
        error.add_note("scoring fails, as it would after training:")
        raise
    return list(found.metrics)


def _why_uncomputable(evaluator: Evaluator) -> str:
    decoder = evaluator.decoder
    is_cut_unknown = decoder.task == "binary" and decoder.gives_probabilities is None
    if evaluator.learner.objective.function:
        why = (
            'the objective must return a dict whose "output" lines up with the target or its '
            '"target", as (rows, classes) does with (rows,).'
        )
    elif is_cut_unknown:
        why = "the loss does not show where the model's output turns into a yes."
    else:
        why = "the model's output is not one tensor that lines up with the target."
    if is_cut_unknown:
        return f"{why} {_SET_OUTPUTS}"
    return why


def check_saving(learner: Learner) -> None:
    """Checks that the learner's state can be saved. A user's optimizer shows it after a step."""
    state = {name: each.state_dict() for name, each in learner.checkpointed.items()}
    try:
        tensors, _ = pack(state)
        tensor_format.check(tensors)
    except InputError as error:
        raise InputError(f"the run could not be saved: {error}") from error
