"""The tracker `tensorboard`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gpurun


class TensorBoard(gpurun.Tracker):
    """Writes event files in the run's folder."""

    def __init__(self, options: gpurun.Options) -> None:
        self._writer: Any = None

    def start(self, record: Mapping[str, Any]) -> None:
        gpurun.require("tensorboard", "the tensorboard tracker")
        from torch.utils.tensorboard import SummaryWriter

        # Hides what a killed run logged after the checkpoint that it now resumes from.
        purge_step = 0
        if record["steps"]:
            purge_step = record["steps"] + 1
        folder = Path(record["path"], "tensorboard")
        self._writer = SummaryWriter(str(folder), purge_step=purge_step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def log_text(self, step: int, name: str, text: str) -> None:
        # Indented, as TensorBoard would otherwise read it as Markdown.
        indented = "    " + text.replace("\n", "\n    ")
        self._writer.add_text(name, indented, step)

    def log_images(self, step: int, name: str, images: Any) -> None:
        self._writer.add_images(name, images, step)

    def finish(self, result: Mapping[str, Any]) -> None:
        self._writer.close()
