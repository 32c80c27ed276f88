"""The executor `ray`: a sweep's trials on the nodes of a running Ray cluster."""

import logging
import os
import pickle
import signal
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack
from importlib import metadata
from itertools import islice
from typing import Any, NamedTuple

import psutil

import gpurun
from gpurun_builtin.executors import RayOptions

_CONNECT_SECONDS = 5
_POLL_SECONDS = 1
_GRACE_SECONDS = 20
# In a worker's environment: the CUDA_VISIBLE_DEVICES of its first trial.
_FIRST_VISIBLE_DEVICES = "GPURUN_FIRST_VISIBLE_DEVICES"
_HOW_TO_RESUME = (
    "Once that is mended, `gpurun resume` goes on with a sweep that had begun "
    "(in Python, gpurun.resume)."
)
# Ray reads these as it is imported.
_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, it would upload the whole current folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # It would retry for minutes on a port that is not Ray's.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": "5",
}

Work = Callable[[Any, gpurun.Slot], Any]


class Resources(NamedTuple):
    """What a node has, or what a trial reserves."""

    cpus: int
    gpus: int

    def capacity(self, trial: "Resources") -> int:
        """Counts the trials of that size that fit on this node. A trial has one GPU at most."""
        count = self.cpus // trial.cpus
        if trial.gpus:
            return min(count, self.gpus)
        return count


def divide(nodes: Sequence[Resources], jobs: int | None) -> tuple[int, Resources]:
    """Returns how many trials run at once, and what each reserves. Some node must have a CPU."""
    gpus = 0
    if any(node.cpus and node.gpus for node in nodes):
        gpus = 1
    smallest_trial = Resources(cpus=1, gpus=gpus)
    usable = [node for node in nodes if node.capacity(smallest_trial)]
    slots = _total_capacity(usable, smallest_trial)
    if jobs:
        slots = min(jobs, slots)

    # A trial gets as many CPUs as leave room for the others. It gets no more than the smallest
    # node has, so that any node can take over a lost trial.
    cpus = min(node.cpus for node in usable)
    while _total_capacity(usable, Resources(cpus=cpus, gpus=gpus)) < slots:
        cpus -= 1
    return slots, Resources(cpus=cpus, gpus=gpus)


def _total_capacity(nodes: Sequence[Resources], trial: Resources) -> int:
    return sum(node.capacity(trial) for node in nodes)


def _make_trial_function(max_calls: int) -> Callable[[str, bytes], tuple[str, bytes]]:
    """Returns the function that runs one job on a node.

    Ray sends a local function whole, so it runs on a node without gpurun and can say so. It must
    therefore use none of this module's functions and classes, which are sent by name.
    """

    def trial(version: str, call: bytes) -> tuple[str, bytes]:
        """Returns what the node lacks, and the pickled fields of the job's Outcome.

        One of the two is empty. Both are if this process is unfit to take the job.
        """
        try:
            from gpurun import Error, Worker

            installed = metadata.version("gpurun-torch")
            if installed != version:
                raise ImportError(f"it has {installed}")
            work, job, slot = pickle.loads(call)
        except ImportError as error:
            return f"the Ray node {socket.gethostname()} lacks gpurun {version}: {error}", b""
        if Worker.is_retiring:
            return "", b""
        # A process stays on the card that CUDA first saw, whichever Ray has now reserved for it.
        reserved_cards = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        first_cards = os.environ.setdefault(_FIRST_VISIBLE_DEVICES, reserved_cards)
        if reserved_cards != first_cards:
            return "", b""
        try:
            return "", pickle.dumps({"value": work(job, slot), "may_retry": True})
        except Error as error:
            return "", pickle.dumps({"error": str(error)})

    # Ray keeps one max_calls for each name.
    trial.__name__ = f"trial_{max_calls}"
    trial.__qualname__ = trial.__name__
    return trial


class _Running(NamedTuple):
    """A job that has been handed to Ray."""

    task: Any
    job: Any


class RayExecutor(gpurun.Executor):
    """Runs each job as one Ray task, on a cluster that is already running."""

    shares_disk = False

    def __init__(self, options: RayOptions) -> None:
        self._address = options.address
        self._max_jobs = options.jobs
        # Closing it leaves the cluster. None while not connected.
        self._connection: ExitStack | None = None
        self._running: dict[futures.Future[Any], _Running] = {}
        for name, value in _RAY_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self._ray = gpurun.require("ray", "the ray executor")

    def run(self, work: Work, jobs: Iterable[Any]) -> Iterator[gpurun.Outcome]:
        if self._connection is None:
            self._connect()
        waiting = iter(jobs)
        while True:
            # A job is asked for only once there is a free slot for it.
            for job in islice(waiting, self.slots - len(self._running)):
                self._submit(self._remote_trial, work, job)
            if not self._running:
                return
            # Not ray.wait, which turns SIGTERM's exception into Ctrl-C's.
            done, _ = futures.wait(self._running, _POLL_SECONDS, futures.FIRST_COMPLETED)
            if not done:
                self._require_nodes_for(self._trial_resources)
                continue
            outcome = self._collect(done.pop(), work)
            if outcome is not None:
                yield outcome

    def close(self) -> None:
        running = self._running
        connection = self._connection or ExitStack()
        self._running = {}
        self._connection = None
        # Leaving the cluster kills the workers. Asked first, they save their trials.
        with connection:
            for each in running.values():
                self._ray.cancel(each.task)
            futures.wait(running, _GRACE_SECONDS)

    # Jobs

    def _submit(self, remote_function: Any, work: Work, job: Any) -> None:
        # Ray shows a task only its own GPU, so the slot's index stays 0.
        slot = gpurun.Slot(threads=self._trial_resources.cpus)
        task = remote_function.remote(self._version, pickle.dumps((work, job, slot)))
        self._running[task.future()] = _Running(task=task, job=job)

    def _collect(self, future: futures.Future[Any], work: Work) -> gpurun.Outcome | None:
        """Returns the outcome of a task that has ended, or None if its job is submitted again."""
        _, job = self._running.pop(future)
        exceptions = self._ray.exceptions
        try:
            node_lacks, outcome_fields = future.result()
        except exceptions.RayTaskError as error:
            return gpurun.Outcome(job=job, error=repr(error.cause))
        except exceptions.LocalRayletDiedError as error:
            raise gpurun.RunError(f"this machine's Ray node has died. {_HOW_TO_RESUME}") from error
        except exceptions.RayError as error:
            cause, _, _ = str(error).strip().partition("\n")
            return gpurun.Outcome(job=job, error=f"its process was lost: {cause}", may_retry=True)

        if node_lacks:
            raise gpurun.RunError(
                f"{node_lacks}. Install it where Ray runs there. {_HOW_TO_RESUME}"
            )
        if not outcome_fields:
            # The process was unfit. Ray ends the one that takes this task, so the unfit one goes.
            self._submit(self._remote_last_trial, work, job)
            return None
        return gpurun.Outcome(job=job, **pickle.loads(outcome_fields))

    # The cluster

    def _connect(self) -> None:
        """Joins the cluster, and divides it among the trials."""
        with ExitStack() as undo:
            self._join_cluster(undo)
            nodes = self._require_nodes_for(Resources(cpus=1, gpus=0))
            self.slots, self._trial_resources = divide(nodes, self._max_jobs)
            # 0 is no limit. With a GPU, Ray's default of 1 would import torch anew for every trial.
            self._remote_trial = self._make_remote_trial(max_calls=0)
            self._remote_last_trial = self._make_remote_trial(max_calls=1)
            self._version = metadata.version("gpurun-torch")
            self._connection = undo.pop_all()

    def _make_remote_trial(self, *, max_calls: int) -> Any:
        """Returns a remote function whose worker process ends after `max_calls` trials."""
        make_remote = self._ray.remote(
            num_cpus=self._trial_resources.cpus,
            num_gpus=self._trial_resources.gpus,
            # Ray's own retries have no bound when a task runs out of memory.
            max_retries=0,
            max_calls=max_calls,
        )
        return make_remote(_make_trial_function(max_calls))

    def _join_cluster(self, undo: ExitStack) -> None:
        self._require_head()
        self._require_local_node()
        # Ray's C++ half logs to standard output, which is for the result.
        _send_stdout_to_stderr(undo)
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        try:
            self._ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, RuntimeError) as error:
            raise gpurun.RunError(
                f"cannot join a Ray cluster at {self._address}: {error}. "
                "Give the address that `ray start --head` printed, on a node of that cluster."
            ) from error
        finally:
            # Ray's handler exits at once, and the sweep has its record to save.
            signal.signal(signal.SIGTERM, sigterm_handler)
        undo.callback(self._ray.shutdown)

    def _require_head(self) -> None:
        """Raises unless the cluster's head accepts a connection.

        Ray's calls block for a minute or more when the head is away.
        """
        host, _, port = self._address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except OSError as error:
            cause = error.strerror or error
            raise gpurun.RunError(
                f"cannot reach a Ray cluster at {self._address}: {cause}. "
                f"Check the address, and that `ray start --head` has run there. {_HOW_TO_RESUME}"
            ) from error

    def _require_local_node(self) -> None:
        """Raises unless a Ray node runs on this machine.

        Ray would wait a minute for one, and then not say what it missed.
        """
        for process in psutil.process_iter(["name"]):
            if process.info["name"] in ("raylet", "raylet.exe"):
                return
        raise gpurun.RunError(
            "this machine is not a node of the Ray cluster. Run the sweep on one, or join "
            f"without taking trials: ray start --address {self._address} --num-cpus 0"
        )

    def _require_nodes_for(self, trial: Resources) -> list[Resources]:
        """Returns the live nodes that can take this trial, and raises if there is none.

        With none, Ray would queue the trial for ever.
        """
        self._require_head()
        usable = []
        for node in self._ray.nodes():
            if not node["Alive"]:
                continue
            offer = node["Resources"]
            resources = Resources(cpus=int(offer.get("CPU", 0)), gpus=int(offer.get("GPU", 0)))
            if resources.capacity(trial):
                usable.append(resources)
        if not usable:
            raise gpurun.RunError(
                f"the Ray cluster at {self._address} has no live node with {_in_words(trial)} "
                f"for a trial. {_HOW_TO_RESUME}"
            )
        return usable


def _send_stdout_to_stderr(undo: ExitStack) -> None:
    """Redirects the file descriptor, which C++ code writes to, and has `undo` restore it."""
    real_stdout = os.dup(1)
    undo.callback(os.close, real_stdout)
    undo.callback(os.dup2, real_stdout, 1)
    os.dup2(2, 1)


def _in_words(trial: Resources) -> str:
    words = f"{trial.cpus} CPUs"
    if trial.cpus == 1:
        words = "1 CPU"
    if trial.gpus:
        words += " and a GPU"
    return words
