"""Refuses by name what cannot be combined."""

from collections.abc import Mapping

from gpurun.config.experiment import Experiment
from gpurun.contract.errors import InputError
from gpurun.data.splits import Split
from gpurun.optim.learner import Learner

_RANKS = "several ranks. Start it without torchrun."


class NoHoldOut(InputError):
    """train.validation does not suit this run."""


def _refuse(what: str, others: Mapping[str, object]) -> None:
    for other, is_there in others.items():
        if is_there:
            raise InputError(f"{what} cannot be combined with {other}")


def _holding_key(experiment: Experiment) -> str:
    return "train.folds" if experiment.train.folds else "train.validation"


def check_data(experiment: Experiment, splits: Mapping[str, Split], ranks: int) -> None:
    train, sampler = splits["train"], experiment.sampler
    own = train.loader.sampler if train.loader else None
    if any(split.stream for split in splits.values()):
        _refuse("dataset: an IterableDataset", {_RANKS: ranks > 1})
    if train.comes_whole:
        _refuse("dataset: a DataLoader whose batch_size is None", {_RANKS: ranks > 1})
    if getattr(own, "num_replicas", 1) > 1:
        raise InputError(
            "gpurun shares the rows out to the ranks. Drop the loader's sampler.", key="dataset"
        )
    if sampler:
        others = {
            "an IterableDataset, which has its own order.": train.stream,
            "a DataLoader that has a sampler of its own.": own is not None,
            "a DataLoader whose batch_size is None.": train.has_whole_batches,
        }
        _refuse("train.sampler: it", others)
    if not experiment.is_scored:
        stop = experiment.train.early_stop
        for key, is_there in {
            "metrics": experiment.metrics,
            "early_stop": stop and stop.metric != "train_loss",
        }.items():
            if is_there:
                raise InputError(f"{_UNSCORED}", key=f"train.{key}")
    if experiment.train.holds_out and "validation" not in splits:
        key = _holding_key(experiment)
        if not experiment.is_scored:
            raise NoHoldOut(f"{_UNSCORED}", key=key)
        if train.stream or own is not None or sampler not in (None, "balanced"):
            what = "an IterableDataset" if train.stream else "a sampler of your own"
            raise NoHoldOut(f"{key} cannot be combined with {what}. {_GIVE_A_SPLIT}")


_UNSCORED = "a run with a step function is scored only if it names a train.loss or train.objective."
_GIVE_A_SPLIT = "Have the data set give a validation split."


def check_step(
    experiment: Experiment, learner: Learner, splits: Mapping[str, Split], ranks: int
) -> None:
    """`splits` are those that the data set gave."""
    train, optimizers = experiment.train, learner.optimizers.by_name
    searching = next((each for each in optimizers.values() if each.needs_closure), None)
    searcher = f"{type(searching.public).__name__ if searching else ''}, which repeats each step."
    if experiment.step_function:
        others = {
            _RANKS: ranks > 1,
            "train.accumulate. Give `update` the sum of the losses.": train.accumulate > 1,
            f'the engine {train.engine}. Use "auto".': train.engine not in ("auto", "eager"),
            f"{searcher} Name a train.objective instead.": searching,
        }
        _refuse("train.step_function: it", others)
    if learner.carried:
        _refuse("train: a `state` from batch to batch", {_RANKS: ranks > 1, searcher: searching})
        rows = splits["train"]
        if not (
            "shuffle" in experiment.written or experiment.sampler or rows.loader or rows.stream
        ):
            raise InputError(
                "a `state` goes from one batch to the next, so write out whether "
                "they are shuffled. A recurrent net's needs shuffle = false.",
                key="train.shuffle",
            )
        if train.holds_out and "validation" not in splits:
            raise NoHoldOut(
                f"{_holding_key(experiment)} would tear the rows that `state` runs through. "
                f"{_GIVE_A_SPLIT}"
            )
    if searching:
        others = {
            _RANKS: ranks > 1,
            "other optimizers.": len(optimizers) > 1,
            "train.clip_norm: its search needs the true gradients.": bool(train.clip_norm),
            'fp16. Use "fp32" or "bf16".': train.precision == "fp16",
        }
        _refuse(f"optimizer: {type(searching.public).__name__}", others)
