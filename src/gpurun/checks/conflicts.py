"""Refuses by name what cannot be combined."""

from collections.abc import Mapping

from gpurun.config.experiment import Experiment
from gpurun.config.settings import Train
from gpurun.contract.errors import InputError
from gpurun.data.kinds.split import SEVERAL_RANKS, NoHoldOut, Split, conflict, no_hold_out
from gpurun.data.loading import LoadedData
from gpurun.optim.building import counts_epochs, to_count_steps
from gpurun.optim.learner import Learner

_UNSCORED = "a run with a step function is scored only if it names a train.loss or train.objective."
_ABOUT_ROWS = (
    *("batch_size", "drop_last", "shuffle", "workers", "worker_timeout_seconds", "cache"),
    *("validation", "folds", "evaluate_every_epochs", "evaluate_batches"),
)


def check_data(experiment: Experiment, loaded: LoadedData, ranks: int) -> None:
    """Checks that the experiment suits its kind of data, and sends that kind's notes."""
    splits = loaded.splits
    train = splits["train"]
    if not experiment.has_data:
        _check_without_data(experiment)
    if ranks > 1:
        for name, split in splits.items():
            split.check_ranks(is_trained=name == "train")
    if getattr(train.sampler, "num_replicas", 1) > 1:
        problem = "gpurun shares the rows out to the ranks. Drop the loader's sampler."
        raise InputError(problem, key="dataset")
    if experiment.sampler:
        train.check_sampler()
    if not experiment.is_scored:
        _check_unscored(experiment)
    if _holds_out(experiment, splits):
        check_hold_out(experiment, train)
    _check_fixed_settings(experiment, train)

    for name, split in splits.items():
        split.comment(name)
    if experiment.train.cache is not True:
        has_own_generator = bool(loaded.steady_fingerprint)
        train.comment_on_workers(experiment.train.workers, has_own_generator)


def _check_without_data(experiment: Experiment) -> None:
    """Refuses what needs rows or epochs, in a job that has no data set."""
    settings = experiment.train
    if not (settings.steps and (experiment.objective or experiment.step_function)):
        raise InputError(
            "is required, unless [train] has `steps`, and an objective or a step function that "
            "makes its own data.",
            key="dataset",
        )
    usual = Train.model_construct()
    used = [key for key in _ABOUT_ROWS if getattr(settings, key) != getattr(usual, key)]
    used = [key for key in used if key in experiment.written]
    used += [key for key in ("sampler", "metrics", "loss") if getattr(experiment, key)]
    if used:
        problem = "it needs a data set, and there is none. Remove the key, or add [dataset]."
        raise InputError(problem, key=f"train.{used[0]}")
    if counts_epochs(experiment):
        problem = f"a job with no data set has no epochs to count: {to_count_steps(experiment)}."
        raise InputError(problem, key="scheduler")


def _check_unscored(experiment: Experiment) -> None:
    if experiment.metrics:
        raise InputError(_UNSCORED, key="train.metrics")
    early_stop = experiment.train.early_stop
    if early_stop and not (early_stop.metric.startswith("train_") or early_stop.direction):
        problem = f"{_UNSCORED} To follow a number of its own, give its `metric` and `direction`."
        raise InputError(problem, key="train.early_stop")


def _holds_out(experiment: Experiment, splits: Mapping[str, Split]) -> bool:
    return experiment.train.holds_out and "validation" not in splits


def _hold_out_key(experiment: Experiment) -> str:
    return "train.folds" if experiment.train.folds else "train.validation"


def check_hold_out(experiment: Experiment, train: Split) -> None:
    """Raises NoHoldOut unless validation rows can be taken out of these, and be of use."""
    key = _hold_out_key(experiment)
    if not (experiment.is_scored or experiment.callbacks):
        raise NoHoldOut(_UNSCORED, key=key)
    train.check_hold_out(key)
    if experiment.sampler not in (None, "balanced"):
        raise no_hold_out(key, "a sampler of your own")


def _check_fixed_settings(experiment: Experiment, train: Split) -> None:
    for key, fixed in sorted(train.fixed_settings().items()):
        if key in experiment.written and getattr(experiment.train, key) != fixed.value:
            problem = f"{fixed.reason}. Remove the key, or change the data set."
            raise InputError(problem, key=f"train.{key}")


def check_step(
    experiment: Experiment, learner: Learner, splits: Mapping[str, Split], ranks: int
) -> None:
    """Checks a step function, a carried state and an optimizer such as LBFGS against the rest.

    `splits` are those that the data set gave.
    """
    searcher = _optimizer_with_closure(learner)
    if experiment.step_function:
        _check_step_function(experiment, searcher, ranks)
    if learner.carried:
        _check_carried_state(experiment, splits, searcher, ranks)
    if searcher:
        _check_closure(experiment, learner, searcher, ranks)


def _optimizer_with_closure(learner: Learner) -> str | None:
    """Names the optimizer that evaluates the loss several times in a step, if there is one."""
    for optimizer in learner.optimizers.by_name.values():
        if optimizer.needs_closure:
            return type(optimizer.public).__name__
    return None


def _check_step_function(experiment: Experiment, searcher: str | None, ranks: int) -> None:
    engine = experiment.train.engine
    if ranks > 1:
        other = SEVERAL_RANKS
    elif experiment.train.accumulate > 1:
        other = "train.accumulate. Give `update` the sum of the losses."
    elif engine not in ("auto", "eager"):
        other = f'the engine {engine}. Use "auto".'
    elif searcher:
        other = f"{searcher}, which repeats each step. Name a train.objective instead."
    else:
        return
    raise conflict("train.step_function", "it", other)


def _check_carried_state(
    experiment: Experiment, splits: Mapping[str, Split], searcher: str | None, ranks: int
) -> None:
    what = "a `state` from batch to batch"
    if ranks > 1:
        raise conflict("train", what, SEVERAL_RANKS)
    if searcher:
        raise conflict("train", what, f"{searcher}, which repeats each step.")
    is_order_given = "shuffle" in experiment.written or experiment.sampler
    if experiment.has_data and not (is_order_given or splits["train"].fixed_settings()):
        raise InputError(
            "a `state` goes from one batch to the next, so write out whether they are shuffled. "
            "A recurrent net's needs shuffle = false.",
            key="train.shuffle",
        )
    if _holds_out(experiment, splits):
        raise NoHoldOut(
            f"{_hold_out_key(experiment)} would tear the rows that `state` runs through. "
            f"{NoHoldOut.advice}"
        )


def _check_closure(experiment: Experiment, learner: Learner, searcher: str, ranks: int) -> None:
    if ranks > 1:
        other = SEVERAL_RANKS
    elif len(learner.optimizers.by_name) > 1:
        other = "other optimizers."
    elif experiment.train.clip_norm:
        other = "train.clip_norm: its search needs the true gradients."
    elif experiment.train.precision == "fp16":
        other = 'fp16. Use "fp32" or "bf16".'
    else:
        return
    raise conflict("optimizer", searcher, other)
