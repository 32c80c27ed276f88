"""The tracker `mlflow`."""

import os
import re
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

import gpurun
from gpurun_builtin.trackers import MlflowOptions
from gpurun_builtin.trackers.common import Bookmark, as_picture, read_history, without_missing

_SEND_EVERY_SECONDS = 2.0
_LONGEST_KEY = 250
_LONGEST_VALUE = 6000
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}


class Mlflow(gpurun.Tracker):
    """Mirrors a run, with all its resumes, to one run in MLflow.

    It has a client of its own, so that the caller's active run is left alone.
    """

    def __init__(self, options: MlflowOptions) -> None:
        self._mlflow = gpurun.require("mlflow", "the mlflow tracker")
        self._options = options
        self._unsent_metrics: list[Any] = []
        self._next_send_time = 0.0
        # The last step of each metric, so that a step which a resume repeats is not logged twice.
        self._last_steps: dict[str, int] = {}
        self._artifact_counts: Counter[str] = Counter()

    def start(self, record: Mapping[str, Any]) -> None:
        bookmark = Bookmark(record, "mlflow")
        uri = self._tracking_uri(bookmark)
        self._client = self._connect(uri)
        if "run_id" not in bookmark.values:
            # A server's address may hold a password. A file's depends on the current folder.
            database = None
            if uri.startswith("sqlite:"):
                database = uri
            bookmark.update(run_id=self._create_run(record), database=database)
        self._run_id = bookmark.values["run_id"]
        self._client.update_run(self._run_id, status="RUNNING")

        stored = self._client.get_run(self._run_id).data
        self._log_settings(record["experiment"], stored.params)
        self._last_steps = {key: self._last_stored_step(key) for key in stored.metrics}
        for line in read_history(record):
            self.log(line.step, line.metrics)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        milliseconds = int(time.time() * 1000)
        for name, value in metrics.items():
            key = _as_key(name)
            if step > self._last_steps.get(key, -1):
                self._last_steps[key] = step
                metric = self._mlflow.entities.Metric(key, value, timestamp=milliseconds, step=step)
                self._unsent_metrics.append(metric)
        if time.monotonic() >= self._next_send_time:
            self._send_metrics()

    def log_text(self, step: int, name: str, text: str) -> None:
        path = self._artifact_path(step, name, suffix=".txt")
        self._client.log_text(self._run_id, text, path)

    def log_images(self, step: int, name: str, images: Any) -> None:
        picture = as_picture(images)
        path = self._artifact_path(step, name, suffix=".png")
        self._client.log_image(self._run_id, picture, path)

    def finish(self, result: Mapping[str, Any]) -> None:
        if result["status"] == "finished":
            # After an early stop, these are not the last that were logged.
            metrics = without_missing(result["metrics"])
            final_metrics = {f"final/{name}": value for name, value in metrics.items()}
            self.log(result["steps"], final_metrics)
        self._send_metrics()
        self._client.set_terminated(self._run_id, _STATUSES[result["status"]])

    def _connect(self, uri: str) -> Any:
        """Makes a client. The first to open an SQLite file makes its tables, so the others wait."""
        if not uri.startswith("sqlite:///"):
            return self._mlflow.MlflowClient(uri)
        with FileLock(f"{uri.removeprefix('sqlite:///')}.lock"):
            client = self._mlflow.MlflowClient(uri)
            client.search_experiments(max_results=1)
        return client

    def _tracking_uri(self, bookmark: Bookmark) -> str:
        """Returns where the run is tracked. An SQLite file's path is made absolute."""
        uri: str = (
            bookmark.values.get("database")
            or self._options.tracking_uri
            or self._mlflow.get_tracking_uri()
        )
        if not uri.startswith("sqlite:///"):
            return uri
        file = Path(uri.removeprefix("sqlite:///")).absolute()
        return f"sqlite:///{file.as_posix()}"

    def _create_run(self, record: Mapping[str, Any]) -> str:
        """Creates the run, and its experiment if that is new. Returns the run's id in MLflow."""
        options = self._options
        name = options.experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or record["name"]
        try:
            self._client.create_experiment(name)
        except self._mlflow.MlflowException:
            # Asking first would not do: a sweep's other worker may make it in between.
            if self._client.get_experiment_by_name(name) is None:
                raise
        experiment = self._client.get_experiment_by_name(name)
        run = self._client.create_run(
            experiment.experiment_id,
            tags={"gpurun.id": record["id"], **options.tags},
            run_name=options.run_name or record["id"],
        )
        return str(run.info.run_id)

    def _log_settings(
        self, experiment: Mapping[str, Any], stored_params: Mapping[str, str]
    ) -> None:
        """Logs the experiment's settings as parameters.

        A parameter cannot change, so what a resume has changed becomes a tag.
        """
        entities = self._mlflow.entities
        params = []
        tags = []
        for key, value in _flatten(experiment).items():
            if key not in stored_params:
                params.append(entities.Param(key, value))
            elif stored_params[key] != value:
                tags.append(entities.RunTag(key, value))
        self._client.log_batch(self._run_id, params=params, tags=tags, synchronous=True)

    def _last_stored_step(self, key: str) -> int:
        points = self._client.get_metric_history(self._run_id, key)
        return max(int(point.step) for point in points)

    def _send_metrics(self) -> None:
        self._client.log_batch(self._run_id, metrics=self._unsent_metrics, synchronous=True)
        self._unsent_metrics = []
        self._next_send_time = time.monotonic() + _SEND_EVERY_SECONDS

    def _artifact_path(self, step: int, name: str, *, suffix: str) -> str:
        """Returns the path for a text or a picture, numbered if its name comes again in a step.

        It is the same after a resume, so that a step which is repeated replaces its files.
        """
        folder = _as_key(name).replace("/", "_").strip(".") or "_"
        stem = f"{folder}/{step:08}"
        self._artifact_counts[stem + suffix] += 1
        count = self._artifact_counts[stem + suffix]
        if count > 1:
            return f"{stem}-{count}{suffix}"
        return stem + suffix


def _as_key(name: str) -> str:
    """Makes a name acceptable to MLflow.

    It refuses most punctuation, and what does not look like a relative path.
    """
    key = re.sub(r"[^\w .\-/]|^[./]|/$|/(?=[./])", "_", name)
    return key[:_LONGEST_KEY]


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Returns an experiment's values as text, by their dotted keys, without its trackers."""
    flat: dict[str, str] = {}
    for name, value in table.items():
        dotted_name = prefix + name
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{dotted_name}.")
        elif dotted_name != "trackers":
            flat[_as_key(dotted_name)] = str(value)[:_LONGEST_VALUE]
    return flat
