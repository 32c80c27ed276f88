"""The tracker `wandb`, for Weights & Biases."""

import heapq
import html
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import gpurun
from gpurun_builtin.trackers import WandbOptions
from gpurun_builtin.trackers.common import (
    Bookmark,
    HistoryLine,
    as_picture,
    is_earlier,
    read_history,
    without_missing,
)

_EXIT_CODES = {"finished": 0, "failed": 1}
_EXIT_CODE_IF_INTERRUPTED = 255


class _MediaFile(NamedTuple):
    """A text or a picture that a callback has logged, in the run's folder."""

    step: int
    name: str
    path: Path


class Wandb(gpurun.Tracker):
    """Mirrors a run, with all its resumes, to one run in W&B.

    A step's values wait in a row until the next step comes, since wandb takes each step once.

    Offline, wandb writes a new folder for each start or resume: a piece of the run. The bookmark
    holds the run's id in W&B, the last step that was sent, and the piece that is being written.
    """

    def __init__(self, options: WandbOptions) -> None:
        self._wandb = gpurun.require("wandb", "the wandb tracker")
        self._options = options
        self._row: dict[str, Any] = {}
        self._row_step = -1
        self._last_sent_step = -1

    def start(self, record: Mapping[str, Any]) -> None:
        self._bookmark = Bookmark(record, "wandb")
        if "id" not in self._bookmark.values:
            self._bookmark.update(id=secrets.token_hex(6), step=-1)
        self._set_aside_killed_piece(record)
        self._run = self._open_run(record)
        settings = {key: value for key, value in record["experiment"].items() if key != "trackers"}
        self._run.config.update(settings, allow_val_change=True)

        if self._run.resumed:
            # Online, the server knows best how far the run came.
            self._last_sent_step = self._run.step - 1
        else:
            self._last_sent_step = self._bookmark.values["step"]
        open_piece = None
        if self._run.offline:
            open_piece = Path(self._run.dir).parent.name
        self._bookmark.update(open_piece=open_piece)
        self._catch_up(record)

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        if step != self._row_step:
            self._send_row()
        if step > self._last_sent_step:
            self._row_step = step
            self._row.update(metrics)

    def log_text(self, step: int, name: str, text: str) -> None:
        if step > self._last_sent_step:
            page = self._wandb.Html(f"<pre>{html.escape(text)}</pre>", inject=False)
            self._log_media(step, name, page)

    def log_images(self, step: int, name: str, images: Any) -> None:
        if step > self._last_sent_step:
            self._log_media(step, name, self._wandb.Image(as_picture(images)))

    def finish(self, result: Mapping[str, Any]) -> None:
        self._send_row()
        # After an early stop, these are not the last that were logged.
        self._run.summary.update(without_missing(result["metrics"]))
        exit_code = _EXIT_CODES.get(result["status"], _EXIT_CODE_IF_INTERRUPTED)
        self._run.finish(exit_code=exit_code)
        self._bookmark.update(step=self._last_sent_step, open_piece=None)

    def _set_aside_killed_piece(self, record: Mapping[str, Any]) -> None:
        """Renames a piece that was never finished.

        A kill has cut it at an unknown step, so its steps are written anew.
        """
        stored_name = self._bookmark.values.get("open_piece") or ""
        name = Path(stored_name).name
        folder = Path(record["path"], "wandb")
        if name and (folder / name).is_dir():
            (folder / name).rename(folder / f"killed-{secrets.token_hex(3)}")

    def _open_run(self, record: Mapping[str, Any]) -> Any:
        options = self._options.model_dump(exclude_defaults=True)
        options.setdefault("project", os.environ.get("WANDB_PROJECT", "gpurun"))
        return self._wandb.init(
            **options,
            id=self._bookmark.values["id"],
            name=record["id"],
            dir=record["path"],
            resume="allow",
            # Beside the caller's own run, and a sweep's other seeds.
            reinit="create_new",
            settings=self._wandb.Settings(console="off"),
        )

    def _catch_up(self, record: Mapping[str, Any]) -> None:
        """Logs what the run's folder holds and W&B lacks, in the order of the steps."""
        entries: Iterable[HistoryLine | _MediaFile] = heapq.merge(
            read_history(record), _media_files(record), key=attrgetter("step")
        )
        for entry in entries:
            if isinstance(entry, HistoryLine):
                self.log(entry.step, entry.metrics)
            elif entry.path.suffix == ".txt":
                self.log_text(entry.step, entry.name, entry.path.read_text(encoding="utf-8"))
            elif entry.step > self._last_sent_step:
                self._log_media(entry.step, entry.name, self._wandb.Image(str(entry.path)))

    def _log_media(self, step: int, name: str, media: Any) -> None:
        """Logs a text or a picture. A name that comes again in a step gets a number."""
        key = name
        number = 1
        while step == self._row_step and key in self._row:
            number += 1
            key = f"{name}-{number}"
        self.log(step, {key: media})

    def _send_row(self) -> None:
        if self._row:
            self._run.log(self._row, step=self._row_step, commit=True)
            self._last_sent_step = self._row_step
            self._row = {}


def _media_files(record: Mapping[str, Any]) -> Iterator[_MediaFile]:
    """Yields the texts and pictures from before a resume, in the order of the steps.

    A file is named STEP-NAME, with the name quoted as in a URL, and +N after a repeated name.
    """
    for path in sorted(Path(record["path"], "logged").glob("[0-9]*-*")):
        if path.suffix not in (".txt", ".png"):
            continue
        step, _, numbered_name = path.stem.partition("-")
        quoted_name, _, _ = numbered_name.partition("+")
        if is_earlier(int(step), record):
            yield _MediaFile(int(step), unquote(quoted_name), path)
