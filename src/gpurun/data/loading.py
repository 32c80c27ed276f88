"""Builds the data set under the run's seed, and fingerprints its rows."""

import copy
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpurun.config.experiment import Experiment
from gpurun.contract.data import Context
from gpurun.contract.errors import InputError
from gpurun.data.batches import leaves
from gpurun.data.caching import Cache, may_swap_transforms
from gpurun.data.class_order import in_trained_places
from gpurun.data.kept_files import KeptFiles
from gpurun.data.making_splits import as_data, checked_splits
from gpurun.data.splits import LoadedData, Split, TensorSplit
from gpurun.data.stream_preview import Needs
from gpurun.model.building import import_model
from gpurun.optim.building import counts_epochs, to_count_steps
from gpurun.runtime.randomness import Generators, derive
from gpurun.runtime.runtime import Runtime
from gpurun.setup.model_defaults import as_trained
from gpurun.setup.task import fold_of
from gpurun.start_from.weights import EarlierRun
from gpurun.store.tensors import sha256

_SAMPLED_ROWS = 64
# A sweep's trial loads its own data, and that of the setting it is checked against.
_MOST_CACHES = 2


class _WatchedContext(Context):
    """Notices whether the rows depend on the seed, the fold, and an earlier run's state."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("seed", "fold", "state"):
            vars(self)[f"{name}_was_read"] = True
        return super().__getattribute__(name)


def load(experiment: Experiment, runtime: Runtime, earlier: EarlierRun | None = None) -> LoadedData:
    """Also imports the model's file, since that may make the data as well.

    `earlier` is by default the run that start_from names.
    """
    generators, cache = runtime.generators, runtime.context.loaded_data
    earlier = earlier or EarlierRun.find(experiment, runtime.context.runs_dir)
    experiment = as_trained(experiment, earlier)
    import_model(experiment, generators)
    fold, data_seed = fold_of(experiment), experiment.data_seed
    # The model's file may make the data, under the seed.
    seeded = all(p.code and not p.code.is_live for p in (experiment.dataset, experiment.model))
    options = json.dumps(experiment.dataset.table())
    inherited, files = {}, KeptFiles("dataset")
    if earlier and earlier.has(experiment.dataset):
        inherited = {"state": copy.deepcopy(earlier.data["state"]), "classes": earlier.info.classes}
        files = KeptFiles("dataset", earlier.folder, restoring=earlier.is_resumed)
    reading = experiment.train.cache, experiment.train.workers, may_swap_transforms(experiment)
    coding = inherited, files.restoring, experiment.train.folds
    key = json.dumps([options, reading, coding, earlier and earlier.data["info"]])
    seeded_key = f"{key} {experiment.seed}"
    if found := (not seeded and cache.get(key)) or cache.get(seeded_key):
        assert isinstance(found, LoadedData)
        # As below, so that what is built next draws the same either way.
        generators.seed(0)
        return found
    cache.clear()
    generators.seed(derive(data_seed, "data"))
    untouched = sha256(generators.state())
    kept = _lasting_cache(runtime.context.data_caches, options)
    new_context = partial(
        files.context, data_seed, _WatchedContext, cache=kept, fold=fold, **inherited
    )
    with new_context() as context:
        data = as_data(experiment.dataset.build(context))
    seeded |= "seed_was_read" in vars(context) or sha256(generators.state()) != untouched
    seeded |= (took_fold := bool(fold) and "fold_was_read" in vars(context))
    if fold and data.validation is not None and not took_fold:
        raise InputError(
            "the data has validation rows of its own. Use those alone.", key="train.folds"
        )
    splits: Mapping[str, Split] = checked_splits(data, _needs(experiment, earlier))
    if any(split.stream for split in splits.values()):
        import_model(experiment, generators)
        generators.seed(derive(data_seed, "data"))
        # The survey may have moved a stream. Every split is taken anew, since a second call may
        # also part the rows in another way.
        with new_context() as context:
            data = as_data(experiment.dataset.build(context))
        splits = checked_splits(data, _needs(experiment, earlier), surveyed=splits)
    if earlier:
        data, splits = in_trained_places(data, splits, earlier.info)
    own, steady = (
        (data.fingerprint, None) if data.fingerprint else _fingerprints(splits, generators)
    )
    splits = (row_cache := Cache(experiment, runtime, has_own_generator=bool(steady))).keep(splits)
    generators.seed(0)
    loaded = LoadedData(
        data=data,
        splits=splits,
        fingerprint=own,
        steady_fingerprint=steady,
        depends_on_seed=seeded,
        follows_state=bool(inherited) and "state_was_read" in vars(context),
        warnings=row_cache.warnings,
        files=files.contents,
    )
    # The user's Dataset may change as it is read, such as by drawing from its own generator.
    may_change = experiment.dataset.code and not all(
        isinstance(s, TensorSplit) for s in splits.values()
    )
    if not (may_change or any(split.stream or split.loader for split in splits.values())):
        cache[seeded_key if seeded else key] = loaded
    return loaded


def _lasting_cache(caches: dict[str, dict[Any, Any]] | None, options: str) -> dict[Any, Any]:
    if caches is None:
        return {}
    kept = caches[options] = caches.pop(options, {})
    for oldest in list(caches)[:-_MOST_CACHES]:
        del caches[oldest]
    return kept


def _needs(experiment: Experiment, earlier: EarlierRun | None) -> Needs:
    train, an_end = experiment.train, {}
    if not train.evaluate_batches and experiment.is_scored:
        scored = ("validation", "test") if experiment.trains else ("train", "validation", "test")
        an_end = dict.fromkeys(scored, "set train.evaluate_batches")
    if experiment.trains and not train.steps:
        an_end["train"] = "set train.steps in place of epochs"
    elif train.batch_size == "all":
        an_end["train"] = "give train.batch_size a number"
    elif counts_epochs(experiment):
        an_end["train"] = f"the scheduler cannot count epochs: {to_count_steps(experiment)}"
    return Needs(an_end, is_patient=bool(earlier and earlier.is_resumed))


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
            taken = [*sample.split(1)][::8] if split.has_whole_batches else [sample]
            found = [torch.tensor(len(split)), *leaves([split.take(each) for each in taken])]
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
    unsteady = [name for name, s in splits.items() if s.stream and not s.stream.is_steady]
    steady = {
        name: tensor
        for name, tensor in first.items()
        if name.partition("/")[0] not in unsteady
        if tensor is (again := second.get(name, tensor))
        or sha256({"": tensor}) == sha256({"": again})
    }
    return sha256(first), None if len(steady) == len(first) else sha256(steady)
