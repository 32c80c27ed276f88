"""Processes that read rows ahead, through torch's DataLoader, and never outlive the run."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import psutil
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from gpurun.config.settings import Train
from gpurun.contract.errors import InputError, RunError
from gpurun.process.explain import explain
from gpurun.process.signals import STOPPING
from gpurun.process.workers import describe_death
from gpurun.runtime import randomness
from gpurun.usercode import by_value, sending

_USUAL_TIMEOUT_SECONDS = 120
_POLL_SECONDS = 0.5
_ADVICE = "train.workers = 0 reads in the training process, where the cause may show."


Read = Callable[[list[int]], Any]
"""Reads the batch of these rows."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LoaderSettings:
    """What the user's DataLoader has set for a split."""

    batch_size: int | None = None
    """None where its batches come whole."""
    shuffle: bool = False
    drop_last: bool = False
    sampler: Iterable[Any] | None = None
    """One that does more than shuffle. It yields rows' numbers, or lists of them."""
    workers: int = 0
    has_own_iter: bool = False
    """The DataLoader is iterated as it is, with any workers of its own."""
    timeout: float = 0
    init_worker: Callable[[int], None] | None = None
    prefetch_factor: int | None = None
    start_method: Any = None


class Request(NamedTuple):
    """A batch to read, with the seed for whatever the Dataset draws."""

    seed: int
    indices: list[int]


def fulfil(read: Read, request: Request) -> Any:
    """Reads a batch, which is the same in any process."""
    with randomness.seeded(request.seed):
        return read(request.indices)


@dataclass(frozen=True)
class _Failure:
    """An error, explained in the worker, which alone has the user's frames."""

    message: str


class _SentByValue:
    """Reaches a spawned worker with a notebook's classes, and the state of the user's modules."""

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _received, (type(self), sending.dumps(vars(self), to_a_new_child=True))
        except Exception as error:
            raise InputError(
                f"the Dataset, or a notebook's global that it uses, cannot be "
                f"copied to a worker: {error}. Leave that out in the Dataset's `__getstate__`, "
                "or set train.workers = 0.",
                key="train.workers",
            ) from error


def _received(kind: type, pickled: bytes) -> Any:
    made: object = object.__new__(kind)
    vars(made).update(sending.loads(pickled))
    return made


class _Rows(_SentByValue, Dataset[Any]):
    """What a worker indexes with requests."""

    def __init__(self, read: Read, prepare: Callable[[], None]) -> None:
        self._read = read
        self._prepare = prepare
        self._is_prepared = False

    def __getitem__(self, request: Request) -> Any:
        try:
            if not self._is_prepared:
                self._is_prepared = True
                self._prepare()
            return fulfil(self._read, request)
        except (Exception, SystemExit) as error:
            return _Failure(str(explain(error)))


class _Pass(_SentByValue, IterableDataset[Any]):
    """What a worker iterates for one pass over a stream."""

    def __init__(self, read: Callable[[], Iterable[Any]], prepare: Callable[[], None]) -> None:
        self._read = read
        self._prepare = prepare

    def __iter__(self) -> Iterator[Any]:
        try:
            self._prepare()
            yield from self._read()
        except (Exception, SystemExit) as error:
            yield _Failure(str(explain(error)))


@dataclass(frozen=True, kw_only=True)
class Workers:
    """Starts processes that read batches."""

    count: int
    timeout_seconds: float
    pins_memory: bool
    settings: LoaderSettings
    is_stopping: Callable[[], bool]

    def fulfil(self, dataset: Any, read: Read, requests: Iterable[Request]) -> Iterator[Any]:
        """Yields the batches in the requests' order. Closing this ends the processes."""
        prepare = partial(_prepare, dataset, self.settings.init_worker)
        return self._read(_Rows(read, prepare), 0, requests)

    def iterate(self, dataset: Any, read: Callable[[], Iterable[Any]], seed: int) -> Iterator[Any]:
        """Yields what `read` yields in each worker, from one after the other."""
        prepare = partial(_prepare, dataset, self.settings.init_worker)
        return self._read(_Pass(read, prepare), seed)

    def _start(self, dataset: Any, seed: int, requests: Any) -> Any:
        """Starts the processes, and returns the DataLoader's iterator."""
        method = self.settings.start_method or multiprocessing.get_context(_usual_start_method())
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "This DataLoader will create|.*use of fork")
            inherited_files = []
            if method.get_start_method() == "fork":
                inherited_files = _open_files()
            else:
                stack.enter_context(by_value.main_hidden())
            loader = DataLoader(
                dataset,
                batch_size=None,
                sampler=requests,
                collate_fn=_Pickled,
                num_workers=self.count,
                prefetch_factor=self.settings.prefetch_factor,
                pin_memory=self.pins_memory,
                timeout=_POLL_SECONDS,
                worker_init_fn=partial(_set_up, inherited_files),
                multiprocessing_context=method,
                generator=torch.Generator().manual_seed(seed),
            )
            return iter(loader)

    def _read(self, dataset: Any, seed: int, requests: Any = None) -> Iterator[Any]:
        reading = self._start(dataset, seed, requests)
        try:
            # torch would raise from a signal handler when one dies, in the middle of any step.
            torch._C._remove_worker_pids(id(reading))
            reading._worker_pids_set = False
            while True:
                try:
                    batch = self._next(reading)
                except StopIteration:
                    return
                yield batch
        finally:
            _end(reading)

    def _next(self, reading: Any) -> Any:
        """Waits for a batch, and meanwhile watches for a dead worker and for a stop request."""
        deadline = time.monotonic() + self.timeout_seconds
        while True:
            try:
                batch = next(reading)
            except StopIteration:
                raise
            except Exception as error:
                # torch has no type for this.
                is_late = str(error).startswith("DataLoader timed out")
                self._check_alive(reading._workers, may_be_dying=not is_late)
                if not is_late:
                    raise
                self._check_patience(deadline)
                continue
            if isinstance(batch, _Failure):
                raise RunError(f"in a data worker: {batch.message}")
            return batch

    def _check_alive(self, processes: Sequence[Any], may_be_dying: bool) -> None:
        if may_be_dying:
            # A dying worker's connection breaks before its exit shows.
            for process in processes:
                process.join(1 / self.count)
        for process in processes:
            if process.exitcode:
                cause = describe_death(process.exitcode)
                raise type(cause)(f"a data worker has died: {cause}. {_ADVICE}") from None

    def _check_patience(self, deadline: float) -> None:
        if self.is_stopping():
            raise RunError("stopped while waiting for a data worker") from None
        if time.monotonic() >= deadline:
            raise RunError(
                f"a data worker has sent no batch for {self.timeout_seconds:g} s. If reading "
                f"is that slow, raise train.worker_timeout_seconds. {_ADVICE}"
            ) from None


def _usual_start_method() -> str:
    """Returns how data workers start on this system.

    Forking spares each worker the import of torch, and the pickling of the user's classes.
    """
    return "fork" if sys.platform == "linux" else "spawn"


def workers_for(
    count: int,
    loader: LoaderSettings | None,
    train: Train,
    pins_memory: bool = False,
    is_stopping: Callable[[], bool] = bool,
) -> Workers | None:
    """Returns so many workers with the DataLoader's settings, or None for none."""
    if not count:
        return None
    settings = loader or LoaderSettings()
    return Workers(
        count=count,
        timeout_seconds=train.worker_timeout_seconds or settings.timeout or _USUAL_TIMEOUT_SECONDS,
        pins_memory=pins_memory,
        settings=settings,
        is_stopping=is_stopping,
    )


class Reader:
    """A run's settings for reading, and what it keeps from one evaluation to the next."""

    def __init__(
        self, train: Train, seed: int, pins_memory: bool, is_stopping: Callable[[], bool]
    ) -> None:
        self.seed = seed
        self.requested_workers = train.workers
        self.most_batches = train.evaluate_batches
        self.open_readings: dict[object, Any] = {}
        """By split, the generator of batches whose workers are still running."""
        self.first_states: dict[object, Any] = {}
        """By split, the state that a stream had before its first evaluation."""
        self._train = train
        self._pins_memory = pins_memory
        self._is_stopping = is_stopping

    def workers(self, count: int, loader: LoaderSettings | None) -> Workers | None:
        return workers_for(count, loader, self._train, self._pins_memory, self._is_stopping)

    def close(self) -> None:
        while self.open_readings:
            _, reading = self.open_readings.popitem()
            reading.close()


class _Pickled:
    """Pickles a batch at once, since the queue would drop one that fails. Arrives as the batch."""

    def __init__(self, batch: Any) -> None:
        try:
            self._content = bytes(ForkingPickler.dumps(batch))
        except Exception as error:
            self._content = pickle.dumps(_Failure(f"a batch cannot be sent: {error}. {_ADVICE}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._content,)


def _end(reading: Any) -> None:
    """Ends the workers. torch alone would wait 5 s for each that is busy or hangs."""
    if reading._shutdown:
        # A pass has reached its end, and torch has ended the workers and closed the queues.
        return
    pinning = getattr(reading, "_pin_memory_thread", None)
    if pinning:
        # Before the workers go, from whose memory it may be copying.
        reading._pin_memory_thread_done_event.set()
        reading._worker_result_queue.put((None, None))
        pinning.join(_POLL_SECONDS)
    # A killed worker may hold the lock of the event that torch's own shutdown sets.
    reading._shutdown = True
    for worker in reading._workers:
        worker.kill()
    for worker in reading._workers:
        worker.join()
    for queue in (*reading._index_queues, reading._worker_result_queue):
        queue.cancel_join_thread()
        queue.close()


def _open_files() -> list[tuple[int, int, int]]:
    """Returns (descriptor, offset, access mode) of each file that is open for reading."""
    if sys.platform != "linux":
        return []
    modes = {"r": os.O_RDONLY, "r+": os.O_RDWR}
    return [
        (f.fd, f.position, modes[f.mode]) for f in psutil.Process().open_files() if f.mode in modes
    ]


def _set_up(inherited: list[tuple[int, int, int]], worker: int) -> None:
    # A signal reaches the whole process group, and the training process must save first.
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, daemon=True).start()
    sys.excepthook = _report_unless_hung_up
    for descriptor, offset, mode in inherited:
        # A forked process shares each file's offset, so one's seek would move another's read.
        with suppress(OSError):
            own = os.open(f"/proc/self/fd/{descriptor}", mode)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, descriptor)
            os.close(own)


def _report_unless_hung_up(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """Prints an error of the thread that hands batches over, unless their reader has died."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, trace)


def _follow_parent() -> None:
    """Ends this worker as soon as its parent ends, since a fork also holds the run's lock."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _prepare(dataset: Any, init_worker: Callable[[int], None] | None) -> None:
    """Runs the user's worker_init_fn, with their Dataset in `get_worker_info()` as usual."""
    info = get_worker_info()
    assert info
    object.__setattr__(info, "dataset", dataset)
    if init_worker:
        init_worker(info.id)
