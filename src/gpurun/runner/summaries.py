"""What a run writes down about itself: run.json, data.json and evaluation.json."""

import base64
import hashlib
import math
import platform
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from gpurun.store import media, provenance
from gpurun.store.files import FORMAT
from gpurun.store.records import DataIdentity, Json, MemoryUse, Prediction, RunRecord, Seconds
from gpurun.training.batches import split_batch
from gpurun.training.evaluation import MAX_LISTED_ROWS
from gpurun.training.splits import Split
from gpurun.training.training import Training

_MAX_LISTED_INPUTS = 32
_MAX_CONFUSED_CLASSES = 100
_MISTAKES = 24
_THUMBNAIL_SIDE = 96
_TEXT_LENGTH = 400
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
        remarks=list(training.remarks) or None,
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
    inputs = _raw_inputs(batch_source.split, torch.arange(1))
    rows: Json = {"row": None}
    if inputs is not None:
        row = {"shape": list(inputs.shape[1:]), "dtype": str(inputs.dtype).removeprefix("torch.")}
        # Rows that need a `collate` may differ in shape.
        if not training.loaded.data.collate:
            rows["row"] = row
        elif inputs.ndim == 2 and not inputs.is_floating_point():
            rows["tokens"] = row
    return {
        "info": asdict(training.info),
        "state": dict(training.loaded.data.state),
        "preprocess": batch_source.preprocessor.spec.stored(),
        "decoder": asdict(training.decoder),
        **rows,
        **({"whole_batches": True} if batch_source.split.comes_whole else {}),
        **({"keeps_features": True} if batch_source.frozen_body else {}),
        **training.lineage,
    }


def _raw_inputs(split: Split, positions: Tensor) -> Tensor | None:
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
    inputs, classes = _raw_inputs(split, torch.arange(len(split))), training.info.classes
    small = inputs is not None and inputs[0].numel() <= _MAX_LISTED_INPUTS

    def shown(value: Tensor) -> Any:
        is_label = not value.is_floating_point() and 0 <= value < len(classes or ())
        return classes[int(value)] if classes and is_label else plain_values(value)

    listed: list[Any] = [None] * len(split)
    if texts := _texts(training, "test", torch.arange(len(split)), _LISTED_TEXT_LENGTH):
        listed = [[text] for text in texts]
    elif inputs is not None and small:
        listed = [[plain_values(value) for value in row.flatten()] for row in inputs]
    return [
        Prediction(input=row, target=shown(target), prediction=shown(prediction))
        for row, target, prediction in zip(
            listed, found.rows["target"], found.rows["prediction"], strict=True
        )
    ]


def evaluation_part(training: Training) -> Json | None:
    """What `report` shows of a classifier, stored so that it needs neither the model nor data."""
    info = training.info
    name = next((n for n in ("test", "validation") if n in training.evaluations), None)
    if not name or "confidence" not in (rows := training.evaluations[name].rows):
        return None
    target, predicted = rows["target"], rows["prediction"]
    count = max(2, info.outputs, int(predicted.max()) + 1)
    names = [*(info.classes or ()), *map(str, range(len(info.classes or ()), count))]
    labelled = (target >= 0) & (target < count)
    part: Json = {"split": name, "classes": names}
    if count <= _MAX_CONFUSED_CLASSES:
        cells = torch.bincount((target * count + predicted)[labelled], minlength=count * count)
        part["confusion"] = cells.view(count, count).tolist()
    wrong = ((target != predicted) & labelled).nonzero().flatten()
    worst = wrong[rows["confidence"][wrong].argsort(descending=True, stable=True)[:_MISTAKES]]
    if len(worst) and (shown := _shown(training, name, worst)):
        part["mistakes"] = [
            {
                "row": int(row),
                "target": int(target[row]),
                "prediction": int(predicted[row]),
                "confidence": round(float(rows["confidence"][row]), 4),
                **content,
            }
            for row, content in zip(worst, shown, strict=True)
        ]
    return part


def _texts(training: Training, name: str, positions: Tensor, length: int) -> list[str]:
    loaded = training.loaded
    if not (texts := loaded.data.texts.get(name if name in loaded.splits else "train")):
        return []
    whole = (str(texts[row]) for row in training.splits[name].rows[positions].tolist())
    return [text if len(text) <= length else f"{text[:length]}..." for text in whole]


def _shown(training: Training, name: str, positions: Tensor) -> list[Json]:
    """These rows of a split as texts or as pictures, if they are either."""
    if not (split := training.splits[name]).finds_rows:
        return []
    if texts := _texts(training, name, positions, _TEXT_LENGTH):
        return [{"text": text} for text in texts]
    images = _raw_inputs(split, positions)
    if images is None or images.ndim != 4 or images.shape[1] not in (1, 3):
        return []
    return [{"png": _thumbnail(image)} for image in images]


def _thumbnail(image: Tensor) -> str:
    return base64.b64encode(media.png(media.as_pixels(image[None]), _THUMBNAIL_SIDE)).decode()
