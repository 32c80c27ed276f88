"""A run's history as CSV."""

import tempfile
from collections.abc import Iterable, Iterator

from gpurun.store.records import HistoryLine
from gpurun.views import text

_PIECE_BYTES = 1 << 16


def csv_pieces(history: Iterable[HistoryLine]) -> Iterator[str]:
    """Nothing for an empty history. The rows wait on disk, since the last may add a column."""
    names: dict[str, object] = {}
    with tempfile.TemporaryFile() as waiting:
        for line in history:
            names |= line.metrics
            cells = line.step, line.epoch, *map(line.metrics.get, names)
            waiting.write(",".join(map(repr, cells)).encode() + b"\n")
        if waiting.tell():
            yield text.as_csv((), ["step", "epoch", *names]) + "\n"
        waiting.seek(0)
        commas = len(names) + 1
        while rows := waiting.readlines(_PIECE_BYTES):
            padded = (row[:-1] + b"," * (commas - row.count(b",")) for row in rows)
            yield b"\n".join(padded).replace(b"None", b"").decode() + "\n"
