import heapq
import html
import os
import secrets
from collections.abc import Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from torch import Tensor

import gpurun
from gpurun_builtin.trackers import WandbOptions
from gpurun_builtin.trackers.common import Bookmark, as_picture, logged_so_far


class Wandb(gpurun.Tracker):
    """A step's values wait until the next step comes, since wandb takes each step once."""

    def __init__(self, options: WandbOptions) -> None:
        self._wandb, self._options = gpurun.require("wandb", "the wandb tracker"), options
        self._step = -1
        self._row: dict[str, Any] = {}

    def start(self, record: Mapping[str, Any]) -> None:
        self._bookmark = bookmark = Bookmark(record, "wandb")
        if "id" not in bookmark.values:
            bookmark.update(id=secrets.token_hex(6), step=-1)
        folder = Path(record["path"], "wandb")
        piece = Path(bookmark.values.get("open_piece") or "").name
        if piece and (folder / piece).is_dir():
            # A kill has cut it at an unknown step, so its steps are written anew.
            (folder / piece).rename(folder / f"killed-{secrets.token_hex(3)}")
        options = self._options.model_dump(exclude_defaults=True)
        self._run = self._wandb.init(
            **{"project": os.environ.get("WANDB_PROJECT", "gpurun")} | options,
            id=bookmark.values["id"],
            name=record["id"],
            dir=record["path"],
            resume="allow",
            # Beside the caller's own run, and a sweep's other seeds.
            reinit="create_new",
            settings=self._wandb.Settings(console="off"),
        )
        settings = {key: value for key, value in record["experiment"].items() if key != "trackers"}
        self._run.config.update(settings, allow_val_change=True)
        # Online, the server knows best how far the run came.
        self._sent = self._run.step - 1 if self._run.resumed else bookmark.values["step"]
        bookmark.update(open_piece=Path(self._run.dir).parent.name if self._run.offline else None)
        self._catch_up(record)

    def _catch_up(self, record: Mapping[str, Any]) -> None:
        kinds: list[Iterator[tuple[int, Any]]] = [logged_so_far(record), _media_so_far(record)]
        for step, logged in heapq.merge(*kinds, key=itemgetter(0)):
            if isinstance(logged, dict):
                self.log(step, logged)
            elif logged[1].suffix == ".txt":
                self.log_text(step, logged[0], logged[1].read_text(encoding="utf-8"))
            elif step > self._sent:
                self._add(step, logged[0], self._wandb.Image(str(logged[1])))

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        if step != self._step:
            self._send()
        if step > self._sent:
            self._step, self._row = step, self._row | dict(metrics)

    def _send(self) -> None:
        if self._row:
            self._run.log(self._row, step=self._step, commit=True)
            self._sent, self._row = self._step, {}

    def log_text(self, step: int, name: str, text: str) -> None:
        if step > self._sent:
            self._add(step, name, self._wandb.Html(f"<pre>{html.escape(text)}</pre>", inject=False))

    def log_images(self, step: int, name: str, images: Tensor) -> None:
        if step > self._sent:
            self._add(step, name, self._wandb.Image(as_picture(images)))

    def _add(self, step: int, name: str, item: Any) -> None:
        """A name may come twice in a step."""
        taken = self._row if step == self._step else {}
        names = (name, *(f"{name}-{number}" for number in range(2, len(taken) + 2)))
        self.log(step, {next(each for each in names if each not in taken): item})

    def finish(self, result: Mapping[str, Any]) -> None:
        self._send()
        # After an early stop, these are not the last that were logged.
        self._run.summary.update({k: v for k, v in result["metrics"].items() if v is not None})
        self._run.finish(exit_code={"finished": 0, "failed": 1}.get(result["status"], 255))
        self._bookmark.update(step=self._sent, open_piece=None)


def _media_so_far(record: Mapping[str, Any]) -> Iterator[tuple[int, tuple[str, Path]]]:
    for path in sorted(Path(record["path"], "logged").glob("[0-9]*-*.[tp][xn][tg]")):
        step, _, name = path.stem.partition("-")
        yield int(step), (unquote(name.partition("+")[0]), path)
