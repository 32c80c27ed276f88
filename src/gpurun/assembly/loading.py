"""Builds the data set, and checks that it is what the contract says."""

import copy
import json
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from gpurun.assembly.classes import in_trained_places
from gpurun.assembly.modelling import import_model
from gpurun.assembly.start_from import EarlierRun
from gpurun.contract.data import Context, Data
from gpurun.contract.errors import InputError
from gpurun.experiment.experiment import Experiment
from gpurun.process.context import data_context
from gpurun.store.tensors import sha256
from gpurun.training.batches import leaves
from gpurun.training.randomness import Generators, derive
from gpurun.training.runtime import Runtime
from gpurun.training.splits import DatasetSplit, LoadedData, Split, TensorSplit

_SAMPLED_ROWS = 64
# A sweep's trial loads its own data, and that of the setting it is checked against.
_MOST_CACHES = 2


class _WatchedContext(Context):
    """Notices whether the rows depend on the seed, and on an earlier run's state."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("seed", "state"):
            vars(self)[f"{name}_was_read"] = True
        return super().__getattribute__(name)


def load(experiment: Experiment, runtime: Runtime, earlier: EarlierRun | None = None) -> LoadedData:
    """Also imports the model's file, since that may make the data as well.

    `earlier` is by default the run that start_from names.
    """
    generators, cache = runtime.generators, runtime.context.loaded_data
    earlier = earlier or EarlierRun.find(experiment, runtime.context.runs_dir)
    import_model(experiment, generators)
    seeded = bool(experiment.dataset.code and experiment.model.code)
    options = json.dumps(experiment.dataset.table())
    inherited = {}
    if earlier and earlier.has_dataset(experiment.dataset):
        inherited = {"state": copy.deepcopy(earlier.data["state"]), "classes": earlier.info.classes}
    key = json.dumps([options, inherited, earlier and earlier.data["info"]])
    seeded_key = f"{key} {experiment.seed}"
    if found := (not seeded and cache.get(key)) or cache.get(seeded_key):
        assert isinstance(found, LoadedData)
        # As below, so that what is built next draws the same either way.
        generators.seed(0)
        return found
    cache.clear()
    generators.seed(derive(experiment.seed, "data"))
    untouched = sha256(generators.state())
    kept = _lasting_cache(runtime.context.data_caches, options)
    context = data_context(experiment.seed, _WatchedContext, cache=kept, **inherited)
    data = _as_data(experiment.dataset.build(context))
    seeded |= "seed_was_read" in vars(context) or sha256(generators.state()) != untouched
    splits: Mapping[str, Split] = checked_splits(data)
    if earlier:
        data, splits = in_trained_places(data, splits, earlier.info)
    own, steady = (
        (data.fingerprint, None) if data.fingerprint else _fingerprints(splits, generators)
    )
    generators.seed(0)
    loaded = LoadedData(
        data=data,
        splits=splits,
        fingerprint=own,
        steady_fingerprint=steady,
        depends_on_seed=seeded,
        follows_state=bool(inherited) and "state_was_read" in vars(context),
    )
    # The user's Dataset may change as it is read, such as by drawing from its own generator.
    if not experiment.dataset.code or all(isinstance(s, TensorSplit) for s in splits.values()):
        cache[seeded_key if seeded else key] = loaded
    return loaded


def _lasting_cache(caches: dict[str, dict[Any, Any]] | None, options: str) -> dict[Any, Any]:
    if caches is None:
        return {}
    kept = caches[options] = caches.pop(options, {})
    for oldest in list(caches)[:-_MOST_CACHES]:
        del caches[oldest]
    return kept


def checked_splits(data: Data) -> dict[str, Split]:
    given = {"train": data.train, "validation": data.validation, "test": data.test}
    splits = {name: _split(name, rows, data) for name, rows in given.items() if rows is not None}
    if not len(splits["train"]):
        raise InputError("dataset: it has no training rows")
    try:
        json.dumps([dict(data.state), dict(data.extra)], allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"dataset: `state` and `extra` must be JSON values: {error}") from error
    return {name: split for name, split in splits.items() if len(split)}


def _as_data(built: Any) -> Data:
    if isinstance(built, Data):
        return built
    if isinstance(built, tuple | list) and len(built) == 2 and not _is_array(built[0]):
        return Data(train=built[0], test=built[1], classes=getattr(built[0], "classes", None))
    return Data(train=built, classes=getattr(built, "classes", None))


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _split(name: str, rows: Any, data: Data) -> Split:
    if type(rows) is TensorDataset and not data.collate:
        rows = rows.tensors
    if isinstance(rows, tuple | list) and rows and all(map(_is_array, rows)) and not data.collate:
        tensors = tuple(_tensor(array) for array in rows)
        counts = [len(tensor) if tensor.ndim else 0 for tensor in tensors]
        if len(set(counts)) > 1:
            raise InputError(f"dataset: the {name} inputs and targets differ in rows: {counts}")
        return TensorSplit(rows=torch.arange(counts[0]), tensors=tensors)
    by_index = isinstance(rows, Sized) and hasattr(rows, "__getitem__")
    if not by_index or isinstance(rows, IterableDataset | str | dict):
        raise InputError(
            f"dataset: the {name} split is a {type(rows).__name__}. Give an (inputs, targets) "
            "pair of tensors, or a Dataset with __len__ and __getitem__ (not a DataLoader)."
        )
    return DatasetSplit(rows=torch.arange(len(rows)), dataset=rows, collate=data.collate)


def _tensor(array: Any) -> Tensor:
    return (array if isinstance(array, Tensor) else torch.tensor(array.__array__())).detach().cpu()


def fingerprint(splits: Mapping[str, Split]) -> str:
    return sha256(_sampled(splits))


def _sampled(splits: Mapping[str, Split]) -> dict[str, Tensor]:
    """Every row of tensors; a Dataset's length and a sample, as reading all may be slow."""
    tensors: dict[str, Tensor] = {}
    for name, split in splits.items():
        if isinstance(split, TensorSplit):
            found = list(split.tensors)
        else:
            sample = split.rows[:: max(1, len(split) // _SAMPLED_ROWS)]
            found = [torch.tensor(len(split)), *leaves(split.take(sample))]
        tensors |= {f"{name}/{i}": tensor for i, tensor in enumerate(found)}
    return tensors


def _fingerprints(splits: Mapping[str, Split], generators: Generators) -> tuple[str, str | None]:
    """The second is for a Dataset with a generator of its own, and leaves out what that changes."""
    readings = []
    for _ in range(2):
        # A Dataset's random transforms must give the same sample whatever the run's seed.
        generators.seed(0)
        readings.append(_sampled(splits))
    first, second = readings
    steady = {
        name: tensor
        for name, tensor in first.items()
        if tensor is (again := second.get(name, tensor))
        or sha256({"": tensor}) == sha256({"": again})
    }
    return sha256(first), None if len(steady) == len(first) else sha256(steady)
