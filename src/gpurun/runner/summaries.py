"""What a run writes down about itself: run.json and data.json."""

import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpurun.components.registry import Entry
from gpurun.data.batches import split_batch, without_extras
from gpurun.data.kinds.split import Split
from gpurun.evaluation.evaluator import MAX_LISTED_ROWS
from gpurun.process import hash_seed
from gpurun.start_from.weights import source_digest
from gpurun.store import migrations, provenance
from gpurun.store.files import FORMAT
from gpurun.store.records import (
    DataIdentity,
    Hashing,
    Json,
    MemoryUse,
    Prediction,
    RunRecord,
    Seconds,
)
from gpurun.training.training import Training
from gpurun.usercode import copies, definitions

_MAX_LISTED_INPUTS = 32
_LISTED_TEXT_LENGTH = 50
# A call of set or hash, or a set in braces, that is neither sorted nor only counted.
_USES_A_SET = re.compile(
    r"""(?<!sorted\() (?<!len\()
    ( (?<![\w.]) (set|frozenset|hash) \( | (?<!["']) \{ [^{}:\n]* (\ for\ |["'],) [^{}:]* \} )""",
    re.VERBOSE,
)


def new_record(training: Training) -> RunRecord:
    """Returns a new run's record. It gets its id and its path with its folder."""
    experiment = training.experiment
    return RunRecord(
        format=FORMAT,
        id="",
        name=experiment.name,
        path="",
        status="running",
        created=provenance.now(),
        tags=list(experiment.tags),
        note=experiment.note,
        variant=experiment.variant,
        experiment=training.setup.document(experiment, training.origin.code.places),
        device=training.runtime.device.describe(),
        engine=training.engine.name,
        threads=training.threads,
        ranks=training.runtime.ranks.size,
        epochs=0,
        steps=0,
        metrics={},
        seconds=Seconds(total=0, setup=0, train=0, evaluate=0),
        memory=MemoryUse(allocated_bytes=0, peak_bytes=0),
        weights_sha256=None,
        parameters=sum(p.numel() for p in training.learner.model.parameters()),
        data=_data_identity(training),
        code_sha256=copies.digest(training.origin.code.files),
        start_from_sha256=source_digest(experiment, training.runtime.context.runs_dir),
        hashing=_hashing(training),
        components=_components(training),
        versions=versions(training),
        hardware=provenance.hardware(),
        notes=[],
        remarks=training.inbox.texts("remark") or None,
    )


def _data_identity(training: Training) -> DataIdentity:
    splits = {"train": training.batch_source.split, **training.splits}
    rows = {name: split.length for name, split in splits.items() if split.length is not None}
    loaded = training.loaded
    return DataIdentity(fingerprint=loaded.fingerprint, rows=rows, undivided=loaded.undivided)


def versions(training: Training) -> dict[str, str]:
    """Returns the version of everything that has been imported, and of the run's plugins."""
    plugins = {entry.distribution: entry.version for entry in _entries(training)}
    return provenance.versions() | plugins


def _hashing(training: Training) -> Hashing | None:
    """Records the hash seed, and whether the user's code may depend on it. None without code."""
    texts = [content.decode(errors="replace") for content in training.origin.code.files.values()]
    if training.experiment.loader.objects.by_name:
        texts += definitions.sources_in_main()
    if not texts:
        return None
    matters = any(map(_USES_A_SET.search, texts))
    return Hashing(seed=hash_seed.given(), sample=hash_seed.sample(), matters=matters)


def _components(training: Training) -> dict[str, list[str]]:
    by_kind: dict[str, set[str]] = {}
    for entry in _entries(training):
        by_kind.setdefault(entry.kind, set()).add(entry.full_name)
    return {kind: sorted(names) for kind, names in by_kind.items()}


def _entries(training: Training) -> list[Entry]:
    """Returns the installed components that the run uses, with the loss that was chosen for it."""
    entries = training.experiment.plugins
    loss = training.setup.loss_part(training.experiment, training.runtime.context.registry)
    if loss and not loss.code:
        entries.append(loss.entry)
    return entries


def conditions(training: Training) -> Json:
    """Returns what decides a result's last bits, besides the experiment."""
    return {
        "device": training.runtime.device.describe().as_json(),
        "engine": training.engine.name,
        "threads": training.threads,
        "ranks": training.runtime.ranks.size,
        "torch": str(torch.__version__),
        **training.batch_source.conditions,
        migrations.SEEDS_EACH_BATCH: True,
    }


def data_part(training: Training) -> Json:
    """Returns the contents of data.json."""
    keeps_features = bool(training.batch_source.frozen_body)
    trace = replace(training.origin.trace, keeps_features=keeps_features)
    return training.setup.as_json() | trace.as_json()


def raw_inputs(split: Split, positions: Tensor) -> Tensor | None:
    """Returns these rows' inputs before preprocessing, if they are one tensor."""
    inputs = without_extras(split_batch(split.take_at(positions))[0])
    return inputs.cpu() if isinstance(inputs, Tensor) else None


def plain_values(values: Tensor) -> Any:
    """Converts to short JSON: whole numbers as such, a lone number unlisted, NaN as null."""
    if values.ndim and len(values) == 1:
        return plain_values(values[0])
    if values.ndim:
        return [plain_values(value) for value in values]
    number = float(values)
    if not math.isfinite(number):
        return None
    if number.is_integer():
        return int(number)
    digits = 7 if values.dtype == torch.float32 else 15
    return float(f"{number:.{digits}g}")


def truth_table(training: Training) -> list[Prediction] | None:
    """Lists each test row with its prediction, where there are only a few."""
    split = training.splits.get("test")
    evaluation = training.evaluations.get("test")
    if split is None or evaluation is None or "prediction" not in evaluation.rows:
        return None
    if len(split) > MAX_LISTED_ROWS or not split.has_row_numbers:
        return None
    classes = training.setup.info.classes or ()

    def shown(value: Tensor) -> Any:
        if not value.is_floating_point() and 0 <= value < len(classes):
            return classes[int(value)]
        return plain_values(value)

    rows = zip(
        _listed_inputs(training, split),
        evaluation.rows["target"],
        evaluation.rows["prediction"],
        strict=True,
    )
    return [
        Prediction(input=inputs, target=shown(target), prediction=shown(prediction))
        for inputs, target, prediction in rows
    ]


def _listed_inputs(training: Training, test: Split) -> list[Any]:
    """Returns each test row's text or numbers, or None for a row that is too large to list."""
    positions = torch.arange(len(test))
    texts = texts_of(training, "test", positions, _LISTED_TEXT_LENGTH)
    if texts:
        return [[text] for text in texts]
    inputs = raw_inputs(test, positions)
    if inputs is None or inputs[0].numel() > _MAX_LISTED_INPUTS:
        return [None] * len(test)
    return [list(map(plain_values, row.flatten())) for row in inputs]


def given_split(training: Training, name: str) -> str:
    """Names the data set's split that these rows come from: "train", if gpurun held them out."""
    return name if name in training.loaded.splits else "train"


def texts_of(training: Training, name: str, positions: Tensor, length: int) -> list[str]:
    """Returns these rows as the data set shows them, cut to a length. Empty if it shows none."""
    texts = training.loaded.data.texts.get(given_split(training, name))
    if not texts:
        return []
    shown = []
    for row in training.splits[name].rows[positions].tolist():
        text = str(texts[row])
        if len(text) > length:
            text = f"{text[:length]}..."
        shown.append(text)
    return shown
