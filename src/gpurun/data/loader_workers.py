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
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from gpurun.config.settings import Train
from gpurun.contract.errors import InputError, RunError
from gpurun.data.splits import DatasetSplit, LoaderSettings, Split
from gpurun.process.explain import explain
from gpurun.process.signals import STOPPING
from gpurun.process.workers import describe_death
from gpurun.runtime import randomness
from gpurun.usercode import by_value, imported

_USUAL_TIMEOUT_SECONDS = 120
_POLL_SECONDS = 0.5


class Request(NamedTuple):
    seed: int
    indices: list[int]


def fulfil(split: DatasetSplit, request: Request) -> Any:
    """The same batch in any process."""
    with randomness.seeded(request.seed):
        return split.read(request.indices)


@dataclass(frozen=True)
class _Failure:
    """Explained in the worker, which alone has the user's frames."""

    message: str


class _SentByValue:
    """Reaches a spawned worker with a notebook's classes, and the state of the user's modules."""

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _received, (type(self), imported.dumps(vars(self), to_a_new_child=True))
        except Exception as error:
            raise InputError(
                f"the Dataset, or a notebook's global that it uses, cannot be "
                f"copied to a worker: {error}. Leave that out in the Dataset's `__getstate__`, "
                "or set train.workers = 0.",
                key="train.workers",
            ) from error


def _received(kind: type, pickled: bytes) -> Any:
    made: object = object.__new__(kind)
    vars(made).update(imported.loads(pickled))
    return made


class _Rows(_SentByValue, Dataset[Any]):
    def __init__(self, split: DatasetSplit, prepare: Callable[[], None]) -> None:
        # The training process checks the batches, with a function that may not pickle.
        self._split, self._prepare = (
            replace(split, check=None, loader=None, read_ahead=None),
            prepare,
        )
        self._is_prepared = False

    def __getitem__(self, request: Request) -> Any:
        try:
            if not self._is_prepared:
                self._is_prepared = True
                self._prepare()
            return fulfil(self._split, request)
        except (Exception, SystemExit) as error:
            return _Failure(str(explain(error)))


class _Pass(_SentByValue, IterableDataset[Any]):
    def __init__(self, read: Callable[[], Iterable[Any]], prepare: Callable[[], None]) -> None:
        self._read, self._prepare = read, prepare

    def __iter__(self) -> Iterator[Any]:
        try:
            self._prepare()
            yield from self._read()
        except (Exception, SystemExit) as error:
            yield _Failure(str(explain(error)))


@dataclass(frozen=True, kw_only=True)
class Workers:
    count: int
    timeout_seconds: float
    pins: bool
    settings: LoaderSettings
    is_stopping: Callable[[], bool]

    def fulfil(self, split: DatasetSplit, requests: Iterable[Request]) -> Iterator[Any]:
        """The batches in the requests' order. Closing this ends the processes."""
        prepare = partial(_prepare, split.dataset, self.settings.init_worker)
        return self._read(_Rows(split, prepare), 0, requests)

    def iterate(self, dataset: Any, read: Callable[[], Iterable[Any]], seed: int) -> Iterator[Any]:
        """What `read` yields in each worker, from one after the other."""
        return self._read(_Pass(read, partial(_prepare, dataset, self.settings.init_worker)), seed)

    def _read(self, dataset: Any, seed: int, requests: Any = None) -> Iterator[Any]:
        # Forking spares each worker the import of torch, and the pickling of the user's classes.
        usual = "fork" if sys.platform == "linux" else "spawn"
        method = self.settings.start_method or multiprocessing.get_context(usual)
        forks = method.get_start_method() == "fork"
        with warnings.catch_warnings(), nullcontext() if forks else by_value.main_hidden():
            warnings.filterwarnings("ignore", "This DataLoader will create|.*use of fork")
            reading: Any = iter(
                DataLoader(
                    dataset,
                    batch_size=None,
                    sampler=requests,
                    collate_fn=_Pickled,
                    num_workers=self.count,
                    prefetch_factor=self.settings.prefetch_factor,
                    pin_memory=self.pins,
                    timeout=_POLL_SECONDS,
                    worker_init_fn=partial(_set_up, _open_files() if forks else []),
                    multiprocessing_context=method,
                    generator=torch.Generator().manual_seed(seed),
                )
            )
        try:
            # torch would raise from a signal handler when one dies, in the middle of any step.
            torch._C._remove_worker_pids(id(reading))
            reading._worker_pids_set = False
            while (found := self._next(reading)) is not None:
                yield found[0]
        finally:
            _end(reading)

    def _next(self, reading: Any) -> tuple[Any] | None:
        deadline = time.monotonic() + self.timeout_seconds
        while True:
            try:
                found = next(reading)
            except StopIteration:
                return None
            except Exception as error:
                if not (is_late := str(error).startswith("DataLoader timed out")):
                    # A dying worker's connection breaks before its exit shows.
                    for worker in reading._workers:
                        worker.join(1 / self.count)
                if status := next((w.exitcode for w in reading._workers if w.exitcode), 0):
                    cause = describe_death(status)
                    raise type(cause)(f"a data worker has died: {cause}. {_WAY_OUT}") from None
                if not is_late:
                    raise
                if self.is_stopping():
                    raise RunError("stopped while waiting for a data worker") from None
                if time.monotonic() < deadline:
                    continue
                raise RunError(
                    f"a data worker has sent no batch for {self.timeout_seconds:g} s. If reading "
                    f"is that slow, raise train.worker_timeout_seconds. {_WAY_OUT}"
                ) from None
            if isinstance(found, _Failure):
                raise RunError(f"in a data worker: {found.message}")
            return (found,)


def workers_for(
    split: Split, train: Train, pins: bool = False, is_stopping: Callable[[], bool] = bool
) -> Workers | None:
    if not (count := split.workers(train.workers)):
        return None
    own = split.loader or LoaderSettings()
    timeout = train.worker_timeout_seconds or own.timeout or _USUAL_TIMEOUT_SECONDS
    return Workers(
        count=count, timeout_seconds=timeout, pins=pins, settings=own, is_stopping=is_stopping
    )


def read_ahead(train: Train, split: DatasetSplit, chunks: Sequence[Tensor]) -> Iterator[Any]:
    """One pass before the training, which gives the same with any seed and any workers."""
    seeds = (randomness.derive(0, "one pass", n) for n in range(len(chunks)))
    requests = map(Request, seeds, map(Tensor.tolist, chunks))
    if len(chunks) > 1 and (workers := workers_for(split, train)):
        # The timeout is meant for one batch.
        size = split.batch_size(
            train.batch_size if isinstance(train.batch_size, int) else len(split)
        )
        seconds = workers.timeout_seconds * max(1, len(chunks[0]) / size)
        return replace(workers, timeout_seconds=seconds).fulfil(split, requests)
    return map(partial(fulfil, split), requests)


_WAY_OUT = "train.workers = 0 reads in the training process, where the cause may show."


class _Pickled:
    """Arrives as the batch. The queue itself would drop one that it cannot pickle."""

    def __init__(self, batch: Any) -> None:
        try:
            self._content = bytes(ForkingPickler.dumps(batch))
        except Exception as error:
            self._content = pickle.dumps(_Failure(f"a batch cannot be sent: {error}. {_WAY_OUT}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._content,)


def _end(reading: Any) -> None:
    """Ends the workers. torch alone would wait 5 s for each that is busy or hangs."""
    if reading._shutdown:
        # A pass has reached its end, and torch has ended the workers and closed the queues.
        return
    if pinning := getattr(reading, "_pin_memory_thread", None):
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
    """(descriptor, offset, access mode) of each file that is open for reading."""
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
    """At once, since a forked worker also holds the run's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _prepare(dataset: Any, init_worker: Callable[[int], None] | None) -> None:
    """The user's code finds its own Dataset in `get_worker_info()`, as under its DataLoader."""
    info = get_worker_info()
    assert info
    object.__setattr__(info, "dataset", dataset)
    if init_worker:
        init_worker(info.id)
