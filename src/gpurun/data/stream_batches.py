"""Training batches from an IterableDataset, and its place in a checkpoint."""

import copy
from bisect import bisect_right
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.data import streams
from gpurun.data.batch_source import BatchSource
from gpurun.data.batches import Batch
from gpurun.data.splits import DatasetSplit
from gpurun.runtime.randomness import OwnDraws, derive
from gpurun.store.checkpoints import pack


@dataclass(frozen=True)
class _Place:
    """Between two steps."""

    step: int = 0
    taken: int = 0
    """The batches of this epoch that have been trained on."""
    own: Any = None
    """The stream's state_dict, if it has one."""
    draws: OwnDraws | None = None
    """None before an epoch's first batch."""
    digest: str | None = None
    """Of the batch that comes next, where a checkpoint has said."""


class StreamBatches(BatchSource):
    """Reads one batch ahead, since only that shows whether a step ends the epoch."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert isinstance(self.split, DatasetSplit)
        workers, must_end = self._workers(self.split), not self._train.steps
        self._reading = streams.Reading(self.split, self.batching, workers, must_end)
        self._stream = stream = self._reading.stream
        self.steps_per_epoch = None
        if stream.length is not None:
            self.steps_per_epoch = self.batching.steps(len(self.batching.starts(stream.length)) - 1)
        # A worker's copy of the stream is out of reach, and is made afresh for each epoch.
        self.keeps_state = (
            streams.has_state(stream.dataset) and not workers and self._can_be_saved()
        )
        self._first = self._place = _Place(own=self._own_state())
        self._ends: list[int] = []
        self._pass: Generator[Batch] | None = None
        self._ahead: Batch | None = None
        self._draws, self._rows = OwnDraws(0), 0
        self._is_restored = False

    def epochs_after(self, steps: int) -> int:
        return bisect_right(self._ends, steps)

    def rows(self, step: int) -> int:
        return self._rows

    def batches(self, step: int) -> list[Batch]:
        assert step == self._place.step
        self.has_failed = True
        epoch, taken, found = len(self._ends), self._place.taken, list[Batch]()
        if self._is_restored:
            self._find_place()
        elif not taken:
            self._open(epoch)
        ahead = self._ahead
        if ahead is None:
            raise streams.no_rows("training")
        while ahead is not None and len(found) < self.batching.accumulate:
            found.append(self._prepared_alone(ahead, epoch, taken + len(found)))
            place = _Place(step + 1, taken + len(found), self._own_state(), copy.copy(self._draws))
            ahead = self._next()
        if ahead is None:
            self._ends.append(step + 1)
            place = _Place(step + 1, own=self._own_state())
        self._place, self._ahead, self._rows = place, ahead, sum(batch.rows for batch in found)
        self.has_failed = False
        return found

    def close(self) -> None:
        super().close()
        self._close_pass()

    def state_dict(self) -> dict[str, Any]:
        place, ahead = self._place, self._ahead
        return {
            "ends": list(self._ends),
            "step": place.step,
            "taken": place.taken,
            "own": place.own,
            "draws": place.draws and place.draws.state_dict(),
            "digest": streams.digest(ahead) if ahead and place.taken else place.digest,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The reading waits for the first step, where a failure leaves the run whole."""
        self._close_pass()
        draws = OwnDraws(0) if state["draws"] else None
        if draws:
            draws.load_state_dict(state["draws"])
        self._place = _Place(state["step"], state["taken"], state["own"], draws, state["digest"])
        self._ends, self._ahead, self._is_restored = list(state["ends"]), None, True

    def _find_place(self) -> None:
        place, epoch = self._place, len(self._ends)
        if self.keeps_state and place.own is not None:
            self._open(epoch, place)
            if self._ahead is None and not place.taken:
                # Its state was "at the end", and it has only now gone back to its start.
                self._open(epoch)
            if not self._is_at(place):
                streams.restore(self._stream.dataset, self._first.own)
                self._skip_to(place)
        else:
            self._skip_to(place)
        if not self._is_at(place):
            warn(
                f"The stream does not go on with the rows that were next at step {place.step:,}, "
                "so the run differs from one that never stopped. Give it a state_dict and a "
                "load_state_dict, or have it draw only from the global generators."
            )
        if self._ahead is None:
            self._open(epoch)
        self._is_restored = False

    def _is_at(self, place: _Place) -> bool:
        return place.digest in (None, self._ahead and streams.digest(self._ahead))

    def _skip_to(self, place: _Place) -> None:
        """From the first epoch, since a pass may change the stream. A worker's copy forgets."""
        epoch = len(self._ends)
        for earlier in range(epoch if self._reading.workers else 0, epoch):
            self._open(earlier)
            while self._ahead is not None:
                self._ahead = self._next()
        self._open(epoch)
        for _ in range(place.taken):
            self._ahead = self._next()

    def _open(self, epoch: int, place: _Place | None = None) -> None:
        self._close_pass()
        if set_epoch := getattr(self._stream.dataset, "set_epoch", None):
            set_epoch(epoch)
        seed = derive(self._seed, "stream", epoch)
        self._draws = copy.copy(place.draws) if place and place.draws else OwnDraws(seed)
        if place:
            streams.restore(self._stream.dataset, place.own)
        self._pass = self._reading.one_pass(self._draws, seed)
        self._ahead = self._next()

    def _next(self) -> Batch | None:
        assert self._pass
        return next(self._pass, None)

    def _close_pass(self) -> None:
        if self._pass:
            self._pass.close()

    def _own_state(self) -> Any:
        return streams.own_state(self._stream.dataset) if self.keeps_state else None

    def _can_be_saved(self) -> bool:
        try:
            pack({"its state": streams.own_state(self._stream.dataset)})
        except InputError as error:
            warn(f"A resume will read the stream again from its start: {error}.")
            return False
        return True
