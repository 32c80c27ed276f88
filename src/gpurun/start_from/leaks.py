"""Notices when a run would be scored on rows that its weights were trained on."""

import base64
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpurun.config.experiment import Experiment
from gpurun.contract.messages import warn
from gpurun.data.kinds.split import Split
from gpurun.data.loading import LoadedData
from gpurun.evaluation.evaluator import MAX_LISTED_ROWS
from gpurun.setup.setup import Setup
from gpurun.setup.stored import StoredRun
from gpurun.store.records import Json

Digests = NDArray[np.uint64]

_MOST_KEPT = 8192
_MOST_LOOK_ALIKES = 0.3
_ROLES = {"test": "test rows", "validation": "held out", "stopping": "steered by"}


class Leak(NamedTuple):
    """The first weights were trained on rows that are now scored."""

    warning: str
    is_certain: bool


class _TrainedRows(NamedTuple):
    """Digests of the rows that weights have been trained on.

    Of many rows, those with the lowest digests are kept, so that any run picks the same sample.
    """

    digests: Digests
    up_to: int
    """The highest digest that would have been kept."""
    look_alikes: float
    """How often a new row equals one of them by chance."""

    @classmethod
    def of(cls, run: StoredRun | None) -> "_TrainedRows | None":
        stored = run.trace.trained_rows if run else None
        if not stored:
            return None
        digests = np.frombuffer(base64.b64decode(stored["digests"]), "<u8")
        return cls(digests, int(stored["up_to"], 16), stored.get("look_alikes", 0))

    def as_json(self) -> Json:
        packed = base64.b64encode(self.digests.astype("<u8").tobytes()).decode()
        return {"digests": packed, "up_to": f"{self.up_to:x}", "look_alikes": self.look_alikes}


def warn_of_repeats(experiment: Experiment, loaded: LoadedData) -> None:
    """Warns of the data's own splits that repeat its training rows."""
    if not experiment.trains:
        return
    trained_on = dict(loaded.repeats.trained_on)
    if _is_tested_on_trained(loaded):
        trained_on.pop("test", None)
        warning = "The test rows are the training rows, so the test scores will be too good."
        if experiment.start_from:
            warning += " To score without training, set train.epochs = 0."
        warn(warning)
    for name, is_trained in trained_on.items():
        warning = (
            f"The training rows include {is_trained.sum():,} of the {len(is_trained):,} {name} "
            f"rows, which flatters the {name} scores."
        )
        if not is_trained.all():
            warning += f" The others are scored apart at the end, as {name}_unseen."
        warn(warning)


def _is_tested_on_trained(loaded: LoadedData) -> bool:
    """Whether the test rows are the training rows. A truth table is rightly its own test."""
    count = len(loaded.splits.get("test", ()))
    if count <= MAX_LISTED_ROWS or count != len(loaded.splits["train"]):
        return False
    digests = loaded.row_digests
    if not digests:
        return False
    return np.array_equal(np.sort(digests["train"]), np.sort(digests["test"]))


def trained_rows(
    loaded: LoadedData, splits: Mapping[str, Split], trains: bool, earlier: StoredRun | None
) -> Json | None:
    """Returns, for data.json, what the weights are trained on in this run and were before it."""
    nothing = _TrainedRows(np.empty(0, np.uint64), up_to=2**64 - 1, look_alikes=0)
    digests, up_to, look_alikes = _TrainedRows.of(earlier) or nothing
    distinctive = _distinctive(loaded, splits) if trains else {}
    if distinctive:
        look_alikes = max(look_alikes, _chance_of_look_alikes(loaded))
        new = distinctive["train"]
        digests = np.union1d(digests, new[new <= up_to])
    if len(digests) > _MOST_KEPT:
        digests = digests[:_MOST_KEPT]
        up_to = int(digests[-1])
    if not len(digests):
        return None
    return _TrainedRows(digests, up_to, look_alikes).as_json()


def _chance_of_look_alikes(loaded: LoadedData) -> float:
    """Estimates how often a new row equals one that the data has once, as Good and Turing do."""
    assert loaded.row_digests
    _, counts = np.unique(loaded.row_digests["train"], return_counts=True)
    singles = max(1, (counts == 1).sum())
    pairs = (counts == 2).sum()
    return min(_MOST_LOOK_ALIKES, float(2 * pairs / singles))


def _distinctive(loaded: LoadedData, splits: Mapping[str, Split]) -> dict[str, Digests]:
    """Returns each split's rows that the data has once. A repeated row is rightly on both sides."""
    if loaded.row_digests is None or not splits:
        return {}
    by_split = {}
    for name, split in splits.items():
        # Validation rows that gpurun has held out are training rows to the data set.
        source = loaded.row_digests.get(name, loaded.row_digests["train"])
        by_split[name] = source[split.rows.numpy()]
    values, counts = np.unique(np.concatenate(list(by_split.values())), return_counts=True)
    repeated = values[counts > 1]
    return {name: rows[~np.isin(rows, repeated)] for name, rows in by_split.items()}


def find_leaks(
    earlier: StoredRun,
    experiment: Experiment,
    dataset: Json,
    loaded: LoadedData,
    splits: Mapping[str, Split],
) -> dict[str, Leak]:
    """Returns the leaks by split. `dataset` is the data set's table, as this run will store it."""
    used = dict(splits)
    if not experiment.trains:
        del used["train"]
    counts = _count_trained(earlier, loaded, used)
    if not counts:
        # No row is known again, perhaps only since the values or their coding have changed.
        return _leaks_by_settings(earlier, experiment, dataset, loaded, splits)
    leaks = {}
    for name in sorted(counts.keys() - {"train"}):
        leaks[name] = Leak(
            f"{earlier.record.id} has trained on {counts[name]} of the {len(splits[name]):,} rows "
            f"that are now {_ROLES[name]}, so the {name} scores will be too good. "
            f"{_advice(earlier, experiment, name)}",
            is_certain=True,
        )
    return leaks


def _count_trained(
    earlier: StoredRun, loaded: LoadedData, splits: Mapping[str, Split]
) -> dict[str, str]:
    """Says how many of each split's rows the weights were trained on, if more than by chance."""
    trained = _TrainedRows.of(earlier)
    if not trained:
        return {}
    counts = {}
    for name, rows in _distinctive(loaded, splits).items():
        hits = int(np.isin(rows, trained.digests).sum())
        compared = int((rows <= trained.up_to).sum())
        by_chance = compared * trained.look_alikes
        if hits <= by_chance + 3 * by_chance**0.5:
            continue
        estimate = round(hits * len(rows) / compared)
        counts[name] = f"{hits:,}" if estimate == hits else f"about {estimate:,}"
    return counts


def _leaks_by_settings(
    earlier: StoredRun,
    experiment: Experiment,
    dataset: Json,
    loaded: LoadedData,
    splits: Mapping[str, Split],
) -> dict[str, Leak]:
    """Finds the leaks that the two runs' settings suggest."""
    run = earlier.record.id
    has_same_rows = earlier.record.data.fingerprint == loaded.fingerprint
    has_same_rows |= loaded.has_steady_parts(earlier.trace.steady_fingerprint)
    has_same_source = _has_same_source(earlier, experiment, dataset, loaded)
    leaks = {}
    may_split = loaded.depends_on_seed or experiment.dataset.code
    if has_same_source and not has_same_rows and may_split and len(splits) > 1:
        leaks["test"] = Leak(
            f"The data or its split has changed since {run}. If that run trained on rows that are "
            f"now test rows, the scores will be too good. {_advice(earlier, experiment, 'test')}",
            is_certain=False,
        )
    is_drawn = experiment.train.holds_out and "validation" not in loaded.splits
    is_same_draw = _seed_and_share(earlier) == (experiment.seed, experiment.train.validation)
    is_same_draw &= isinstance(earlier.setup, Setup)
    if (has_same_rows or has_same_source) and is_drawn and not is_same_draw:
        verb = "has" if has_same_rows else "may have"
        leaks["validation"] = Leak(
            f"{run} {verb} trained on rows that are now held out, which makes the validation "
            f"scores too good. {_advice(earlier, experiment, 'validation')}",
            is_certain=has_same_rows,
        )
    return leaks


def _has_same_source(
    earlier: StoredRun, experiment: Experiment, dataset: Json, loaded: LoadedData
) -> bool:
    stored = earlier.record.experiment.get("dataset", {})
    if stored == dataset or ("path" in stored and stored["path"] == dataset.get("path")):
        return True
    has_digests = earlier.trace.trained_rows and loaded.row_digests
    # With no digests to go by, a file of another name may still be an edited copy.
    return loaded.depends_on_seed and not has_digests and earlier.has(experiment.dataset)


def _seed_and_share(run: StoredRun) -> tuple[int, float]:
    """Returns what decided a run's validation rows."""
    stored = run.record.experiment
    return stored["seed"], stored.get("train", {}).get("validation", 0)


def _advice(earlier: StoredRun, experiment: Experiment, split: str) -> str:
    seed, share = _seed_and_share(earlier)
    if experiment.train.folds or earlier.record.experiment.get("train", {}).get("folds"):
        return "Folds draw their own rows: keep those to score on in a file of their own."
    if split == "validation" and not isinstance(earlier.setup, Setup):
        return "Its release drew other rows: keep those to score on in a file of their own."
    if seed != experiment.seed:
        return f"Set seed = {seed}."
    if split == "validation" and share != experiment.train.validation:
        return "Give both runs the same train.validation."
    return "Any change to the data moves the split: keep those rows in a file of their own."
