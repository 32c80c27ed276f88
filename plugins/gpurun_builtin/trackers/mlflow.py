import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

import gpurun
from gpurun_builtin.trackers import MlflowOptions
from gpurun_builtin.trackers.common import Bookmark, as_picture, logged_so_far

_SEND_EVERY_SECONDS = 2.0
_LONGEST_VALUE = 6000
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}


class Mlflow(gpurun.Tracker):
    """Through a client of its own, so that the caller's active run is left alone."""

    def __init__(self, options: MlflowOptions) -> None:
        self._mlflow, self._options = gpurun.require("mlflow", "the mlflow tracker"), options
        self._waiting: list[Any] = []
        self._send_at = 0.0
        self._files = Counter[str]()

    def start(self, record: Mapping[str, Any]) -> None:
        bookmark = Bookmark(record, "mlflow")
        uri = bookmark.values.get("database") or self._options.tracking_uri
        uri = _absolute(uri or self._mlflow.get_tracking_uri())
        self._client = client = self._mlflow.MlflowClient(uri)
        if "run_id" not in bookmark.values:
            # A server's address may hold a password. A file's depends on the current folder.
            database = uri if uri.startswith("sqlite:") else None
            bookmark.update(run_id=self._create(record), database=database)
        self._run = bookmark.values["run_id"]
        client.update_run(self._run, status="RUNNING")
        stored = client.get_run(self._run).data
        self._log_settings(dict(_flat(record["experiment"])), stored.params)
        self._last_steps = {
            name: max(point.step for point in client.get_metric_history(self._run, name))
            for name in stored.metrics
        }
        for step, metrics in logged_so_far(record):
            self.log(step, metrics)

    def _create(self, record: Mapping[str, Any]) -> str:
        options, client = self._options, self._client
        name = options.experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or record["name"]
        try:
            client.create_experiment(name)
        except self._mlflow.MlflowException:
            # Asking first would not do: a sweep's other worker may make it in between.
            if client.get_experiment_by_name(name) is None:
                raise
        experiment = client.get_experiment_by_name(name).experiment_id
        tags = {"gpurun.id": record["id"], **options.tags}
        run = client.create_run(experiment, tags=tags, run_name=options.run_name or record["id"])
        return str(run.info.run_id)

    def _log_settings(self, settings: Mapping[str, str], stored: Mapping[str, str]) -> None:
        """A parameter cannot change, so what a resume has changed becomes a tag."""
        kinds = self._mlflow.entities
        new = [kinds.Param(key, value) for key, value in settings.items() if key not in stored]
        changed = [kinds.RunTag(k, v) for k, v in settings.items() if stored.get(k, v) != v]
        self._client.log_batch(self._run, params=new, tags=changed, synchronous=True)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        for name, value in metrics.items():
            if step > self._last_steps.get(key := _key(name), -1):
                self._last_steps[key] = step
                self._waiting.append(self._mlflow.entities.Metric(key, value, now, step))
        if time.monotonic() >= self._send_at:
            self._send()

    def _send(self) -> None:
        self._client.log_batch(self._run, metrics=self._waiting, synchronous=True)
        self._waiting, self._send_at = [], time.monotonic() + _SEND_EVERY_SECONDS

    def _file(self, step: int, name: str, ending: str) -> str:
        """The same after a resume, so that a step which is repeated replaces its files."""
        stem = f"{_key(name).replace('/', '_').strip('.') or '_'}/{step:08}"
        self._files[stem + ending] += 1
        count = self._files[stem + ending]
        return f"{stem}{f'-{count}' if count > 1 else ''}{ending}"

    def log_text(self, step: int, name: str, text: str) -> None:
        self._client.log_text(self._run, text, self._file(step, name, ".txt"))

    def log_images(self, step: int, name: str, images: Tensor) -> None:
        self._client.log_image(self._run, as_picture(images), self._file(step, name, ".png"))

    def finish(self, result: Mapping[str, Any]) -> None:
        if result["status"] == "finished":
            # After an early stop, these are not the last that were logged.
            final = {f"final/{k}": v for k, v in result["metrics"].items() if v is not None}
            self.log(result["steps"], final)
        self._send()
        self._client.set_terminated(self._run, _STATUSES[result["status"]])


def _absolute(uri: str) -> str:
    file = uri.removeprefix("sqlite:///")
    return uri if file == uri else f"sqlite:///{Path(file).absolute().as_posix()}"


def _key(name: str) -> str:
    """MLflow refuses other characters, and what does not look like a relative path."""
    return re.sub(r"[^\w .\-/]|^[./]|/$|/(?=[./])", "_", name)[:250]


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif prefix or key != "trackers":
            yield _key(prefix + key), str(value)[:_LONGEST_VALUE]
