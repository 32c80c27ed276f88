"""A job that Slurm requeues, or that torchrun restarts, goes on with no id."""

import json
import os
import signal

import pytest

from gpurun.process import batch_job
from support import (
    assert_same_run,
    cli,
    cli_json,
    experiment,
    finish,
    posix_only,
    run,
    runs_dir,
    spawn,
    stopped_at,
    table,
    torchrun,
    two_ranks,
    write,
)

pytestmark = posix_only
# Notes each step that is taken, and kills the last rank once at each step in $KILL_AT.
CALLS = """
import os, pathlib, signal, gpurun
class Dies(gpurun.Callback):
    def on_step(self, run):
        if int(os.environ.get("RANK", 0)) < int(os.environ.get("WORLD_SIZE", 1)) - 1:
            return
        with open("steps.txt", "a") as file:
            print(run.step, file=file)
        once = pathlib.Path(f"killed-{run.step}")
        if str(run.step) in os.environ.get("KILL_AT", "").split() and not once.exists():
            once.touch()
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def slurm(monkeypatch):
    """Sets Slurm's variables for an attempt of a batch job."""
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    monkeypatch.delenv("JPY_PARENT_PID", raising=False)

    def attempt(restarts=0, **more):
        usual = {"CLUSTER_NAME": "lab", "JOB_ID": 7, "PROCID": 0, "JOB_START_TIME": 100 + restarts}
        for name, value in (usual | {"RESTART_COUNT": restarts} | more).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        if not restarts:
            monkeypatch.delenv("SLURM_RESTART_COUNT")

    return attempt


def dying(folder):
    (folder / "calls.py").write_text(CALLS)
    train = {"steps": 6, "checkpoint_every_seconds": 0}
    return write(folder, experiment(callbacks=["calls.py:Dies"], train=train))


def steps_taken(folder):
    steps = [int(word) for word in (folder / "steps.txt").read_text().split()]
    (folder / "steps.txt").unlink()
    return steps


def next_id(settings="a"):
    job = batch_job.current()
    return job.earlier_id(runs_dir(), "x", settings) or job.new_id(runs_dir(), "x", settings)


@pytest.mark.slow
def test_a_requeued_script_repeats_no_finished_command_and_goes_on(here, slurm, monkeypatch):
    file = dying(here)
    script = [("exp", file, "--seed", 1), ("exp", file), ("exp", file)]
    slurm()
    finished = [cli_json(*command) for command in script[:2]]
    monkeypatch.setenv("KILL_AT", "4")
    finish(spawn(*script[2]), -signal.SIGKILL)
    steps_taken(here)
    # As a user may, while the job waits.
    (here / "calls.py").write_text("broken")
    slurm(restarts=1)
    assert [cli_json(*command) for command in script[:2]] == finished
    result = cli(*script[2], "--json")
    assert "calls.py has changed" in result.stderr
    assert steps_taken(here) == [4, 5, 6]
    assert len(list(runs_dir().iterdir())) == 3
    assert_same_run(json.loads(result.stdout), run(dying(here)))


def test_each_command_of_each_task_finds_its_own_run_in_any_order(slurm):
    tasks = [{}, {"PROCID": 1}, {"JOB_ID": 8}, {"CLUSTER_NAME": "other"}]

    def attempt(restarts, order):
        found = {}
        for number in order:
            slurm(restarts, **tasks[number])
            found[number] = [next_id("a"), next_id("b"), next_id("a")]
        return found

    first = attempt(0, [0, 1, 2, 3])
    assert len({run_id for run_ids in first.values() for run_id in run_ids}) == 12
    assert attempt(1, [3, 2, 1, 0]) == first
    assert attempt(3, [1, 3, 0, 2]) == first


@pytest.mark.parametrize("earlier_restarts", [0, 2])
def test_a_job_number_that_is_used_again_gets_its_own_runs(slurm, earlier_restarts):
    slurm(earlier_restarts)
    old = next_id()
    slurm(JOB_START_TIME=900)
    new = next_id()
    assert new != old
    slurm(restarts=3, JOB_START_TIME=950)
    assert next_id() == new


@pytest.mark.parametrize("place", ["terminal", "jupyter"])
def test_a_person_in_a_requeued_job_gets_new_runs(slurm, monkeypatch, place):
    slurm()
    first = run(experiment()).id
    slurm(restarts=1)
    if place == "terminal":
        monkeypatch.setattr(os, "isatty", lambda descriptor: descriptor == 0)
    else:
        monkeypatch.setenv("JPY_PARENT_PID", "1")
    assert run(experiment()).id != first


def test_a_requeued_job_whose_data_is_new_starts_a_new_run_and_keeps_to_that(here, slurm):
    document = experiment(dataset={"name": "table", "path": "a.csv", "target": "y"})
    (here / "a.csv").write_text(table(x=range(80), y=[0, 1] * 40))
    slurm()
    old = stopped_at(document, 2)
    (here / "a.csv").write_text(table(x=range(0, 800, 10), y=[0, 1] * 40))
    slurm(restarts=1)
    new = stopped_at(document, 2)
    slurm(restarts=2)
    assert run(document).path == new != old


def test_a_requeued_job_gets_no_finished_run_on_other_data(here, slurm):
    document = experiment(dataset={"name": "table", "path": "a.csv", "target": "y"})
    (here / "a.csv").write_text(table(x=range(80), y=[0, 1] * 40))
    slurm()
    run(document)
    (here / "a.csv").write_text(table(x=range(0, 800, 10), y=[0, 1] * 40))
    second = stopped_at(document, 2)
    slurm(restarts=1)
    assert run(document).path == second


def test_an_id_goes_on_after_a_requeue_though_the_code_was_edited(here, slurm):
    file = dying(here)
    slurm()
    first = cli_json("exp", file, "--id", "a")
    (here / "calls.py").write_text(CALLS + "# edited")
    cli("exp", file, "--id", "a", status=2)
    slurm(restarts=1)
    assert cli_json("exp", file, "--id", "a") == first


@pytest.mark.slow
def test_ranks_that_torchrun_restarts_go_on(here, monkeypatch):
    file = dying(here)
    monkeypatch.setenv("KILL_AT", "4")
    restarted = json.loads(torchrun("exp", file, max_restarts=1)[0])
    assert steps_taken(here) == [1, 2, 3, 4, 4, 5, 6]
    assert len(list(runs_dir().iterdir())) == 1
    whole = json.loads(two_ranks("exp", file)[0])
    assert restarted["weights_sha256"] == whole["weights_sha256"]
