"""What a tracker needs to go on with one tracked run after a stop or a kill."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from gpurun_builtin.common.files import replacing


class Bookmark:
    """A few values in the run's folder."""

    def __init__(self, record: Mapping[str, Any], tracker: str) -> None:
        self._path = Path(record["path"], f"{tracker}.json")
        self.values: dict[str, Any] = {}
        if self._path.exists():
            self.values = json.loads(self._path.read_bytes())

    def update(self, **values: Any) -> None:
        self.values |= values
        with replacing(self._path) as partial:
            partial.write_text(json.dumps(self.values), encoding="utf-8")


def logged_so_far(record: Mapping[str, Any]) -> Iterator[tuple[int, dict[str, float]]]:
    """The run's history, some of which a killed process may not have sent."""
    with suppress(FileNotFoundError), Path(record["path"], "metrics.jsonl").open("rb") as file:
        for line in map(json.loads, file):
            yield line["step"], {k: v for k, v in line["metrics"].items() if v is not None}


def as_picture(images: Tensor) -> Image.Image:
    from torchvision.utils import make_grid

    grid = make_grid(images, math.ceil(math.sqrt(len(images))), pad_value=128)
    return Image.fromarray(grid.permute(1, 2, 0).numpy())
