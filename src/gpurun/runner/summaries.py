"""What a run writes down about itself: run.json and data.json."""

import hashlib
import math
import platform
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from gpurun.data.batches import split_batch
from gpurun.data.splits import Split
from gpurun.evaluation.evaluator import MAX_LISTED_ROWS
from gpurun.store import provenance
from gpurun.store.files import FORMAT
from gpurun.store.records import DataIdentity, Json, MemoryUse, Prediction, RunRecord, Seconds
from gpurun.training.training import Training

_MAX_LISTED_INPUTS = 32
_LISTED_TEXT_LENGTH = 50

SEEDS_EACH_BATCH = "seeds_each_batch"
"""Absent from a checkpoint whose Dataset drew from the training's own generators."""


def new_record(training: Training) -> RunRecord:
    """Without its id and path, until it has a folder."""
    experiment = training.experiment
    code = {n: c for n, c in sorted(training.code.files.items()) if n.endswith(".py")}
    return RunRecord(
        format=FORMAT,
        id="",
        name=experiment.name,
        path="",
        status="running",
        created=provenance.now(),
        experiment=experiment.document(training.code.folders),
        device=training.runtime.device.describe(),
        engine=training.engine.name,
        threads=torch.get_num_threads(),
        ranks=training.runtime.ranks.size,
        epochs=0,
        steps=0,
        metrics={},
        seconds=Seconds(total=0, setup=0, train=0, evaluate=0),
        memory=MemoryUse(allocated_bytes=0, peak_bytes=0),
        weights_sha256=None,
        parameters=sum(p.numel() for p in training.learner.model.parameters()),
        data=data_identity(training),
        code_sha256=hashlib.sha256(repr(code).encode()).hexdigest() if code else None,
        versions={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "gpurun": provenance.gpurun_version(),
            **{entry.distribution: entry.version for entry in experiment.plugins},
        },
        hardware=provenance.hardware(),
        notes=[],
        remarks=training.inbox.texts("remark") or None,
    )


def data_identity(training: Training) -> DataIdentity:
    splits = {"train": training.batch_source.split, **training.splits}
    rows = {name: split.length for name, split in splits.items() if split.length is not None}
    return DataIdentity(fingerprint=training.loaded.fingerprint, rows=rows)


def conditions(training: Training) -> Json:
    """What, besides the experiment, decides a result's last bits."""
    split = training.batch_source.split
    return {
        **({"workers": split.workers(training.experiment.train.workers)} if split.stream else {}),
        "device": training.runtime.device.describe().as_json(),
        "engine": training.engine.name,
        "threads": torch.get_num_threads(),
        "ranks": training.runtime.ranks.size,
        "torch": str(torch.__version__),
        "kept features": bool(training.batch_source.frozen_body),
        SEEDS_EACH_BATCH: True,
    }


def data_part(training: Training) -> Json:
    """All that rebuilding the model and reading new inputs takes, without the training data."""
    batch_source = training.batch_source
    inputs = raw_inputs(batch_source.split, torch.arange(1))
    rows: Json = {"row": None}
    if inputs is not None:
        row = {"shape": list(inputs.shape[1:]), "dtype": str(inputs.dtype).removeprefix("torch.")}
        # Rows that need a `collate` may differ in shape.
        if not training.loaded.data.collate:
            rows["row"] = row
        elif inputs.ndim == 2 and not inputs.is_floating_point():
            rows["tokens"] = row
    pair = training.loaded.data.train
    if isinstance(pair, tuple | list) and hasattr(pair[0], "columns"):
        rows["input_columns"] = list(map(str, pair[0].columns))
    return {
        "info": asdict(training.info),
        "state": dict(training.loaded.data.state),
        "preprocess": batch_source.preprocessor.spec.stored(),
        "decoder": asdict(training.decoder),
        **rows,
        **({"whole_batches": True} if batch_source.split.comes_whole else {}),
        **({"keeps_features": True} if batch_source.frozen_body else {}),
        **({"target_names": list(names)} if (names := training.loaded.data.target_names) else {}),
        **training.lineage,
    }


def raw_inputs(split: Split, positions: Tensor) -> Tensor | None:
    inputs = split_batch(split.take(split.rows[positions].to(split.device)))[0]
    return inputs.cpu() if isinstance(inputs, Tensor) else None


def plain_values(values: Tensor) -> Any:
    """Short JSON: whole numbers as such, a lone number without its list, null for NaN."""
    if values.ndim:
        return plain_values(values[0]) if len(values) == 1 else [plain_values(v) for v in values]
    number = float(values)
    if not math.isfinite(number):
        return None
    digits = 7 if values.dtype == torch.float32 else 15
    return int(number) if number.is_integer() else float(f"{number:.{digits}g}")


def truth_table(training: Training) -> list[Prediction] | None:
    split, found = training.splits.get("test"), training.evaluations.get("test")
    if split is None or not found or len(split) > MAX_LISTED_ROWS or "prediction" not in found.rows:
        return None
    if not split.finds_rows:
        return None
    inputs, classes = raw_inputs(split, torch.arange(len(split))), training.info.classes
    small = inputs is not None and inputs[0].numel() <= _MAX_LISTED_INPUTS

    def shown(value: Tensor) -> Any:
        is_label = not value.is_floating_point() and 0 <= value < len(classes or ())
        return classes[int(value)] if classes and is_label else plain_values(value)

    listed: list[Any] = [None] * len(split)
    if texts := texts_of(training, "test", torch.arange(len(split)), _LISTED_TEXT_LENGTH):
        listed = [[text] for text in texts]
    elif inputs is not None and small:
        listed = [[plain_values(value) for value in row.flatten()] for row in inputs]
    return [
        Prediction(input=row, target=shown(target), prediction=shown(prediction))
        for row, target, prediction in zip(
            listed, found.rows["target"], found.rows["prediction"], strict=True
        )
    ]


def texts_of(training: Training, name: str, positions: Tensor, length: int) -> list[str]:
    loaded = training.loaded
    if not (texts := loaded.data.texts.get(name if name in loaded.splits else "train")):
        return []
    whole = (str(texts[row]) for row in training.splits[name].rows[positions].tolist())
    return [text if len(text) <= length else f"{text[:length]}..." for text in whole]
