"""Runs share a machine's cards, which are stand-ins here."""

import json
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

import gpurun
from gpurun.devices import selection, sharing
from support import (
    built,
    cli_json,
    experiment,
    posix_only,
    resume,
    run,
    runs_dir,
    spawn,
    stopped_at,
    two_ranks,
    wait_until,
    write,
)

FOUR = "a=40 b=40 c=40 d=40"


@pytest.fixture
def hold(stand_in_backends, monkeypatch):
    """Returns a function that builds a run and gives its card's UUID. The run stays open."""
    monkeypatch.setenv("BOX", FOUR)
    monkeypatch.setattr(selection, "_last_used", {})

    def hold(device="auto", until=None):
        selection._last_used.clear()
        training = (until or stack).enter_context(built(experiment(device=device)))
        return training.runtime.device.device.uuid

    with ExitStack() as stack:
        yield hold


def lock_folder():
    return Path(os.environ["GPURUN_LOCK_DIR"])


@pytest.mark.slow
@pytest.mark.windows
def test_four_processes_that_start_at_once_take_one_card_each_and_a_kill_frees_it(here, hold):
    (here / "meeting").mkdir()
    file = write(here, experiment(device="auto", train={"epochs": 10**6, "engine": "eager"}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOX_MEETING", str(here / "meeting"))
        processes = [spawn("exp", file, "--id", f"run{number}") for number in range(4)]
    records = [runs_dir() / f"run{number}" / "run.json" for number in range(4)]
    for record, process in zip(records, processes, strict=True):
        wait_until(record.exists, process)
    cards = [json.loads(record.read_text())["device"]["id"] for record in records]
    assert sorted(cards) == ["box:0", "box:1", "box:2", "box:3"]
    killed = processes[cards.index("box:2")]
    killed.kill()
    killed.communicate()
    assert hold() == "c"


@pytest.mark.windows
@pytest.mark.parametrize("device", ["auto", "box"])
def test_a_free_card_comes_first_then_its_memory_and_more_runs_share_evenly(
    hold, monkeypatch, device
):
    monkeypatch.setenv("BOX", "a=10 b=80 c=20")
    assert "".join(hold(device) for _ in range(7)) == "bcabcab"


def test_a_named_card_is_held_by_its_uuid_and_is_never_refused(hold, monkeypatch):
    assert [hold("box:0"), hold("box:0"), hold("box:1")] == ["a", "a", "b"]
    monkeypatch.setenv("BOX", "b=80 a=80 c=10")
    assert [hold(), hold(), hold(), hold()] == ["c", "b", "c", "b"]


def test_a_card_is_held_whichever_of_its_runs_ends_first(hold, monkeypatch):
    monkeypatch.setenv("BOX", "a=80 b=10")
    with ExitStack() as later:
        with sharing.holding_one(["a"], bool):
            later.enter_context(sharing.holding_one(["a"], bool))
        assert hold() == "b"


def test_a_card_that_fails_is_passed_over_and_not_held(hold, monkeypatch):
    monkeypatch.setenv("BOX", "a=0 b=10")
    assert [hold(), hold()] == ["b", "b"]
    monkeypatch.setenv("BOX", "c=10 a=80")
    assert hold() == "a"


def test_a_call_frees_its_card_and_the_next_keeps_to_it_unless_another_is_far_freer(
    hold, monkeypatch
):
    taken = []
    for cards in ("a=10 b=11", "a=10 b=9", "a=10 b=3"):
        monkeypatch.setenv("BOX", cards)
        taken.append(run(experiment(device="auto")).device["id"])
    assert taken == ["box:1", "box:1", "box:0"]


@posix_only
def test_a_resume_on_another_card_of_the_same_kind_has_no_warning(hold):
    folder = stopped_at(experiment(device="auto"), 3)
    hold("box:0")
    record = resume(folder)
    assert record["device"]["id"] == "box:1"
    assert not [note for note in record["notes"] if "bit-identical" in note]


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_does_not_keep_its_parents_card(hold):
    reading, writing = os.pipe()
    with ExitStack() as first:
        assert hold(until=first) == "a"
        child = os.fork()
        if not child:
            os.write(writing, b"!")
            signal.pause()
            os._exit(0)
        first.callback(os.close, reading)
        first.callback(os.close, writing)
        os.read(reading, 1)
    try:
        assert hold() == "a"
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_without_a_folder_for_the_locks_a_run_takes_the_freest_card(hold, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPURUN_LOCK_DIR", str(tmp_path / "file"))
    monkeypatch.setenv("BOX", "a=10 b=80")
    assert [hold(), hold()] == ["b", "b"]


@posix_only
def test_every_user_can_lock_the_files_and_links_among_them_are_not_followed(hold, tmp_path):
    umask = os.umask(0o077)
    try:
        with ExitStack() as first:
            for _ in range(4):
                hold(until=first)
    finally:
        os.umask(umask)
    seats = sorted(lock_folder().iterdir())
    assert {seat.stat().st_mode & 0o777 for seat in seats} == {0o644}
    (tmp_path / "thesis").write_text("mine")
    for number, seat in enumerate(seats):
        seat.unlink()
        seat.symlink_to(tmp_path / ("thesis", "missing")[number % 2])
    assert sorted(hold() for _ in range(4)) == ["a", "b", "c", "d"]
    assert (tmp_path / "thesis").read_text() == "mine"
    assert not (tmp_path / "missing").exists()


NOTES_ITS_CARD = """
import gpurun, os, pathlib
from gpurun.devices import selection
class Notes(gpurun.Callback):
    def on_start(self, run):
        pathlib.Path(f"card-{selection._last_used['box']}-{os.getpid()}").touch()
"""


@pytest.mark.slow
@posix_only
def test_ranks_avoid_held_cards_and_never_share_one(here, hold, monkeypatch):
    (here / "notes.py").write_text(NOTES_ITS_CARD)
    monkeypatch.setenv("BOX", "a=80 b=80 c=10")
    for device in ("box:0", "box:0", "box:0", "box:1", "box:1"):
        hold(device)
    two_ranks("exp", write(here, experiment(device="auto", callbacks=["notes.py:Notes"])))
    assert sorted(path.name.split("-")[1] for path in here.glob("card-*")) == ["b", "c"]


@pytest.mark.slow
def test_a_sweep_leaves_held_cards_alone_and_a_bench_keeps_to_one(here, hold):
    hold("box:0")
    hold("box:1")
    file = write(here, experiment(device="auto"))
    sweep = cli_json("sweep", file, "--vary", "optimizer.lr=0.1,0.2,0.3,0.4", "--jobs", 2)
    cards = {gpurun.show(trial["id"]).device["id"] for trial in sweep["trials"]}
    assert cards <= {"box:2", "box:3"}
    bench = cli_json("bench", file, "--contenders", "train.batch_size=8,16", "--repeats", 1)
    assert [cell["device"]["id"] for cell in bench["cells"]] == ["box:2", "box:2"]
