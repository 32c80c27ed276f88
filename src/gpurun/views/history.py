"""Formats a run's history as CSV, without holding it in memory."""

import tempfile
from collections.abc import Iterable, Iterator

from gpurun.store.records import HistoryLine
from gpurun.views import text

_PIECE_BYTES = 1 << 16


def csv_pieces(history: Iterable[HistoryLine]) -> Iterator[str]:
    """Yields the CSV in pieces, and nothing for an empty history.

    The rows wait on disk until all are read, since the last may add a column.
    """
    # Only the keys matter: they are the metrics' names, in the order of their columns.
    names: dict[str, object] = {}
    with tempfile.TemporaryFile() as waiting:
        for line in history:
            names |= line.metrics
            cells = (line.step, line.epoch, *map(line.metrics.get, names))
            waiting.write(",".join(map(repr, cells)).encode() + b"\n")
        if not waiting.tell():
            return
        headers = ["step", "epoch", *names]
        yield text.as_csv((), headers) + "\n"
        waiting.seek(0)
        while True:
            rows = waiting.readlines(_PIECE_BYTES)
            if not rows:
                return
            yield _finish_rows(rows, commas=len(headers) - 1)


def _finish_rows(rows: list[bytes], commas: int) -> str:
    """Pads each row with the columns that came after it, and empties the missing values."""
    padded = (row[:-1] + b"," * (commas - row.count(b",")) for row in rows)
    return b"\n".join(padded).replace(b"None", b"").decode() + "\n"
