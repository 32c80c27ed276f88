import json
import random
import shutil
import tracemalloc
from collections import deque

import psutil
import pytest

from gpurun.store import files, history
from gpurun.store.folder import RunFolder
from gpurun.views.history import csv_pieces
from support import TESTS, cli, cli_json, runs_dir

STEPS = 50_000
NEWER = [b'{"format": 2, "step": 1, "epoch": 1, "metrics": {}}\n', b'{"format": 2, "at": [1]}\n']


def line(step, **metrics):
    stored = {"format": 1, "step": step, "epoch": 1, "metrics": metrics or {"train_loss": 1 / step}}
    return json.dumps(stored).encode() + b"\n"


LONG = b"".join(map(line, range(1, STEPS + 1)))


def unfinished(content):
    path = shutil.copytree(TESTS / "fixtures/format-1/finished", runs_dir() / "a")
    record = json.loads((path / "run.json").read_text())
    (path / "run.json").write_text(json.dumps(record | {"status": "running", "steps": 7}))
    (path / "metrics.jsonl").write_bytes(content)
    return RunFolder(path)


def bytes_read(action):
    if not hasattr(counters := psutil.Process().io_counters(), "read_chars"):
        pytest.skip("needs Linux's count of the bytes read")
    action()
    return psutil.Process().io_counters().read_chars - counters.read_chars


@pytest.mark.parametrize(
    ("ending", "steps"),
    [
        (b"", STEPS),
        (line(STEPS + 1)[:-9], STEPS),
        (line(STEPS + 1)[:-1], STEPS + 1),
        (bytes(5000), STEPS),
        (line(STEPS + 1, **{f"m{number}": 1.0 for number in range(9000)}), STEPS + 1),
        (bytes(1 << 20), STEPS),
    ],
    ids=["whole", "cut", "no line break", "zeros", "a long line", "many zeros"],
)
def test_an_unfinished_run_is_as_far_as_its_last_whole_line(ending, steps):
    unfinished(LONG + ending)
    assert cli_json("runs")[0]["steps"] == cli_json("show", "last")["steps"] == steps


def test_a_record_reads_only_the_end_of_the_history():
    folder = unfinished(LONG + b'{"form')
    folder.record()
    assert bytes_read(folder.record) < 50_000


@pytest.mark.parametrize("unit", [b"\0", b"\n", b'{"format"\n', random.Random(0).randbytes(999)])
def test_a_record_gives_up_on_a_history_of_garbage(unit):
    folder = unfinished(unit * (12_000_000 // len(unit)))
    assert folder.record().steps == 7
    assert bytes_read(folder.record) < 5_000_000


def test_cutting_keeps_the_whole_lines_up_to_the_step():
    marked, unended = b"\xef\xbb\xbf" + line(1), line(4)[:-1]
    folder = unfinished(marked + line(2) + b"\0\0\n" + line(9) + line(3)[:30] + b"\n" + unended)
    folder.cut_history(4)
    assert folder.history_file.read_bytes() == line(1) + line(2) + line(4)
    folder.cut_history(-1)
    assert folder.history_file.read_bytes() == b""


@pytest.mark.parametrize(
    "use",
    [
        lambda folder: folder.cut_history(STEPS - 5),
        lambda folder: deque(csv_pieces(history.lines(folder.history_file)), 0),
    ],
    ids=["cut", "csv"],
)
def test_a_long_history_is_not_held_in_memory(use):
    folder = unfinished(LONG)
    folder.record()
    tracemalloc.start()
    try:
        use(folder)
        assert tracemalloc.get_traced_memory()[1] < len(LONG) / 4
    finally:
        tracemalloc.stop()


def test_the_csv_has_a_column_for_a_metric_that_comes_late():
    unfinished(line(1, a=1e-7) + line(2, a=None) + line(3, **{"=b,None": 2, "a": -0.5}) + b"{")
    expected = 'step,epoch,a,"\'=b,None"\n1,1,1e-07,\n2,1,,\n3,1,-0.5,2.0\n'
    assert cli("show", "a", "--csv").stdout == expected


def test_there_is_no_csv_of_an_empty_history():
    unfinished(b"")
    assert "has logged nothing yet" in cli("show", "a", "--csv", status=2).stderr


@pytest.mark.parametrize("newer", NEWER)
def test_a_line_of_a_newer_format_is_refused_by_its_number(newer):
    folder = unfinished(line(1) + newer)
    assert "has format 2" in cli("show", "a", status=2).stderr
    folder.history_file.write_bytes(content := line(1) + newer + line(2))
    refused = cli("show", "a", "--csv", status=2)
    assert "has format 2" in refused.stderr and not refused.stdout
    with pytest.raises(files.NewerFormat):
        folder.cut_history(5)
    assert folder.history_file.read_bytes() == content
