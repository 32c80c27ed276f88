"""The slurm executor and the docs' sbatch script, on a real cluster."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

import gpurun
import slurm_cluster
from paced import STEPS, PacedProject
from slurm_cluster import queued, slurm
from support import TESTS, XOR, cli, cli_json, finish, runs_dir, spawn, wait_until

EVERY_STEP_ONCE = list(range(1, STEPS + 1))
TOKEN = "k3y-of-the-lab-0123456789"


def on_a_cluster(test):
    return pytest.mark.slow(pytest.mark.system(pytest.mark.usefixtures("empty_queue")(test)))


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster.running():
        yield


@pytest.fixture
def empty_queue(cluster):
    yield
    slurm_cluster.cancel_all()


def sweep(project, *arguments):
    return spawn("sweep", project.file, "--executor", "slurm", "--json", *arguments)


def weights_of(record):
    folders = [Path(record["path"], trial["id"]) for trial in record["trials"]]
    return [cli_json("show", folder)["weights_sha256"] for folder in folders]


def files_with(text):
    files = [path for path in runs_dir().rglob("*") if path.is_file()]
    return [path for path in files if text.encode() in path.read_bytes()]


@on_a_cluster
def test_requeued_trials_and_a_killed_submitter_end_with_local_weights(tmp_path, monkeypatch):
    project = PacedProject(tmp_path, token=TOKEN)
    monkeypatch.setenv("LAB_TOKEN", TOKEN)
    # This may not outrank a flag, nor SQUEUE_PARTITION hide a job.
    monkeypatch.setenv("SBATCH_PARTITION", "main")
    options = ("--partition=other", "--time=1:30:00", "--gres=card:1", "--mem=1G", "--account=lab")
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_PARTITION", "main")
        process = sweep(project, "--vary=model.width=4,5,6", *options, "--sbatch=comment=a b;c")
    project.wait_for_steps(4, process)
    project.wait_for_steps(5, process)
    wait_until(lambda: len(queued()) == 3, process)
    first, second, third = queued()
    assert set(queued("%P %l %b %m %a %k")) == {"other 1:30:00 gres:card:1 1G lab a b;c"}
    assert len(list(runs_dir().glob("*/slurm/*/*_submitted.pkl"))) == 3
    assert files_with(TOKEN) == []

    # The warning of a time limit. The third trial takes the core, and the first queues again.
    slurm("scancel", "--batch", "--signal=USR2", first)
    wait_until(lambda: len(list(runs_dir().glob(f"*/slurm/*/{int(third) + 1}_submitted.pkl"))))
    project.wait_for_steps(6, process)
    process.kill()
    process.communicate()

    slurm("scontrol", "requeue", second)
    project.wait_for_steps(4)
    process = spawn("resume", "last", "--json")
    wait_until(lambda: cli_json("show", "last")["status"] == "running", process)
    project.release()
    output, errors = finish(process)

    record = json.loads(output)
    again = str(int(third) + 1)
    assert record["status"] == "finished"
    assert "still queued or running" in errors
    assert [project.slurm_jobs(width) for width in (4, 5, 6)] == [[first, again], [second], [third]]
    assert queued(states="all")[-1] == again
    assert [project.steps(width) for width in (4, 5, 6)] == [EVERY_STEP_ONCE] * 3
    assert weights_of(record) == [project.local_weights(width) for width in (4, 5, 6)]
    left = sorted(path.name for path in Path(record["path"], "slurm").iterdir())
    assert left == [f"{trial['id']}.log" for trial in record["trials"]]


@on_a_cluster
def test_a_submitter_that_is_killed_before_it_learns_the_jobs_id(tmp_path, monkeypatch):
    project = PacedProject(tmp_path)
    project.release()
    wrapper = tmp_path / "bin" / "sbatch"
    wrapper.parent.mkdir()
    wrapper.write_text(
        f'#!/bin/sh\n{shutil.which("sbatch")} "$@"\n'
        'case "$*" in *gpurun-checks*) ;; *) kill -KILL $PPID ;; esac\n'
    )
    wrapper.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}")
        finish(sweep(project), status=-signal.SIGKILL)
    (orphan,) = queued()

    record = json.loads(finish(spawn("resume", "last", "--json"))[0])
    assert record["status"] == "finished"
    assert project.steps(8) == EVERY_STEP_ONCE
    assert orphan in queued(states="cancelled")


@on_a_cluster
def test_rm_cancels_the_queued_jobs_of_a_killed_sweep_and_no_others(tmp_path):
    project = PacedProject(tmp_path)
    other = slurm("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    process = sweep(project, "--vary=model.width=4,5", "--sbatch=cpus-per-task=2")
    project.wait_for_steps(4, process)
    wait_until(lambda: len(list(runs_dir().glob("*/slurm/*/*_submitted.pkl"))) == 2, process)
    process.kill()
    process.communicate()
    _, running, waiting = queued()
    slurm("scontrol", "hold", waiting)
    slurm("scancel", running)
    wait_until(lambda: queued() == [other, waiting])

    cli("rm", "last", status=2)
    (folder,) = runs_dir().iterdir()
    cli("rm", shutil.copytree(folder, runs_dir() / "copy"), "--yes")
    assert queued() == [other, waiting]
    assert waiting in cli("rm", "last", "--yes").stderr
    assert queued() == [other]
    assert not list(runs_dir().iterdir())


@on_a_cluster
def test_a_job_that_someone_cancels_is_left_and_ctrl_c_cancels_the_rest(tmp_path):
    project = PacedProject(tmp_path)
    process = sweep(project, "--vary=model.width=4,5,6,7", "--jobs=2", "--sbatch=cpus-per-task=2")
    project.wait_for_steps(4, process)
    wait_until(lambda: len(queued()) == 2, process)
    first, second = queued()
    slurm("scancel", first)
    project.wait_for_steps(5, process)
    wait_until(lambda: queued("%t") == ["R", "PD"], process)
    process.send_signal(signal.SIGINT)
    _, errors = finish(process, status=130)

    assert queued() == []
    assert f"Slurm job {first} was cancelled" in errors
    assert [project.slurm_jobs(width) for width in (4, 5, 6)] == [[first], [second], []]
    record = cli_json("show", "last")
    statuses = [trial["status"] for trial in record["trials"]]
    assert statuses == ["interrupted", "interrupted", "waiting", "waiting"]
    saved = json.loads(Path(record["path"], record["trials"][1]["id"], "run.json").read_text())
    assert saved["steps"] == project.steps(5)[-1]


@on_a_cluster
def test_a_trial_that_always_dies_fails_and_a_preempted_one_on_random_data_begins_anew(tmp_path):
    project = PacedProject(tmp_path, fatal_width=5, random=True)
    process = sweep(project, "--vary=model.width=4,5")
    project.wait_for_steps(4, process)
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: project.steps(4).count(1) == 2, process)
    project.release()
    preempted, fatal = json.loads(finish(process)[0])["trials"]

    assert (preempted["status"], fatal["status"]) == ("finished", "failed")
    assert len(project.slurm_jobs(4)) == 1
    assert project.steps(4)[-STEPS:] == EVERY_STEP_ONCE
    assert "cut short 3 times with no new step saved: Slurm job" in fatal["error"]
    assert Path(fatal["error"].rpartition("see ")[2]).exists()


@on_a_cluster
def test_the_docs_script_goes_on_after_a_warning_and_a_requeue(here, monkeypatch):
    page = (TESTS.parent / "docs" / "guides" / "cluster.md").read_text(encoding="utf-8")
    (script,) = re.findall(r"^```bash\n(.*?)^```", page, re.M | re.S)
    (here / "job.sh").write_text(script)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    project = PacedProject(here)
    job = slurm("sbatch", "--parsable", "job.sh", project.file)
    for stop in (("scancel", "--signal=USR1"), ("scontrol", "requeue")):
        project.wait_for_steps(8)
        slurm(*stop, job)
        wait_until(lambda: queued("%t") == ["PD"])
    project.release()
    wait_until(lambda: not queued())

    assert job in queued(states="completed"), (here / f"slurm-{job}.out").read_text()
    (record,) = cli_json("runs")
    assert project.steps(8) == EVERY_STEP_ONCE
    assert cli_json("show", record["id"])["weights_sha256"] == project.local_weights(8)


@on_a_cluster
def test_a_later_sweep_removes_what_a_kill_during_the_checks_has_left():
    def sweep_again():
        cli("sweep", XOR, "--executor=slurm", "--partition=nowhere", status=2)

    process = spawn("sweep", XOR, "--executor=slurm", "--sbatch=hold")
    wait_until(lambda: list(runs_dir().glob(".slurm-*/*/*_submitted.pkl")), process)
    process.kill()
    process.communicate()
    (scratch,) = runs_dir().iterdir()
    os.utime(scratch, (0, 0))
    sweep_again()
    assert scratch.exists(), "its job is still queued"
    slurm_cluster.cancel_all()
    os.utime(scratch)
    sweep_again()
    assert scratch.exists(), "it is new"
    os.utime(scratch, (0, 0))
    sweep_again()
    assert not scratch.exists()


@on_a_cluster
def test_a_refusal_and_a_bad_setting_leave_nothing(tmp_path):
    result = cli("sweep", XOR, "--executor=slurm", "--partition=nowhere", status=2)
    assert result.stderr.count("invalid partition specified: nowhere") == 1
    with pytest.raises(gpurun.InputError, match="Invalid --time specification"):
        gpurun.sweep(XOR, executor="slurm", time="soon")

    before = queued(states="all")
    project = PacedProject(tmp_path)
    with pytest.raises(gpurun.InputError, match=r"(?s)model.width = -1.*No trial was started"):
        gpurun.sweep(project.file, vary={"model.width": [4, 5, -1]}, executor="slurm", time=5)
    assert len(queued(states="all")) == len(before) + 1
    assert not runs_dir().exists()


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--partition=gpu"], "--partition is for the executor slurm, not local"),
        (["--sbatch=qos=high"], "--sbatch is for the executor slurm"),
        (["--executor=slurm", "--address=127.0.0.1:1"], "--address is for the executor ray"),
        (["--executor=slurm", "--sbatch=-c4"], "should be a long option of sbatch"),
        (["--executor=slurm", "--sbatch=--job-n=mine"], "job-n cannot be given"),
        (["--executor=slurm", "--sbatch=time=5"], "time is an option of the sweep itself"),
        (["--executor=slurm"], "needs Slurm's sbatch"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(flags, problem, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert problem in cli("sweep", XOR, *flags, status=2).stderr
    assert not runs_dir().exists()
