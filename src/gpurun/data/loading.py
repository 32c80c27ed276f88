"""Builds the data set under the run's seed, checks its splits and fingerprints them."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.data import Context, Data, DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.holding_out import Fold, HeldOutLog, Mask
from gpurun.contract.messages import Inbox, Message
from gpurun.data.caching import Cache, may_swap_transforms
from gpurun.data.kept_files import KeptFiles
from gpurun.data.kinds.split import Split
from gpurun.data.labels import in_trained_order
from gpurun.data.making_splits import as_data, checked_splits, streams_among
from gpurun.data.repeats import Repeats
from gpurun.data.stream_preview import StreamNeeds
from gpurun.devices.active import ActiveDevice
from gpurun.runtime.randomness import Generators, derive
from gpurun.runtime.runtime import Runtime
from gpurun.store.folder import RunFolder
from gpurun.store.tensors import sha256

# A sweep's trial loads its own data, and that of the setting it is checked against.
_MOST_CACHES = 2


@dataclass(frozen=True, kw_only=True)
class Inherited:
    """What the data set gets from the run that is resumed, or that start_from names."""

    info: DataInfo | None = None
    state: Mapping[str, Any] | None = None
    """None unless that run had the same data set."""
    folder: RunFolder | None = None
    """Where that data set's files are kept."""
    is_resumed: bool = False
    held_out: Sequence[Mask] = ()
    """The rows that the data set held out, which a resumed run does not draw again."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadedData:
    """What a data set built, with its rows checked and fingerprinted."""

    data: Data
    splits: Mapping[str, Split]
    fingerprint: str
    steady_fingerprint: str | None
    """For a Dataset that reads differently each time: of the parts that stay the same."""
    undivided: str | None
    """A fingerprint that all seeds share. None where the seed may have drawn the rows."""
    depends_on_seed: bool
    follows_state: bool
    """It has looked at the `Context.state` of an earlier run."""
    held_out: Sequence[Mask] = ()
    """The rows that it held out through its Context."""
    messages: Sequence[Message] = ()
    """From the loading. Each run that uses this data sends them."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """What it keeps in the run."""

    def has_steady_parts(self, steady_fingerprint: str | None) -> bool:
        """Whether it is the Dataset of that fingerprint, as far as its random reading shows."""
        return steady_fingerprint is not None and steady_fingerprint == self.steady_fingerprint

    @property
    def is_in_memory(self) -> bool:
        return all(split.is_in_memory for split in self.splits.values())

    @cached_property
    def row_digests(self) -> dict[str, NDArray[np.uint64]] | None:
        """By split, a digest of each row's inputs. None unless all splits have them."""
        digests = {}
        for name, split in self.splits.items():
            of_split = split.row_digests()
            if of_split is None:
                return None
            digests[name] = of_split
        return digests

    @cached_property
    def repeats(self) -> Repeats:
        return Repeats(data=self.data, splits=self.splits, row_digests=self.row_digests)


def import_model(
    experiment: Experiment, generators: Generators, device: ActiveDevice | None
) -> None:
    """Imports the model's file afresh, before any other of the user's code.

    A model that the file makes at once gets its weights here. The file may draw the data as well,
    which the folds of a cross-validation must share. Without a device, the model is for a caller
    to keep.
    """
    seed = experiment.data_seed if experiment.dataset.code else experiment.seed
    seed_again = partial(generators.seed, seed)
    if device:
        experiment.loader.start_afresh(str(device.torch_device), seed_again)
    else:
        experiment.loader.start_afresh("cpu", seed_again, outlives_the_call=True)
    if experiment.model.code:
        experiment.model.code.module()


def fold_of(experiment: Experiment, log: HeldOutLog | None = None) -> Fold | None:
    count = experiment.train.folds
    if not count:
        return None
    index = experiment.seed % count
    return Fold(index=index, count=count, seed=experiment.data_seed, _held_out=log)


def load(
    experiment: Experiment,
    dataset: Part,
    inherited: Inherited,
    needs: StreamNeeds,
    runtime: Runtime,
) -> LoadedData:
    """Loads the data, or takes it from the run before in this process if that had the same.

    The model's file is imported first, because it may create the data.
    """
    import_model(experiment, runtime.generators, runtime.device)
    key = _key(experiment, dataset, inherited)
    seeded_key = f"{key} {experiment.seed}"
    latest = runtime.context.loaded_data
    loaded: LoadedData | None = latest.get(seeded_key)
    if not loaded and not _may_come_with_the_model(experiment):
        loaded = latest.get(key)
    if not loaded:
        latest.clear()
        loaded = _Loader(experiment, dataset, inherited, runtime).load(needs)
        if _can_be_shared(loaded, dataset):
            kept_as = seeded_key if loaded.depends_on_seed else key
            latest[kept_as] = loaded
    # So that what is built next draws the same either way.
    runtime.generators.seed(0)
    return loaded


def _key(experiment: Experiment, dataset: Part, inherited: Inherited) -> str:
    """Returns all that the loaded data depends on, apart from the seed."""
    settings = experiment.train
    reading = [settings.cache, settings.workers, settings.folds, may_swap_transforms(experiment)]
    info = asdict(inherited.info) if inherited.info else None
    coding = [info, inherited.state, inherited.is_resumed, inherited.held_out]
    return json.dumps([dataset.table(), reading, coding, experiment.has_old_rules])


def _may_come_with_the_model(experiment: Experiment) -> bool:
    """Whether the model's file may make the data, under the seed."""
    parts = (experiment.dataset, experiment.model)
    return all(part.code and not part.code.is_live for part in parts)


def _can_be_shared(loaded: LoadedData, dataset: Part) -> bool:
    """Whether a second run would find the data as the first did."""
    if streams_among(loaded.splits) or any(split.loader for split in loaded.splits.values()):
        return False
    # The user's Dataset may change as it is read, such as by drawing from its own generator.
    return loaded.is_in_memory or not dataset.code


class _WatchedContext(Context):
    """Notices which of its fields the data set reads.

    The seed is read early if that is before `hold_out` has been given the rows.
    """

    def __getattribute__(self, name: str) -> Any:
        if name in ("seed", "fold", "state"):
            vars(self)[f"{name}_was_read"] = True
        if name == "seed" and not (self._held_out and self._held_out.rows_digest):
            vars(self)["early_seed_was_read"] = True
        return super().__getattribute__(name)


class _Built(NamedTuple):
    """One call of the data set's `build`."""

    data: Data
    context: Context
    has_drawn: bool
    """From the global random generators."""
    held_out: Sequence[Mask]
    rows_digest: str | None
    """Of the rows that it gave to `hold_out`."""

    def has_read(self, name: str) -> bool:
        return f"{name}_was_read" in vars(self.context)

    def undivided(self, splits: Mapping[str, Split]) -> str | None:
        """Returns `rows_digest`, if it covers all rows and the seed has only divided them."""
        if self.has_drawn or self.has_read("early_seed") or not self.held_out:
            return None
        rows = sum(split.length or math.inf for split in splits.values())
        if rows > self.held_out[0].rows:
            return None
        return self.rows_digest


class _Loader:
    """Loads the data anew."""

    def __init__(
        self, experiment: Experiment, dataset: Part, inherited: Inherited, runtime: Runtime
    ) -> None:
        self._experiment = experiment
        self._dataset = dataset
        self._inherited = inherited
        self._runtime = runtime
        self._files = KeptFiles("dataset", inherited.folder, restoring=inherited.is_resumed)
        self._cache = _lasting_cache(runtime.context.data_caches, json.dumps(dataset.table()))

    def load(self, needs: StreamNeeds) -> LoadedData:
        """Builds the data set, makes and fingerprints its splits, and caches their rows."""
        experiment = self._experiment
        generators = self._runtime.generators
        built = self._build()
        took_fold = bool(experiment.train.folds) and built.has_read("fold")
        if experiment.train.folds and built.data.validation is not None and not took_fold:
            problem = "the data has validation rows of its own. Use those alone."
            raise InputError(problem, key="train.folds")
        took_seed = built.has_read("seed") or built.has_drawn or took_fold
        splits: Mapping[str, Split] = checked_splits(built.data, needs)

        previewed = streams_among(splits)
        if previewed:
            # The preview may have moved a stream. Every split is taken anew, since a second call
            # may also divide the rows in another way.
            import_model(experiment, generators, self._runtime.device)
            built = self._build()
            splits = checked_splits(built.data, needs, previewed)

        data = built.data
        if self._inherited.info:
            data, splits = in_trained_order(data, splits, self._inherited.info)
        whole, steady = _fingerprints(data, splits, generators)
        undivided: str | None = steady or whole
        if _may_come_with_the_model(experiment):
            undivided = None
        elif took_seed:
            undivided = built.undivided(splits)
        with Inbox() as inbox:
            splits = Cache(experiment, self._runtime, has_own_generator=bool(steady)).keep(splits)
        return LoadedData(
            data=data,
            splits=splits,
            fingerprint=whole,
            steady_fingerprint=steady,
            undivided=undivided,
            depends_on_seed=took_seed or _may_come_with_the_model(experiment),
            follows_state=self._inherited.state is not None and built.has_read("state"),
            held_out=built.held_out,
            messages=[*(Message("note", text) for text in data.notes), *inbox.take()],
            files=self._files.contents,
        )

    def _build(self) -> _Built:
        """Calls the data set's `build` under the data's seed, and notes what it has used."""
        inherited = self._inherited
        seed = self._experiment.data_seed
        log = HeldOutLog(inherited.held_out, self._experiment.has_old_rules)
        classes = None
        if inherited.info and inherited.state is not None:
            classes = inherited.info.classes
        generators = self._runtime.generators
        generators.seed(derive(seed, "data"))
        before = sha256(generators.state())
        with self._files.context(
            seed,
            _WatchedContext,
            cache=self._cache,
            fold=fold_of(self._experiment, log),
            state=copy.deepcopy(inherited.state),
            classes=classes,
            _held_out=log,
        ) as context:
            data = as_data(self._dataset.build(context))
        if self._experiment.has_old_rules and data.task == "multi-label":
            # That task did not exist, and a data set called such targets a regression.
            data = replace(data, task="regression")
        has_drawn = sha256(generators.state()) != before
        return _Built(data, context, has_drawn, log.masks, log.rows_digest)


def _lasting_cache(caches: dict[str, dict[Any, Any]] | None, options: str) -> dict[Any, Any]:
    """Returns the `Context.cache` for these options, and forgets the least recently used."""
    if caches is None:
        return {}
    cache = caches.pop(options, {})
    caches[options] = cache
    for oldest in list(caches)[:-_MOST_CACHES]:
        del caches[oldest]
    return cache


def fingerprint(splits: Mapping[str, Split]) -> str:
    return sha256(_fingerprinted_tensors(splits))


def _fingerprinted_tensors(splits: Mapping[str, Split]) -> dict[str, Tensor]:
    tensors = {}
    for name, split in splits.items():
        for number, tensor in enumerate(split.fingerprinted_tensors()):
            tensors[f"{name}/{number}"] = tensor
    return tensors


def _fingerprints(
    data: Data, splits: Mapping[str, Split], generators: Generators
) -> tuple[str, str | None]:
    """Returns the fingerprint, and that of the steady parts if two readings differ."""
    if data.fingerprint:
        return data.fingerprint, None
    readings = []
    for _ in range(2):
        # A Dataset's random transforms must give the same sample whatever the run's seed.
        generators.seed(0)
        readings.append(_fingerprinted_tensors(splits))
    first, second = readings
    steady = {}
    for name, tensor in first.items():
        split = splits[name.partition("/")[0]]
        if split.is_repeatable and _is_same(tensor, second.get(name, tensor)):
            steady[name] = tensor
    if len(steady) == len(first):
        return sha256(first), None
    return sha256(first), sha256(steady)


def _is_same(tensor: Tensor, other: Tensor) -> bool:
    """Compares bytes, so that a NaN equals itself."""
    return tensor is other or sha256({"": tensor}) == sha256({"": other})
