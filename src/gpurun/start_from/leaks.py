"""Notices when a run would be scored on rows that its first weights were trained on."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpurun.config.experiment import Experiment
from gpurun.data.splits import LoadedData, Split
from gpurun.evaluation.evaluator import MAX_LISTED_ROWS
from gpurun.start_from.weights import EarlierRun
from gpurun.store.records import Json
from gpurun.training.training import Leak

Digests = NDArray[np.uint64]

# Of more rows, those with the lowest digests are kept, so that any run picks the same sample.
_MOST_KEPT = 8192
_MOST_LOOK_ALIKES = 0.3


def tested_on_trained(experiment: Experiment, loaded: LoadedData) -> list[str]:
    splits = loaded.splits
    count = len(splits.get("test", ()))
    # A truth table is rightly its own test.
    if not experiment.trains or count <= MAX_LISTED_ROWS or count != len(splits["train"]):
        return []
    rows = loaded.row_digests
    if not rows or not np.array_equal(np.sort(rows["train"]), np.sort(rows["test"])):
        return []
    way_out = " To score without training, set train.epochs = 0." if experiment.start_from else ""
    return [f"The test rows are the training rows, so the test scores will be too good.{way_out}"]


def _look_alikes(loaded: LoadedData) -> float:
    """How often a new row should equal one that the data has once, by Good and Turing's rule."""
    if not loaded.row_digests:
        return 0.0
    counts = np.unique(loaded.row_digests["train"], return_counts=True)[1]
    return min(_MOST_LOOK_ALIKES, float(2 * (counts == 2).sum() / max(1, (counts == 1).sum())))


def _distinctive(loaded: LoadedData, splits: Mapping[str, Split]) -> dict[str, Digests] | None:
    """Each split's rows that the data has once. A repeated row is rightly on both sides."""
    if (digests := loaded.row_digests) is None or not splits:
        return None
    source = {name: name if name in digests else "train" for name in splits}
    rows = {name: digests[source[name]][split.rows.numpy()] for name, split in splits.items()}
    values, counts = np.unique(np.concatenate(list(rows.values())), return_counts=True)
    return {name: own[~np.isin(own, values[counts > 1])] for name, own in rows.items()}


def _stored(earlier: EarlierRun | None) -> tuple[Digests, int] | None:
    """The digests, and the highest that would have been kept."""
    if not (stored := earlier and earlier.data.get("trained_rows")):
        return None
    return np.frombuffer(base64.b64decode(stored["digests"]), "<u8"), int(stored["up_to"], 16)


def trained_rows(
    loaded: LoadedData, splits: Mapping[str, Split], trains: bool, earlier: EarlierRun | None
) -> Json | None:
    """For data.json: what these weights have been trained on, in this run and before it."""
    digests, limit = _stored(earlier) or (np.empty(0, np.uint64), 2**64 - 1)
    chance = earlier.data.get("trained_rows", {}).get("look_alikes", 0) if earlier else 0
    if trains and (own := _distinctive(loaded, splits)):
        chance = max(chance, _look_alikes(loaded))
        digests = np.union1d(digests, own["train"][own["train"] <= limit])
    if len(digests) > _MOST_KEPT:
        digests, limit = digests[:_MOST_KEPT], int(digests[_MOST_KEPT - 1])
    packed = base64.b64encode(digests.astype("<u8").tobytes()).decode()
    return {"digests": packed, "up_to": f"{limit:x}", "look_alikes": chance} if packed else None


def _known_again(
    earlier: EarlierRun, loaded: LoadedData, splits: Mapping[str, Split]
) -> dict[str, str]:
    """By split, how many of its rows the weights were trained on, where that is beyond chance."""
    if not (stored := _stored(earlier)):
        return {}
    (digests, limit), found = stored, {}
    for name, rows in (_distinctive(loaded, splits) or {}).items():
        hits, compared = int(np.isin(rows, digests).sum()), int((rows <= limit).sum())
        by_chance = compared * earlier.data["trained_rows"].get("look_alikes", 0)
        if hits > by_chance + 3 * by_chance**0.5:
            count = round(hits * len(rows) / compared)
            found[name] = f"{'about ' if count != hits else ''}{count:,}"
    return found


def warnings(
    earlier: EarlierRun,
    experiment: Experiment,
    dataset: Json,
    loaded: LoadedData,
    splits: Mapping[str, Split],
) -> dict[str, Leak]:
    """By split. `dataset` is the data set's table, as a run would store it."""
    used = {name: s for name, s in splits.items() if experiment.trains or name != "train"}
    if not (counts := _known_again(earlier, loaded, used)):
        # No row is known again, perhaps only since the values or their coding have changed.
        return _by_settings(earlier, experiment, dataset, loaded, splits)
    return {
        name: Leak(
            f"{earlier.record.id} has trained on {counts[name]} of the {len(splits[name]):,} rows "
            f"that are now {_ROLES[name]}, so the {name} scores will be too good. "
            f"{_way_out(earlier, experiment, name)}",
            is_certain=True,
        )
        for name in sorted(counts.keys() - {"train"})
    }


_ROLES = {"test": "test rows", "validation": "held out"}


def _held_out(experiment: Mapping[str, Any]) -> tuple[int, float]:
    return experiment["seed"], experiment.get("train", {}).get("validation", 0)


def _way_out(earlier: EarlierRun, experiment: Experiment, split: str) -> str:
    seed, share = _held_out(earlier.record.experiment)
    if experiment.train.folds or earlier.record.experiment.get("train", {}).get("folds"):
        return "Folds draw their own rows: keep those to score on in a file of their own."
    if seed != experiment.seed:
        return f"Set seed = {seed}."
    if split == "validation" and share != experiment.train.validation:
        return "Give both runs the same train.validation."
    return "Any change to the data moves the split: keep those rows in a file of their own."


def _by_settings(
    earlier: EarlierRun,
    experiment: Experiment,
    dataset: Json,
    loaded: LoadedData,
    splits: Mapping[str, Split],
) -> dict[str, Leak]:
    then, name, found = earlier.record.experiment, earlier.record.id, {}
    same_rows = earlier.record.data.fingerprint == loaded.fingerprint
    same_rows |= loaded.is_like(earlier.data)
    same_source = then["dataset"] == dataset or then["dataset"].get("path", 0) == dataset.get(
        "path"
    )
    if loaded.depends_on_seed and not (_stored(earlier) and loaded.row_digests):
        # With no digests to go by, a file of another name may still be an edited copy.
        same_source |= earlier.has(experiment.dataset)
    may_split = loaded.depends_on_seed or experiment.dataset.code
    if same_source and not same_rows and may_split and len(splits) > 1:
        found["test"] = Leak(
            f"The data or its split has changed since {name}. If that run trained on rows that are "
            f"now test rows, the scores will be too good. {_way_out(earlier, experiment, 'test')}",
            is_certain=False,
        )
    share = experiment.train.validation
    is_drawn = experiment.train.holds_out and "validation" not in loaded.splits
    if (same_rows or same_source) and is_drawn and _held_out(then) != (experiment.seed, share):
        found["validation"] = Leak(
            f"{name} {'has' if same_rows else 'may have'} trained on rows that are now held out, "
            "which makes the validation scores too good. "
            f"{_way_out(earlier, experiment, 'validation')}",
            is_certain=same_rows,
        )
    return found
