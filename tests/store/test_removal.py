"""`rm` removes what it lists, and nothing else."""

import io
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gpurun
from gpurun.store import locks, removal
from support import (
    TESTS,
    cli,
    cli_json,
    copy_project,
    experiment,
    posix_only,
    run,
    runs_dir,
    stopped_at,
    weights,
    write,
)

FINISHED = TESTS / "fixtures" / "format-1" / "finished"
SWEEP = "64f991-sweep"
PARTS = """
from torch import nn

def frozen():
    body = nn.Sequential(nn.Linear(4, 700), nn.Linear(700, 700), nn.Linear(700, 4))
    return nn.Sequential(body.requires_grad_(False), nn.Linear(4, 3))

def taught(teacher):
    return nn.Linear(4, 3)
"""


@pytest.fixture(autouse=True)
def project(here, monkeypatch):
    monkeypatch.setenv("GPURUN_RUNS_DIR", str(here / "runs"))
    (here / "parts.py").write_text(PARTS)


@pytest.fixture
def outside(here):
    (folder := here / "outside").mkdir()
    (folder / "thesis.tex").write_text("three years")
    return folder


@pytest.fixture
def sweep(here):
    """Half done: its first trial is finished, and its second interrupted."""
    copy_project(TESTS / "fixtures" / "format-1" / "project", here)
    return runs_dir() / SWEEP


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def stored(name, **changes):
    folder = shutil.copytree(FINISHED, runs_dir() / name)
    edit(folder / "run.json", **({"id": name, "path": str(folder)} | changes))
    return folder


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "lock"]
    return {path: path.read_bytes() for path in files}


def refused(*words):
    """The error of an `rm --yes` that leaves the whole project as it was."""
    before = contents(runs_dir().parent)
    errors = cli("rm", *words, "--yes", status=2).stderr
    assert contents(runs_dir().parent) == before
    return errors


def link_folder(link, target):
    if os.name == "nt":
        subprocess.run(["cmd", "/c", "mklink", "/J", link, target], check=False)
        if not link.is_dir():
            pytest.skip("this system makes no junctions")
    else:
        link.symlink_to(target)


class Keyboard(io.StringIO):
    def __init__(self, answer, meanwhile=lambda: None):
        super().__init__(answer)
        self.meanwhile = meanwhile

    def isatty(self):
        return True

    def readline(self):
        self.meanwhile()
        return super().readline()


def test_it_lists_and_asks_and_without_a_terminal_refuses(monkeypatch, capsys):
    folder = stored("a", tags=["paper"])
    kept = stored("b")
    size = sum(map(len, contents(folder).values()))
    errors = cli("rm", "a", status=2).stderr
    assert all(word in errors for word in (f"{size / 1e3:.0f} kB", "tagged paper", "--yes"))
    for answer in ("\n", "no\n", ""):
        monkeypatch.setattr("sys.stdin", Keyboard(answer))
        with pytest.raises(gpurun.RunError, match="nothing was removed"):
            gpurun.rm("a")
    assert "[y/N]" in capsys.readouterr().err
    monkeypatch.setattr("sys.stdin", Keyboard("y\n"))
    assert gpurun.rm("a", folder)["bytes"] == size
    assert list(runs_dir().iterdir()) == [kept]


def test_the_listing_names_the_users_own_files(sweep, monkeypatch):
    folder = run(experiment(model="parts.py:frozen", tags=["a"])).path
    gpurun.tag(folder, "b")
    assert "did not write" not in cli("rm", folder, sweep, status=2).stderr
    (folder / "figures").mkdir()
    (sweep / f"{SWEEP}.0" / "notes.txt").touch()
    listed = " ".join(cli("rm", folder, sweep, status=2).stderr.split())
    assert "did not write: figures" in listed
    assert f"did not write: {SWEEP}.0/notes.txt" in listed
    monkeypatch.setattr("sys.stdin", Keyboard("y\n", (folder / "empty.txt").touch))
    with pytest.raises(gpurun.RunError, match="changed meanwhile"):
        gpurun.rm(folder)


def test_all_is_checked_again_after_the_answer(monkeypatch):
    first = run(experiment())
    later = experiment(start_from=first.id)
    monkeypatch.setattr("sys.stdin", Keyboard("y\n", lambda: stopped_at(later, 2)))
    with pytest.raises(gpurun.InputError, match="needs"):
        gpurun.rm(first)
    assert gpurun.show(first).status == "finished"


@pytest.mark.windows
def test_one_refusal_keeps_them_all():
    stored("a")
    lock = locks.acquire(stored("b"))
    assert "b is running" in refused("a", "b")
    assert "b is running" in refused("a", "b", "--checkpoints")
    lock.release()
    assert "there is no run 'c'" in refused("a", "c")
    stored("newer", format=2)
    assert "Upgrade gpurun" in refused("a", "newer")


def test_a_name_is_not_taken_for_the_start_of_another():
    stored("exp10")
    stored("1a2b3c-xor")
    assert "give its whole id" in refused("exp1")
    assert "give its whole id" in refused("1")
    assert [each["id"] for each in cli_json("rm", "1a2", "-y")["removed"]] == ["1a2b3c-xor"]


def test_an_id_that_was_chosen_is_given_whole_and_is_free_again(here):
    command = ["exp", write(here, experiment()), "--id", "202701-exp10"]
    first = cli_json(*command)
    assert "give its whole id" in refused("202701-exp1")
    cli("rm", first["id"], "--checkpoints", "--yes")
    assert cli_json(*command) == first
    assert "no checkpoint" in cli(*command, "--set", "train.epochs=9", status=2).stderr
    cli("rm", first["id"], "--yes")
    assert cli_json(*command, "--set", "train.epochs=1")["epochs"] == 1


# Nothing outside the run


@pytest.mark.windows
def test_a_linked_folder_in_a_run_is_not_entered(outside):
    folder = stored("a")
    (outside / "run.json").write_text("{}")
    before = contents(outside)
    size = sum(map(len, contents(folder).values()))
    (folder / "logged").mkdir()
    link_folder(folder / "data", outside)
    link_folder(folder / "logged" / "deep", outside)
    (outside / "large").write_bytes(bytes(10**6))
    assert size <= cli_json("rm", "a", "--yes")["bytes"] < size + 10**4
    (outside / "large").unlink()
    assert contents(outside) == before
    assert not list(runs_dir().iterdir())


@posix_only
@pytest.mark.parametrize("flags", [[], ["--checkpoints"]])
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_linked_file_keeps_its_content(outside, link, flags):
    folder = stored("a")
    for name in ("checkpoint.safetensors", "frozen.safetensors", "checkpoint.safetensors.partial"):
        (folder / name).unlink(missing_ok=True)
        (outside / name).write_text("mine")
        link(folder / name, outside / name)
    (folder / "loop").symlink_to("loop")
    before = contents(outside)
    cli("rm", "a", "--yes", *flags)
    assert not os.path.lexists(folder / "checkpoint.safetensors")
    assert contents(outside) == before


@posix_only
def test_a_lock_that_is_a_link_is_not_opened(outside):
    (stored("a", status="running") / "lock").symlink_to(outside / "thesis.tex")
    assert "is a link" in refused("a")


@pytest.mark.parametrize("flags", [[], ["--checkpoints"]])
@pytest.mark.windows
def test_a_run_that_is_a_link_is_not_followed(outside, flags):
    target = stored("1a2b3c-xor").rename(outside / "1a2b3c-xor")
    link_folder(runs_dir() / target.name, target)
    for reference in (target.name, "1a2", "last", f"runs/{target.name}/", f"runs/{target.name}/."):
        assert "is a link to" in refused(reference, *flags)
    cli("rm", target, "--yes", *flags)
    assert not (target / "checkpoint.safetensors").exists()


def test_a_folder_that_windows_marks_as_a_junction_is_a_link(monkeypatch):
    folder = stored("a")
    lstat = Path.lstat

    def as_on_windows(path):
        tag = 0xA0000003 if path == folder else 0
        return SimpleNamespace(st_mode=lstat(path).st_mode, st_size=0, st_reparse_tag=tag)

    monkeypatch.setattr(Path, "lstat", as_on_windows)
    assert "is a link" in refused("a")


def test_a_runs_folder_that_is_a_link_works(outside):
    link_folder(runs_dir(), outside)
    cli("rm", run(experiment()).id, "--yes")
    assert [path.name for path in outside.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("flags", [[], ["--checkpoints"]])
def test_paths_in_records_and_linked_trials_lead_nowhere(sweep, outside, flags):
    other = shutil.copytree(sweep / f"{SWEEP}.0", outside / "other")
    link_folder(sweep / f"{SWEEP}.2", other)
    trials = json.loads((sweep / "sweep.json").read_text())["trials"]
    trials[0]["id"] = str(other)
    trials[1]["id"] = "../../outside/other"
    edit(sweep / "sweep.json", trials=trials, path=str(outside), moved_from=[str(other)])
    folder = stored("a", id="../outside", path=str(other))
    before = contents(outside)
    cli("rm", SWEEP, "a", "--yes", *flags)
    assert contents(outside) == before
    assert not (folder / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("flags", [[], ["--checkpoints"]])
@pytest.mark.parametrize("copied", ["run.json", "metrics.jsonl", "sweep.json", "*"])
def test_a_project_with_a_runs_files_in_it_is_no_run(sweep, outside, copied, flags):
    (outside / "checkpoint.safetensors").write_text("mine")
    for file in [*FINISHED.glob(copied), *sweep.glob(copied.replace("*", "none"))]:
        shutil.copy(file, outside)
    for record in (*outside.glob("run.json"), *outside.glob("sweep.json")):
        edit(record, path=str(outside))
    refused(outside, *flags)
    refused("outside", "--runs-dir", ".", *flags)


@pytest.mark.parametrize("reference", [".", "..", "runs", "runs/..", "runs/a/..", "/", ""])
def test_the_project_and_the_runs_folder_stay(here, reference):
    stored("a")
    refused(reference)
    for folder in (here, runs_dir()):
        shutil.copytree(FINISHED, folder, dirs_exist_ok=True)
        edit(folder / "run.json", id=folder.name, path=str(folder))
    refused(reference)
    refused(reference, "--checkpoints")


def test_the_folder_that_you_are_in_and_a_run_inside_a_run_stay(here, monkeypatch):
    folder = stored("a")
    monkeypatch.chdir(folder)
    assert "that you are in" in refused("a")
    monkeypatch.chdir(here)
    shutil.copytree(FINISHED, folder / "runs" / "inner")
    assert "holds another run" in refused("a")


def test_a_damaged_or_renamed_run_goes_unless_it_holds_other_files():
    (stored("cut") / "run.json").write_text("{")
    (stored("lost") / "run.json").unlink()
    renamed = stored("old").rename(runs_dir() / "new")
    for name in ("cut", "lost", "new"):
        (mine := runs_dir() / name / "plot.py").touch()
        assert "also holds plot.py" in refused(name)
        mine.unlink()
    cli("rm", "cut", "lost", renamed, "--yes")
    assert not list(runs_dir().iterdir())


# Sweeps


def test_a_trial_goes_only_with_its_sweep(sweep):
    assert "Remove the sweep" in refused(f"{SWEEP}.0")
    assert len(cli_json("rm", f"{SWEEP}.0", SWEEP, "--yes")["removed"]) == 1
    assert not sweep.exists()


def test_a_clusters_sweep_goes_with_a_warning_where_there_is_no_cluster(sweep, monkeypatch):
    monkeypatch.setenv("PATH", "")
    plan = json.loads((sweep / "sweep.json").read_text())["plan"]
    edit(sweep / "sweep.json", path=str(sweep), plan=plan | {"executor": {"name": "slurm"}})
    assert "has left in a queue" in cli("rm", SWEEP, "--yes").stderr
    assert not sweep.exists()


@pytest.mark.parametrize("flags", [[], ["--checkpoints"]])
def test_a_trial_that_runs_without_its_sweeps_process_keeps_the_sweep(sweep, flags):
    lock = locks.acquire(sweep / f"{SWEEP}.1")
    assert f"has a running trial, {SWEEP}.1" in refused(SWEEP, *flags)
    lock.release()


def test_a_sweep_without_its_finished_trials_checkpoints_still_ends(sweep):
    cli("rm", SWEEP, "--checkpoints", "--yes")
    assert [path.parent.name for path in sweep.glob("*/checkpoint.*")] == [f"{SWEEP}.1"]
    assert {trial["status"] for trial in cli_json("resume", SWEEP)["trials"]} == {"finished"}


# What others need


@pytest.mark.parametrize("ending", ["", "model.safetensors", "checkpoint.safetensors"])
def test_what_an_unfinished_run_started_from_stays_until_that_has_finished(ending):
    first = run(experiment())
    later = stopped_at(experiment(start_from=str(first.path / ending)), 3)
    assert f"{later.name} (interrupted) needs" in refused(first.id)
    if ending.startswith("checkpoint"):
        assert "needs" in refused(first.id, "--checkpoints")
    else:
        cli("rm", first.id, "--checkpoints", "--yes")
    gpurun.resume(later, quiet=True)
    assert f"{later.name} started from" in cli("rm", first.id, "--yes").stderr
    assert len(gpurun.predict(later, torch.zeros(2, 4))) == 2
    assert gpurun.resume(later, {"train.epochs": 3}, quiet=True).epochs == 3


def test_a_moved_projects_run_is_still_needed_and_goes_with_what_needs_it(here, monkeypatch):
    first = run(experiment())
    later = stopped_at(experiment(start_from=first.id), 3)
    moved = (here / "runs").rename(here / "moved")
    monkeypatch.setenv("GPURUN_RUNS_DIR", str(moved))
    assert "needs" in refused(first.id)
    cli("rm", first.id, later.name, "--yes")
    assert not list(moved.iterdir())


@pytest.mark.parametrize("form", ["{path}/model.safetensors", "runs/{id}", "{id}"])
def test_a_run_that_a_finished_runs_model_names_stays(form):
    teacher = run(experiment())
    option = form.format(path=teacher.path, id=teacher.id)
    student = run(experiment(model={"name": "parts.py:taught", "teacher": option}))
    assert "by its model.teacher" in refused(teacher.id)
    cli("rm", teacher.id, "--checkpoints", "--yes")
    gpurun.rm([teacher, student], yes=True)


def test_a_plain_word_or_a_note_names_no_run():
    folder = stored("adam")
    run(experiment(note=str(folder)))
    cli("rm", "adam", "--yes")


@posix_only
def test_a_file_that_another_run_links_to_stays():
    first = stored("a")
    (shared := stored("b") / "model.safetensors").unlink()
    shared.symlink_to(first / "model.safetensors")
    assert "by its link model.safetensors" in refused("a")


@pytest.mark.parametrize("how", ["file", "set", "vary"])
def test_what_a_sweeps_waiting_trials_start_from_stays(here, monkeypatch, how):
    first = run(experiment())
    start = {"file": f"../runs/{first.id}", "set": first.id[:4], "vary": "last"}[how]
    document = experiment(start_from=start) if how == "file" else experiment()
    (here / "files").mkdir()
    file = write(here / "files", document)
    flags = [] if how == "file" else [f"--{how}", f"start_from={start}"]
    folder = Path(cli_json("sweep", file, "--seeds", 1, *flags)["path"])
    shutil.rmtree(folder / f"{folder.name}.0")
    edit(folder / "sweep.json", status="interrupted")
    assert f"{folder.name} (interrupted) needs" in refused(first.id)
    edit(folder / "sweep.json", status="finished")
    cli("rm", first.id, "--yes")


# Checkpoints


@pytest.mark.parametrize("changes", [{"callbacks": ["ema"]}, {"model": "parts.py:frozen"}])
def test_without_its_checkpoint_a_run_does_all_but_train_on(here, changes):
    result = run(experiment(**changes))
    rows = torch.randn(5, 4)
    answers = result.predict(rows)
    before = contents(result.path)
    freed = gpurun.rm(result, checkpoints=True, yes=True)["bytes"]
    assert freed == len(before.pop(result.path / "checkpoint.safetensors"))
    assert result.predict(rows).equals(answers)
    cli("export", result.id, "-o", "model.safetensors")
    scored = run(experiment(start_from=result.id, train={"epochs": 0}, **changes))
    torch.testing.assert_close(weights(scored.path), weights(here))
    longer = cli("resume", result.id, "--set", "train.epochs=9", status=2).stderr
    assert "has no checkpoint to train on from" in longer
    assert "start_from" in longer
    assert "extends it" not in cli("resume", result.id).stderr
    assert contents(result.path) == before
    assert "no checkpoints" in cli("rm", result.id, "--checkpoints").stdout


def test_a_checkpoint_that_is_the_only_whole_copy_stays():
    assert "all that it has learnt" in refused(stopped_at(experiment(), 3), "--checkpoints")
    final = stored("a") / "model.safetensors"
    final.write_bytes(final.read_bytes()[:-4] + b"oops")
    assert "checksum does not hold" in refused("a", "--checkpoints")


# Cut short


@pytest.mark.parametrize("fault", [KeyboardInterrupt, PermissionError(13, "Permission denied")])
def test_a_removal_that_is_cut_short_leaves_no_run_and_can_be_finished(sweep, monkeypatch, fault):
    def cut_short(folder):
        raise fault

    stored("a")
    others = {record["id"] for record in cli_json("runs")} - {"a", SWEEP}
    with monkeypatch.context() as patch:
        patch.setattr(removal.shutil, "rmtree", cut_short)
        cli("rm", SWEEP, "a", "--yes", status=130 if fault is KeyboardInterrupt else 1)
    assert {record["id"] for record in cli_json("runs")} == others
    assert cli("runs").stderr.count("a removal has not ended") == 2
    rests = list(runs_dir().glob(".*"))
    for rest in rests:
        assert not list(rest.rglob("run.json"))
        cli("show", rest, status=2)
    cli("rm", *rests, "--yes")
    assert {path.name for path in runs_dir().iterdir()} == others
