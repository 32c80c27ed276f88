"""What the MLflow and W&B trackers share.

Each goes on with one tracked run after a stop or a kill, and shows a batch of images as one.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from gpurun_builtin.common.files import replacing

if TYPE_CHECKING:
    from torch import Tensor


class Bookmark:
    """A few values that a tracker keeps in the run's folder, to find its place on a resume."""

    def __init__(self, record: Mapping[str, Any], tracker: str) -> None:
        self._path = Path(record["path"], f"{tracker}.json")
        self.values: dict[str, Any] = {}
        if self._path.exists():
            self.values = json.loads(self._path.read_bytes())

    def update(self, **values: Any) -> None:
        """Sets these values, and saves them all."""
        self.values |= values
        with replacing(self._path) as partial:
            partial.write_text(json.dumps(self.values), encoding="utf-8")


class HistoryLine(NamedTuple):
    step: int
    metrics: dict[str, float]


def read_history(record: Mapping[str, Any]) -> Iterator[HistoryLine]:
    """Yields the metrics from before a resume. A killed process may not have sent them all."""
    path = Path(record["path"], "metrics.jsonl")
    with suppress(FileNotFoundError), path.open("rb") as file:
        # The run is going on, and may be halfway through a later line.
        lines = (json.loads(text) for text in file if text.endswith(b"\n"))
        for line in takewhile(lambda line: is_earlier(line["step"], record), lines):
            yield HistoryLine(line["step"], without_missing(line["metrics"]))


def is_earlier(step: int, record: Mapping[str, Any]) -> bool:
    """Whether a step was logged before the start or the resume that the record is from."""
    return bool(record["steps"]) and step <= record["steps"]


def without_missing(metrics: Mapping[str, float | None]) -> dict[str, float]:
    """Leaves out the metrics that have no value."""
    return {name: value for name, value in metrics.items() if value is not None}


def as_picture(images: "Tensor") -> Image.Image:
    """Arranges a batch of uint8 images in a grid that is about square."""
    from torchvision.utils import make_grid

    columns = math.ceil(math.sqrt(len(images)))
    grid = make_grid(images, nrow=columns, pad_value=128)
    return Image.fromarray(grid.permute(1, 2, 0).numpy())
