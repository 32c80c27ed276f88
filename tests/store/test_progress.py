"""What `show`, `runs` and `watch` know of a run between its checkpoints."""

import json
import platform
import signal
import time

import pytest
import torch

import gpurun
from gpurun.config.files import open_source
from gpurun.process.context import Observer
from gpurun.runner import launch
from gpurun.store import catalog, locks, progress
from gpurun.views import watching
from support import (
    TESTS,
    assert_same_run,
    cli,
    cli_json,
    copy_project,
    experiment,
    finish,
    history,
    host,
    posix_only,
    resume,
    run,
    runs_dir,
    spawn,
    started,
    stopped_at,
    wait_until,
    write,
)

ENDLESS = {"epochs": 10**7, "checkpoint_every_seconds": 3600}


@pytest.fixture
def at_each_step(monkeypatch):
    monkeypatch.setattr(progress, "_LONGEST_PAUSE_SECONDS", 0)


class Looks(Observer):
    """Runs commands after a step. The step before it is the latest that the run has told of."""

    def __init__(self, step, look):
        self.step = step
        self.look = look

    def stepped(self, step, epoch, metrics):
        if step == self.step:
            self.seen = self.look()


def test_show_has_the_latest_step_loss_and_time_before_any_checkpoint(at_each_step):
    def look():
        assert not list(runs_dir().glob("*/*.safetensors"))
        return cli_json("show", "last"), cli("show", "last").stdout, cli("runs").stdout

    looks = Looks(7, look)
    document = experiment(train={"epochs": 3, "log_every_steps": 1})
    record = launch.start(open_source(document), host(looks))
    shown, words, listed = looks.seen
    logged = {line["step"]: line["metrics"] for line in history(record.path)}
    assert (shown["status"], shown["epochs"]) == ("running", 1)
    assert shown["progress"]["loss"] == pytest.approx(logged[6]["recent_loss"])
    assert shown["metrics"]["test_loss"] == logged[4]["test_loss"]
    assert 0 < shown["seconds"]["train"] < record.seconds.train
    assert 0 < shown["seconds"]["evaluate"] < record.seconds.evaluate
    pace = shown["progress"]
    assert pace["seconds_left"] == pytest.approx((12 - 6) / pace["steps_per_second"])
    assert "epoch 2/3, step 7/12" in words
    assert "58%, loss" in listed
    assert not list(runs_dir().glob("*/progress.json"))
    assert "progress" not in cli_json("show", "last")


def test_the_first_epoch_is_not_called_0_epochs(at_each_step):
    looks = Looks(3, lambda: cli("show", "last").stdout)
    launch.start(open_source(experiment()), host(looks))
    assert "running: 2 steps" in looks.seen
    assert "train 0 s" not in looks.seen
    assert "0 kB" not in looks.seen


def test_telling_of_its_progress_changes_no_run(at_each_step, monkeypatch):
    told = run(experiment())
    monkeypatch.setattr(progress.Timer, "is_due", lambda self: False)
    assert_same_run(told.record, run(experiment()))


def test_a_slow_disk_is_written_to_less_often(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    for writing_seconds, pause in ((1e-4, 1), (0.05, 10), (9, 60)):
        timer = progress.Timer()
        now[0] = 0
        timer.restart(writing_seconds)
        now[0] = 0.99 * pause
        assert not timer.is_due()
        now[0] = 1.01 * pause
        assert timer.is_due()


@pytest.mark.parametrize("damage", [b"", b'{"steps": 3', b"[]", b"\xff", None])
def test_a_damaged_progress_file_costs_neither_the_run_nor_show(at_each_step, damage):
    def look():
        (file,) = runs_dir().glob("*/progress.json")
        file.unlink()
        if damage is None:
            file.mkdir()
        else:
            file.write_bytes(damage)
        return cli_json("show", "last")

    looks = Looks(3, look)
    assert launch.start(open_source(experiment()), host(looks)).status == "finished"
    assert looks.seen["status"] == "running"


def test_a_killed_run_shows_how_far_it_came_and_one_elsewhere_is_running(here):
    process, folder = started("exp", write(here, experiment(train=ENDLESS)))
    wait_until(lambda: cli_json("show", folder)["epochs"], process)
    process.kill()
    process.communicate()
    killed = cli_json("show", folder)
    assert killed["status"] == "interrupted"
    assert killed["epochs"]
    assert killed["seconds"]["train"]
    assert "progress" not in killed
    assert killed["saved_steps"] == 0
    assert "a resume starts from the beginning" in cli("show", folder).stdout

    # As on a shared disk that keeps each machine's locks to itself.
    file = folder / "progress.json"
    update = json.loads(file.read_text()) | {"host": f"not-{platform.node()}"}
    file.write_text(json.dumps(update | {"written_at": time.time()}))
    assert cli_json("show", folder)["status"] == "running"
    assert "is running" in cli("rm", folder, "--yes", status=2).stderr
    file.write_text(json.dumps(update | {"written_at": time.time() - 600}))
    assert cli_json("show", folder)["status"] == "interrupted"


def test_a_killed_run_shows_the_step_that_it_has_saved(at_each_step):
    looks = Looks(7, lambda: next(runs_dir().glob("*/progress.json")).read_bytes())
    launch.start(open_source(experiment()), host(looks))
    folder = stopped_at(experiment(), 2)
    assert "saved_steps" not in cli_json("show", folder)
    (folder / "progress.json").write_bytes(looks.seen)
    shown = cli_json("show", folder)
    assert (shown["steps"], shown["saved_steps"]) == (6, 2)
    assert "at step 2, from which a resume goes on" in cli("show", folder).stdout
    assert "from step 2" in cli("resume", folder).stderr


def test_a_resume_forgets_the_progress_that_it_must_repeat(at_each_step):
    looks = Looks(7, lambda: next(runs_dir().glob("*/progress.json")).read_bytes())
    whole = launch.start(open_source(experiment()), host(looks))
    folder = stopped_at(experiment(), 2)
    (folder / "progress.json").write_bytes(looks.seen)
    assert resume(folder)["weights_sha256"] == whole.weights_sha256
    assert not (folder / "progress.json").exists()


@posix_only
@pytest.mark.slow
def test_a_stacks_seeds_tell_of_their_progress_between_logged_steps(here):
    train = {"steps": 10**9, "log_every_steps": 10**9, "evaluate_every_steps": 10**9}
    train["checkpoint_every_seconds"] = 3600
    document = experiment(train=train, optimizer={"name": "sgd", "lr": 1e-6})
    process = spawn("sweep", write(here, document), "--seeds", 4, "--jobs", 1)
    (record,) = wait_until(lambda: list(runs_dir().glob("*/sweep.json")), process)

    def paced_trials():
        trials = cli_json("show", record.parent)["trials"]
        return all(each.get("progress", {}).get("steps_per_second") for each in trials) and trials

    trials = wait_until(paced_trials, process)
    assert [(each["status"], each["engine"]) for each in trials] == [("running", "stacked")] * 4
    assert len({each["progress"]["loss"] for each in trials}) == 4
    assert "4 running" in cli("runs").stdout
    assert "mean of 4 seeds: step" in cli("show", "last").stdout
    assert "is running" in cli("rm", record.parent, "--yes", status=2).stderr
    process.send_signal(signal.SIGTERM)
    finish(process, 143)
    assert not list(record.parent.glob("*/progress.json"))


@posix_only
def test_watch_ends_with_its_runs_and_ctrl_c_ends_only_itself(here):
    assert "Nothing is running" in cli("watch").stderr
    ended = run(experiment())
    assert cli("watch", ended.id).stdout.startswith(f"{ended.id} finished: 8 steps")
    assert [each.metrics for each in gpurun.watch(ended)] == [ended.metrics]
    process, folder = started("exp", write(here, experiment(train=ENDLESS)))
    wait_until(lambda: cli_json("show", folder)["epochs"], process)

    def watch_until(action, status):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(watching, "time", OnSleep(action))
            return cli("watch", status=status)

    stopped = watch_until(lambda: signal.raise_signal(signal.SIGINT), status=130)
    assert "The runs go on" in stopped.stderr
    assert cli_json("show", folder)["status"] == "running"

    def stop_the_run():
        process.send_signal(signal.SIGTERM)
        finish(process, 143)

    first, last = watch_until(stop_the_run, status=0).stdout.splitlines()
    assert first.startswith(f"{folder.name} running: epoch ")
    assert all(word in first for word in ("steps/s", "left", "loss", "test_accuracy"))
    assert last.startswith(f"{folder.name} interrupted: ")


def test_watch_follows_a_trial_that_has_outlived_its_sweeps_process(here, monkeypatch):
    copy_project(TESTS / "fixtures" / "format-1" / "project", here)
    trial = here / "runs" / "64f991-sweep" / "64f991-sweep.1"
    record = json.loads((trial / "run.json").read_text())
    (trial / "run.json").write_text(json.dumps(record | {"status": "running"}))
    monkeypatch.setattr(watching, "time", OnSleep(locks.acquire(trial).release))
    first, _, last = cli("watch", "--runs-dir", "runs").stdout.splitlines()
    assert first == f"{last}, 1 running"
    assert last == "64f991-sweep interrupted: 1/4 trials ended"


class OnSleep:
    """The time module, with something to do in place of a pause."""

    monotonic = time.monotonic

    def __init__(self, action):
        self.sleep = lambda seconds: action()


@pytest.mark.parametrize(("count", "width", "height"), [(1, 80, 23), (5, 80, 23), (40, 40, 9)])
def test_a_screen_holds_long_names_and_many_metrics(at_each_step, count, width, height):
    from rich.cells import cell_len

    looks = Looks(6, lambda: catalog.read(next(runs_dir().iterdir())))
    launch.start(open_source(experiment()), host(looks))
    record = looks.seen
    record.id = "実験\x1b[2J[red]\n" * 12 + "end"
    record.metrics |= {f"validation_score_{n}": float(torch.tensor(n) / 7) for n in range(30)}
    lines = watching.frame([record] * count, width, height)
    assert len(lines) <= height
    assert max(map(cell_len, lines)) <= width
    assert not any("\x1b" in line or "\n" in line for line in lines)
    assert sum("end  ####" in line and "62%" in line for line in lines) == min(count, 8)
    assert ("validation_score_29 4.143" in "".join(lines)) == (count == 1)
