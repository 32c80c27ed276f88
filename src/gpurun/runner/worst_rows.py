"""evaluation.json: where the model goes wrong, so that `report` needs neither it nor the data."""

import base64
from itertools import zip_longest

import torch
from torch import Tensor

from gpurun.runner.summaries import raw_inputs, texts_of
from gpurun.store import media
from gpurun.store.records import Json
from gpurun.training.training import Training

_MAX_CONFUSED_CLASSES = 100
_MISTAKES = 24
_THUMBNAIL_SIDE = 96
_TEXT_LENGTH = 400
_PLOTTED_ROWS = 1000
_PLOTTED_TARGETS = 6


def evaluation_part(training: Training) -> Json | None:
    name = training.reported_split
    if not name or "prediction" not in (rows := training.evaluations[name].rows):
        return None
    if "confidence" in rows:
        return _of_classes(training, name, rows)
    is_table = training.loaded.data.tabular and training.setup.info.task == "regression"
    return _of_numbers(training, name, rows) if is_table else None


def _of_numbers(training: Training, name: str, rows: dict[str, Tensor]) -> Json:
    targets, predictions = (
        rows[key].reshape(len(rows[key]), -1) for key in ("target", "prediction")
    )
    names, outputs = training.loaded.data.target_names or (), []
    for column in range(min(targets.shape[1], _PLOTTED_TARGETS)):
        target, predicted = targets[:, column], predictions[:, column]
        worst = (predicted - target).abs().argsort(descending=True, stable=True)[:_MISTAKES]
        spread = torch.linspace(0, len(target) - 1, min(len(target), _PLOTTED_ROWS)).round().long()
        plotted = torch.cat([spread, worst]).unique()
        lines = _lines(training, name, worst)
        outputs.append(
            {
                "name": names[column] if names else f"output {column + 1}",
                "points": [_pair(target, predicted, row) for row in plotted],
                "worst": [
                    {"row": int(row), "line": line, "point": _pair(target, predicted, row)}
                    for row, line in zip_longest(worst, lines)
                ],
            }
        )
    return {"split": name, "rows": len(targets), "outputs": outputs}


def _pair(target: Tensor, predicted: Tensor, row: Tensor) -> list[float]:
    # Scaling there and back has blurred the digits beyond float32's.
    return [float(f"{float(values[row]):.7g}") for values in (target, predicted)]


def _lines(training: Training, name: str, positions: Tensor) -> list[int]:
    loaded = training.loaded
    lines = loaded.data.lines.get(name if name in loaded.splits else "train", ())
    rows = training.splits[name].rows[positions].tolist() if len(lines) else []
    return [int(lines[row]) for row in rows]


def _of_classes(training: Training, name: str, rows: dict[str, Tensor]) -> Json:
    info = training.setup.info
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


def _shown(training: Training, name: str, positions: Tensor) -> list[Json]:
    """These rows of a split as texts, lines of a file or pictures, if they are any."""
    if not (split := training.splits[name]).has_row_numbers:
        return []
    if texts := texts_of(training, name, positions, _TEXT_LENGTH):
        return [{"text": text} for text in texts]
    if lines := _lines(training, name, positions):
        return [{"line": line} for line in lines]
    images = raw_inputs(split, positions)
    if images is None or images.ndim != 4 or images.shape[1] not in (1, 3):
        return []
    return [{"png": _thumbnail(image)} for image in images]


def _thumbnail(image: Tensor) -> str:
    return base64.b64encode(media.png(media.as_pixels(image[None]), _THUMBNAIL_SIDE)).decode()
