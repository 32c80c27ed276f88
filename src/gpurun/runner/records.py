"""What a run writes down about itself: run.json, data.json and evaluation.json."""

import base64
import hashlib
import io
import math
import platform
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from gpurun.assembly.assemble import Assembly
from gpurun.store import provenance
from gpurun.store.files import FORMAT
from gpurun.store.folder import Record
from gpurun.training.batches import parts
from gpurun.training.evaluation import MAX_LISTED_ROWS
from gpurun.training.splits import Split

_MAX_LISTED_INPUTS = 32
_MAX_CONFUSED_CLASSES = 100
_MISTAKES = 24
_THUMBNAIL = (96, 96)


def new_record(assembly: Assembly) -> Record:
    experiment, training = assembly.experiment, assembly.training
    code = {n: c for n, c in sorted(assembly.code.files.items()) if n.endswith(".py")}
    return {
        "format": FORMAT,
        "id": "",
        "name": experiment.name,
        "path": "",
        "status": "running",
        "created": provenance.now(),
        "experiment": experiment.document(assembly.code.folders),
        **conditions(assembly),
        "epochs": 0,
        "steps": 0,
        "metrics": {},
        "seconds": dict.fromkeys(("total", "setup", "train", "evaluate"), 0.0),
        "memory": {"allocated_bytes": 0, "peak_bytes": 0},
        "weights_sha256": None,
        "parameters": sum(p.numel() for p in training.learner.model.parameters()),
        "data": data_identity(assembly),
        **({"code_sha256": hashlib.sha256(repr(code).encode()).hexdigest()} if code else {}),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "gpurun": provenance.gpurun_version(),
            **{entry.distribution: entry.version for entry in experiment.plugins},
        },
        "hardware": provenance.hardware(),
        "notes": [],
    }


def data_identity(assembly: Assembly) -> Record:
    splits = {"train": assembly.training.feed.split, **assembly.training.splits}
    rows = {name: len(split) for name, split in splits.items()}
    return {"fingerprint": assembly.loaded.fingerprint, "rows": rows}


def conditions(assembly: Assembly) -> Record:
    """What, besides the experiment, decides a result's last bits."""
    training = assembly.training
    return {
        "device": training.placement.describe(),
        "engine": training.engine.name,
        "threads": torch.get_num_threads(),
        "ranks": training.feed.ranks.size,
    }


def data_part(assembly: Assembly) -> Record:
    """All that rebuilding the model and reading new inputs takes, without the training data."""
    feed = assembly.training.feed
    inputs = parts(_first_row(feed.split))[0]
    row = None
    # Rows that need a `collate` may differ in shape.
    if isinstance(inputs, Tensor) and not assembly.loaded.data.collate:
        row = {"shape": list(inputs.shape[1:]), "dtype": str(inputs.dtype).removeprefix("torch.")}
    return {
        "info": asdict(assembly.info),
        "state": dict(assembly.loaded.data.state),
        "preprocess": feed.preprocessor.recipe.stored(),
        "decoder": asdict(assembly.training.evaluate.decoder),
        "row": row,
    }


def _first_row(split: Split) -> Any:
    return split.take(split.rows[:1].to(split.device))


def _raw_inputs(split: Split, positions: Tensor) -> Tensor | None:
    inputs = parts(split.take(split.rows[positions].to(split.device)))[0]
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


def truth_table(assembly: Assembly) -> list[Record] | None:
    split, found = assembly.training.splits.get("test"), assembly.training.evaluations.get("test")
    if split is None or not found or len(split) > MAX_LISTED_ROWS or "prediction" not in found.rows:
        return None
    inputs, classes = _raw_inputs(split, torch.arange(len(split))), assembly.info.classes
    small = inputs is not None and inputs[0].numel() <= _MAX_LISTED_INPUTS

    def shown(value: Tensor) -> Any:
        is_label = not value.is_floating_point() and 0 <= value < len(classes or ())
        return classes[int(value)] if classes and is_label else plain_values(value)

    return [
        {
            "input": [plain_values(v) for v in inputs[i].flatten()]
            if small and inputs is not None
            else None,
            "target": shown(found.rows["target"][i]),
            "prediction": shown(found.rows["prediction"][i]),
        }
        for i in range(len(split))
    ]


def evaluation_part(assembly: Assembly) -> Record | None:
    """What `report` shows of a classifier, stored so that it needs neither the model nor data."""
    training, info = assembly.training, assembly.info
    name = next((n for n in ("test", "validation") if n in training.evaluations), None)
    if not name or "confidence" not in (rows := training.evaluations[name].rows):
        return None
    target, predicted = rows["target"], rows["prediction"]
    count = max(2, info.outputs, int(predicted.max()) + 1)
    names = [*(info.classes or ()), *map(str, range(len(info.classes or ()), count))]
    labelled = (target >= 0) & (target < count)
    part: Record = {"split": name, "classes": names}
    if count <= _MAX_CONFUSED_CLASSES:
        cells = torch.bincount((target * count + predicted)[labelled], minlength=count * count)
        part["confusion"] = cells.view(count, count).tolist()
    wrong = ((target != predicted) & labelled).nonzero().flatten()
    worst = wrong[rows["confidence"][wrong].argsort(descending=True, stable=True)[:_MISTAKES]]
    images = _raw_inputs(training.splits[name], worst) if len(worst) else None
    if images is not None and images.ndim == 4 and images.shape[1] in (1, 3):
        part["mistakes"] = [
            {
                "row": int(row),
                "target": int(target[row]),
                "prediction": int(predicted[row]),
                "confidence": round(float(rows["confidence"][row]), 4),
                "png": _png(image),
            }
            for row, image in zip(worst, images, strict=True)
        ]
    return part


def _png(image: Tensor) -> str:
    from PIL import Image

    if image.dtype != torch.uint8:
        image = image.float().nan_to_num()
        low, high = min(0.0, float(image.min())), max(1.0, float(image.max()))
        image = ((image - low) / (high - low) * 255).round().byte()
    picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).contiguous().numpy())
    picture.thumbnail(_THUMBNAIL)
    picture.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
