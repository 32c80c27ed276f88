"""Builds evaluation.json: where the model goes wrong, so that `report` needs no model or data."""

import base64
from itertools import zip_longest

import torch
from torch import Tensor

from gpurun.runner.summaries import given_split, raw_inputs, texts_of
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
    """Returns the file's contents for a classifier or a table's regression, and otherwise None."""
    split_name = training.reported_split
    if not split_name:
        return None
    rows = training.evaluations[split_name].rows
    if training.evaluator.labels_a_row and training.evaluations[split_name].by_class:
        return _several_labels(training, split_name)
    if "prediction" not in rows:
        return None
    if "confidence" in rows:
        return _classification(training, split_name, rows)
    if training.loaded.data.tabular and training.setup.info.task == "regression":
        return _regression(training, split_name, rows)
    return None


def _regression(training: Training, split_name: str, rows: dict[str, Tensor]) -> Json:
    """Lists, for each of the first targets, some points to plot and the rows furthest off."""
    targets = rows["target"].reshape(len(rows["target"]), -1)
    predictions = rows["prediction"].reshape(len(rows["prediction"]), -1)
    target_names = training.loaded.data.target_names
    evenly_spread = torch.linspace(0, len(targets) - 1, min(len(targets), _PLOTTED_ROWS))
    outputs = []
    for column in range(min(targets.shape[1], _PLOTTED_TARGETS)):
        target = targets[:, column]
        predicted = predictions[:, column]
        worst = (predicted - target).abs().argsort(descending=True, stable=True)[:_MISTAKES]
        plotted = torch.cat([evenly_spread.round().long(), worst]).unique()
        lines = _line_numbers(training, split_name, worst)
        name = f"output {column + 1}"
        if target_names:
            name = target_names[column]
        outputs.append(
            {
                "name": name,
                "points": [_point(target[row], predicted[row]) for row in plotted],
                "worst": [
                    {"row": int(row), "line": line, "point": _point(target[row], predicted[row])}
                    for row, line in zip_longest(worst, lines)
                ],
            }
        )
    return {"split": split_name, "rows": len(targets), "outputs": outputs}


def _point(target: Tensor, predicted: Tensor) -> list[float]:
    # Scaling there and back has blurred the digits beyond float32's.
    return [float(f"{float(value):.7g}") for value in (target, predicted)]


def _line_numbers(training: Training, split_name: str, positions: Tensor) -> list[int]:
    """Returns the lines of the data's file that these rows came from, if the data set tells."""
    lines = training.loaded.data.lines.get(given_split(training, split_name), ())
    if not len(lines):
        return []
    rows = training.splits[split_name].rows[positions].tolist()
    return [int(lines[row]) for row in rows]


def _several_labels(training: Training, split_name: str) -> Json:
    """Gives each label's counts."""
    by_class = _by_class(training, split_name)
    names = list(training.loaded.data.target_names or training.setup.info.classes or ())
    if len(names) != len(by_class["support"]):
        names = [str(number) for number in range(len(by_class["support"]))]
    return {"split": split_name, "classes": names, "by_class": by_class}


def _by_class(training: Training, split_name: str) -> dict[str, list[int]]:
    by_class = training.evaluations[split_name].by_class
    return {key: counts.tolist() for key, counts in by_class.items()}


def _classification(training: Training, split_name: str, rows: dict[str, Tensor]) -> Json:
    """Gives each class's counts, the confusion matrix, and the most confident mistakes."""
    info = training.setup.info
    target = rows["target"]
    predicted = rows["prediction"]
    confidence = rows["confidence"]
    count = max(2, info.outputs, int(predicted.max()) + 1)
    names = list(info.classes or ())
    names += map(str, range(len(names), count))
    part: Json = {"split": split_name, "classes": names}
    part["by_class"] = _by_class(training, split_name)

    is_labelled = (target >= 0) & (target < count)
    if count <= _MAX_CONFUSED_CLASSES:
        cells = (target * count + predicted)[is_labelled]
        confusion = torch.bincount(cells, minlength=count * count)
        part["confusion"] = confusion.view(count, count).tolist()

    wrong = ((target != predicted) & is_labelled).nonzero().flatten()
    if not len(wrong):
        return part
    worst = wrong[confidence[wrong].argsort(descending=True, stable=True)[:_MISTAKES]]
    contents = _contents(training, split_name, worst)
    if contents:
        part["mistakes"] = [
            {
                "row": int(row),
                "target": int(target[row]),
                "prediction": int(predicted[row]),
                "confidence": round(float(confidence[row]), 4),
                **content,
            }
            for row, content in zip(worst, contents, strict=True)
        ]
    return part


def _contents(training: Training, split_name: str, positions: Tensor) -> list[Json]:
    """Returns these rows of a split as texts, lines of a file or pictures, if they are any."""
    split = training.splits[split_name]
    if not split.has_row_numbers:
        return []
    texts = texts_of(training, split_name, positions, _TEXT_LENGTH)
    if texts:
        return [{"text": text} for text in texts]
    lines = _line_numbers(training, split_name, positions)
    if lines:
        return [{"line": line} for line in lines]
    images = raw_inputs(split, positions)
    if images is None or images.ndim != 4 or images.shape[1] not in (1, 3):
        return []
    return [{"png": _thumbnail(image)} for image in images]


def _thumbnail(image: Tensor) -> str:
    png = media.png(media.as_pixels(image[None]), _THUMBNAIL_SIDE)
    return base64.b64encode(png).decode()
