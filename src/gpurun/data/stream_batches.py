"""Training batches from an IterableDataset, and its position in a checkpoint."""

import copy
from bisect import bisect_right
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.contract.messages import announce, warn
from gpurun.data.batch_source import BatchSource, Feed
from gpurun.data.batches import Batch, Batching
from gpurun.data.kinds import stream
from gpurun.data.kinds.split import Split
from gpurun.data.kinds.stream import StreamSplit
from gpurun.process.ranks import Ranks
from gpurun.runtime.randomness import OwnDraws, derive
from gpurun.store.checkpoints import pack


@dataclass(frozen=True)
class _Position:
    """Where the stream stands between two steps."""

    step: int = 0
    taken: int = 0
    """The batches of this epoch that have been trained on."""
    state: Any = None
    """The stream's state_dict, if it has one."""
    draws: OwnDraws | None = None
    """None before an epoch's first batch."""
    digest: str | None = None
    """Of the batch that comes next, where a checkpoint has said."""


def count_steps(length: int | None, batching: Batching) -> int | None:
    """Counts the steps in one pass over a stream of this length."""
    if length is None:
        return None
    return batching.steps(len(batching.starts(length)) - 1)


class StreamBatches(BatchSource):
    """Reads one batch ahead, since only that shows whether a step ends the epoch."""

    split: StreamSplit

    def __init__(self, split: StreamSplit, feed: Feed) -> None:
        self._pass: Generator[Batch] | None = None
        super().__init__(split, feed)
        self.steps_per_epoch = count_steps(split.length, self.batching)
        self._worker_count = split.workers(feed.settings.workers)
        self._workers = self._reader.workers(self._worker_count, split.loader)
        # A worker's copy of the stream is out of reach, and is made afresh for each epoch.
        self._keeps_state = split.saves_its_position and not self._workers and self._can_be_saved()
        self._first_state = self._stream_state()
        self._position = _Position(state=self._first_state)
        self._ends: list[int] = []
        """The step at which each epoch so far has ended."""
        self._ahead: Batch | None = None
        self._draws = OwnDraws(0)
        self._rows_just_read = 0
        self._must_seek = False

    def epochs_after(self, steps: int) -> int:
        return bisect_right(self._ends, steps)

    def rows(self, step: int) -> int:
        return self._rows_just_read

    def batches(self, step: int) -> list[Batch]:
        assert step == self._position.step
        self.has_failed = True
        epoch = len(self._ends)
        taken = self._position.taken
        if self._must_seek:
            self._seek()
        elif not taken:
            self._open(epoch)
        ahead = self._ahead
        if ahead is None:
            raise stream.no_rows("training")

        batches: list[Batch] = []
        while ahead is not None and len(batches) < self.batching.accumulate:
            batches.append(self._prepare.one_at_a_time(ahead, epoch, taken))
            taken += 1
            position = _Position(step + 1, taken, self._stream_state(), copy.copy(self._draws))
            ahead = self._next()
        if ahead is None:
            self._ends.append(step + 1)
            position = _Position(step + 1, state=self._stream_state())

        self._position = position
        self._ahead = ahead
        self._rows_just_read = sum(batch.rows for batch in batches)
        self.has_failed = False
        return batches

    def in_order(
        self, split: Split, size: int, ranks: Ranks, by_workers: bool = False
    ) -> Iterator[tuple[Tensor, Any]]:
        if split is self.split:
            # Iterating the training stream once more might move it.
            return super().in_order(self.split.preview, size, ranks)
        return super().in_order(split, size, ranks, by_workers)

    @property
    def checkpointed(self) -> dict[str, Any]:
        return {"stream": self}

    @property
    def conditions(self) -> dict[str, Any]:
        return {"workers": self._worker_count, **super().conditions}

    def close(self) -> None:
        super().close()
        self._close_pass()

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        digest = position.digest
        if self._ahead and position.taken:
            digest = stream.digest(self._ahead)
        draws = position.draws.state_dict() if position.draws else None
        return {
            "ends": list(self._ends),
            "step": position.step,
            "taken": position.taken,
            "own": position.state,
            "draws": draws,
            "digest": digest,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Notes the position. Seeking waits for the first step, whose failure loses nothing."""
        self._close_pass()
        draws = None
        if state["draws"]:
            draws = OwnDraws(0)
            draws.load_state_dict(state["draws"])
        self._position = _Position(
            step=state["step"],
            taken=state["taken"],
            state=state["own"],
            draws=draws,
            digest=state["digest"],
        )
        self._ends = list(state["ends"])
        self._ahead = None
        self._must_seek = True
        if not self._keeps_state:
            announce("The stream is first read again, up to where the run stopped.")

    def _seek(self) -> None:
        """Brings the stream to the restored position: by its own state, or by reading up to it."""
        position = self._position
        epoch = len(self._ends)
        if self._keeps_state and position.state is not None:
            self._open(epoch, position)
            if self._ahead is None and not position.taken:
                # Its state was "at the end", and it has only now gone back to its start.
                self._open(epoch)
            if not self._is_at(position):
                stream.restore_state(self.split.dataset, self._first_state)
                self._read_up_to(position)
        else:
            self._read_up_to(position)
        if not self._is_at(position):
            warn(
                f"The stream does not go on with the rows that were next at step "
                f"{position.step:,}, so the run differs from one that never stopped. Give it a "
                "state_dict and a load_state_dict, or have it draw only from the global generators."
            )
        if self._ahead is None:
            self._open(epoch)
        self._must_seek = False

    def _is_at(self, position: _Position) -> bool:
        if position.digest is None:
            return True
        return self._ahead is not None and stream.digest(self._ahead) == position.digest

    def _read_up_to(self, position: _Position) -> None:
        epoch = len(self._ends)
        # A pass may change the stream, unless it is a worker's copy that was read.
        if not self._workers:
            for earlier in range(epoch):
                self._open(earlier)
                while self._ahead is not None:
                    self._ahead = self._next()
        self._open(epoch)
        for _ in range(position.taken):
            self._ahead = self._next()

    def _open(self, epoch: int, position: _Position | None = None) -> None:
        """Begins a pass, at its start or at a position that the stream's own state gives."""
        self._close_pass()
        set_epoch = getattr(self.split.dataset, "set_epoch", None)
        if set_epoch:
            set_epoch(epoch)
        seed = derive(self._feed.seed, "stream", epoch)
        if position and position.draws:
            self._draws = copy.copy(position.draws)
        else:
            self._draws = OwnDraws(seed)
        if position:
            stream.restore_state(self.split.dataset, position.state)
        must_end = not self._feed.settings.steps
        self._pass = self.split.one_pass(self.batching, self._workers, self._draws, seed, must_end)
        self._ahead = self._next()

    def _next(self) -> Batch | None:
        assert self._pass
        return next(self._pass, None)

    def _close_pass(self) -> None:
        if self._pass:
            self._pass.close()

    def _stream_state(self) -> Any:
        if not self._keeps_state:
            return None
        return stream.copy_of_state(self.split.dataset)

    def _can_be_saved(self) -> bool:
        try:
            pack({"its state": stream.copy_of_state(self.split.dataset)})
        except InputError as error:
            warn(f"A resume will read the stream again from its start: {error}.")
            return False
        return True
