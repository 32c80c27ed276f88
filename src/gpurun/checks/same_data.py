"""Checks that a resumed run has the data that it began with."""

from collections.abc import Mapping

from gpurun.config.experiment import Experiment
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.data.kinds.split import Split
from gpurun.data.loading import LoadedData
from gpurun.store.hints import how_to_start_from
from gpurun.store.records import RunRecord
from gpurun.store.tensors import sha256


def check_same_data(
    record: RunRecord, steady_fingerprint: str | None, divisor: float | None, loaded: LoadedData
) -> None:
    """Refuses other data than the run's, and warns where a change could not be noticed."""
    is_same = loaded.fingerprint == record.data.fingerprint
    is_random = loaded.has_steady_parts(steady_fingerprint)
    before, now = _row_counts(record, loaded)
    if before != now:
        raise _changed(record, f"its rows were {before} and are {now}")
    if not (is_same or is_random) or loaded.data.divisor != divisor:
        raise _changed(record, "the values differ")
    if is_random and not (is_same and _streams_are_restored(loaded)):
        warn(
            "The Dataset reads differently each time, as from a generator of its own. So the run "
            "is not bit-identical to one that never stopped, and other inputs would go unnoticed."
        )


def label_digests(loaded: LoadedData, info: DataInfo) -> dict[str, str]:
    """Digests all the labels of each Dataset that a new run has read them from."""
    # A Dataset with a generator of its own may draw its labels from that.
    if info.task == "other" or loaded.data.fingerprint or loaded.steady_fingerprint:
        return {}
    splits = loaded.splits.items()
    return {name: _digest(each) for name, each in splits if each.has_read_unfingerprinted_targets}


def check_same_labels(
    record: RunRecord, digests: Mapping[str, str], experiment: Experiment, loaded: LoadedData
) -> None:
    """Reads the labels that the run has digests of, and refuses others."""
    was_cached = record.experiment.get("train", {}).get("cache") is True
    has_other_draws = was_cached != (experiment.train.cache is True)
    for name, digest in digests.items():
        split = loaded.splits[name]
        if has_other_draws and split.draws_as_it_reads():
            continue
        if _digest(split) != digest:
            raise _changed(record, f"the labels of its {name} rows differ")


def _digest(split: Split) -> str:
    return sha256({"labels": split.targets.flatten()})


def _row_counts(record: RunRecord, loaded: LoadedData) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the data set's rows by split, at the start and now, where both are known.

    The record counts the rows that the run uses, which may be fewer or divided anew.
    """
    before = dict(record.data.rows)
    if "stopping" in before:
        before["train"] += before.pop("stopping")
    is_divided = "validation" in before and "validation" not in loaded.splits
    settings = record.experiment.get("train", {})
    if settings.get("folds") and loaded.data.times is not None:
        # The rows after the fold are in no split.
        before = {}
    elif settings.get("evaluate_batches"):
        is_uncounted = is_divided or settings.get("folds")
        before = {} if is_uncounted else {"train": before.get("train", 0)}
    elif is_divided:
        before["train"] += before.pop("validation")
    now = {}
    for name, split in loaded.splits.items():
        # A stream that draws its own way may also end elsewhere.
        if before.get(name) and split.length is not None and split.is_repeatable:
            now[name] = split.length
    return {name: before[name] for name in now}, now


def _streams_are_restored(loaded: LoadedData) -> bool:
    """Whether the randomness lies in streams, and each is restored or read up to its position."""
    unrepeatable = {name: s for name, s in loaded.splits.items() if not s.is_repeatable}
    if not unrepeatable:
        return False
    return all(name == "train" or split.saves_its_position for name, split in unrepeatable.items())


def _changed(record: RunRecord, how: str) -> InputError:
    return InputError(
        f"the data has changed since the run began: {how}. "
        f"Put the old data back, or {how_to_start_from(record)}."
    )
