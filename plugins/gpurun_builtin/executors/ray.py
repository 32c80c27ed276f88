import logging
import os
import pickle
import signal
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack
from importlib import metadata
from typing import Any, NamedTuple

import psutil

import gpurun
from gpurun_builtin.executors import RayOptions

_ATTEMPTS = 3
_CONNECT_SECONDS = 5
_POLL_SECONDS = 1
_GRACE_SECONDS = 5
_FIRST_CARDS = "GPURUN_FIRST_VISIBLE_DEVICES"
_HOW_TO_RESUME = "Once that is mended, `gpurun resume` goes on with a sweep that had begun."
# Ray reads these as it is imported.
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, it would upload the whole current folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # It would knock for minutes on a port that is not Ray's.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": "5",
}


class Share(NamedTuple):
    """What a node has, or what a trial reserves."""

    cpus: int
    gpus: int

    def holds(self, trial: "Share") -> int:
        count = self.cpus // trial.cpus
        return min(count, self.gpus) if trial.gpus else count


def divide(nodes: Sequence[Share], jobs: int | None) -> tuple[int, Share]:
    """How many trials run at once, and the share of each. Some node must have a CPU."""
    least = Share(1, int(any(node.cpus and node.gpus for node in nodes)))
    usable = [node for node in nodes if node.holds(least)]
    most = sum(node.holds(least) for node in usable)
    slots = min(jobs or most, most)
    # No more than the smallest node has, so that any node can take over a lost trial.
    shares = [Share(cpus + 1, least.gpus) for cpus in range(min(node.cpus for node in usable))]
    return slots, max(s for s in shares if sum(node.holds(s) for node in usable) >= slots)


def _make_task(max_calls: int) -> Callable[[str, bytes], tuple[str, bytes]]:
    # A local function travels whole, so it runs on a node without gpurun and can say so.
    def trial(version: str, call: bytes) -> tuple[str, bytes]:
        """(what the node lacks, the Outcome's fields). Neither, if this process is unfit."""
        try:
            from gpurun import Error, Worker

            if (own := metadata.version("gpurun-torch")) != version:
                raise ImportError(f"it has {own}")
            work, job, slot = pickle.loads(call)
        except ImportError as error:
            return f"the Ray node {socket.gethostname()} lacks gpurun {version}: {error}", b""
        # A process stays on the card that CUDA first saw, whichever Ray has now reserved for it.
        cards = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        if Worker.is_retiring or os.environ.setdefault(_FIRST_CARDS, cards) != cards:
            return "", b""
        try:
            return "", pickle.dumps({"value": work(job, slot)})
        except Error as error:
            return "", pickle.dumps({"error": str(error)})

    # Ray keeps one max_calls for each name.
    trial.__name__ = trial.__qualname__ = f"trial_{max_calls}"
    return trial


class RayExecutor(gpurun.Executor):
    """One Ray task a job, on a cluster that is already running."""

    shares_disk = False

    def __init__(self, options: RayOptions) -> None:
        self._address, self._jobs = options.address, options.jobs
        self._undo: ExitStack | None = None
        self._running: dict[futures.Future[Any], tuple[Any, Any, int]] = {}
        """Ray's task, its job, and which attempt it is."""
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        self._ray = gpurun.require("ray", "the ray executor")

    def _connect(self) -> None:
        with ExitStack() as undo:
            self._join(undo)
            self.slots, self._share = divide(self._nodes(Share(1, 0)), self._jobs)
            # Ray's own retries have no bound when a task runs out of memory.
            needs = {"num_cpus": self._share.cpus, "num_gpus": self._share.gpus, "max_retries": 0}
            # With a GPU, Ray's default of 1 would import torch anew for every trial.
            self._task, self._last_task = (
                self._ray.remote(**needs, max_calls=calls)(_make_task(calls)) for calls in (0, 1)
            )
            self._undo = undo.pop_all()

    def _join(self, undo: ExitStack) -> None:
        self._reach_head()
        # Ray would wait a minute for one, and then not say what it missed.
        if not any(
            p.info["name"] in ("raylet", "raylet.exe") for p in psutil.process_iter(["name"])
        ):
            raise gpurun.RunError(
                "this machine is not a node of the Ray cluster. Run the sweep on one, or join "
                f"without taking trials: ray start --address {self._address} --num-cpus 0"
            )
        # Ray's C++ half logs to standard output, which is for the result.
        undo.callback(os.close, standard_output := os.dup(1))
        undo.callback(os.dup2, standard_output, 1)
        os.dup2(2, 1)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            self._ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, RuntimeError) as error:
            raise gpurun.RunError(
                f"cannot join a Ray cluster at {self._address}: {error}. "
                "Give the address that `ray start --head` printed, on a node of that cluster."
            ) from error
        finally:
            # Ray's handler exits at once, and the sweep has its record to save.
            signal.signal(signal.SIGTERM, on_sigterm)
        undo.callback(self._ray.shutdown)

    def _reach_head(self) -> None:
        """Ray's calls block for a minute or more when the head is away."""
        host, _, port = self._address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except OSError as error:
            raise gpurun.RunError(
                f"cannot reach a Ray cluster at {self._address}: {error.strerror or error}. "
                f"Check the address, and that `ray start --head` has run there. {_HOW_TO_RESUME}"
            ) from error

    def _nodes(self, trial: Share) -> list[Share]:
        """The live ones that can take this trial. With none, Ray would queue it for ever."""
        self._reach_head()
        offers = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        nodes = [Share(int(offer.get("CPU", 0)), int(offer.get("GPU", 0))) for offer in offers]
        if usable := [node for node in nodes if node.holds(trial)]:
            return usable
        cpus = "1 CPU" if trial.cpus == 1 else f"{trial.cpus} CPUs"
        raise gpurun.RunError(
            f"the Ray cluster at {self._address} has no live node with {cpus}"
            f"{' and a GPU' if trial.gpus else ''} for a trial. {_HOW_TO_RESUME}"
        )

    def run(
        self, work: Callable[[Any, gpurun.Slot], Any], jobs: Iterable[Any]
    ) -> Iterator[gpurun.Outcome]:
        if self._undo is None:
            self._connect()
        # Ray shows a task only its own GPU, so the index stays 0.
        slot, version = gpurun.Slot(threads=self._share.cpus), metadata.version("gpurun-torch")
        waiting, faults = iter(jobs), self._ray.exceptions

        def submit(job: Any, attempt: int, kind: Any = self._task) -> None:
            task = kind.remote(version, pickle.dumps((work, job, slot)))
            self._running[task.future()] = task, job, attempt

        while True:
            # zip asks for a job only once it has a free slot for it.
            for _, job in zip(range(self.slots - len(self._running)), waiting, strict=False):
                submit(job, 1)
            if not self._running:
                return
            # Not ray.wait, which turns SIGTERM's exception into Ctrl-C's.
            ready, _ = futures.wait(self._running, _POLL_SECONDS, futures.FIRST_COMPLETED)
            if not ready:
                self._nodes(self._share)
                continue
            _, job, attempt = self._running.pop(future := ready.pop())
            try:
                lack, fields = future.result()
            except faults.RayTaskError as error:
                yield gpurun.Outcome(job=job, error=repr(error.cause))
            except faults.LocalRayletDiedError as error:
                raise gpurun.RunError(
                    f"this machine's Ray node has died. {_HOW_TO_RESUME}"
                ) from error
            except faults.RayError as error:
                if attempt < _ATTEMPTS:
                    submit(job, attempt + 1)
                    continue
                cause = str(error).strip().partition("\n")[0]
                yield gpurun.Outcome(
                    job=job, error=f"its process was lost {attempt} times: {cause}"
                )
            else:
                if lack:
                    raise gpurun.RunError(
                        f"{lack}. Install it where Ray runs there. {_HOW_TO_RESUME}"
                    )
                if fields:
                    yield gpurun.Outcome(job=job, **pickle.loads(fields))
                else:
                    # Ray ends the process that takes this one, so the unfit one goes.
                    submit(job, attempt, self._last_task)

    def close(self) -> None:
        running, self._running = self._running, {}
        undo, self._undo = self._undo, None
        # Leaving the cluster kills the workers. Asked first, they remove their scratch folders.
        with undo or ExitStack():
            for task, _, _ in running.values():
                self._ray.cancel(task)
            futures.wait(running, _GRACE_SECONDS)
