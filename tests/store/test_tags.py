import csv
import io
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpurun
from gpurun.config.files import open_source
from gpurun.process.context import Observer
from gpurun.runner import launch
from gpurun.store.folder import RunFolder
from gpurun.studies.sweep.jobs import read_folders
from support import (
    TESTS,
    cli,
    cli_json,
    copy_project,
    experiment,
    finish,
    host,
    posix_only,
    resume,
    run,
    runs_dir,
    spawn,
    stopped_at,
    wait_until,
    write,
)


def listed(*flags):
    return [record["id"] for record in cli_json("runs", *flags)]


def test_tags_and_the_note_start_as_the_files_and_can_be_changed():
    first = run(experiment(tags=["paper"], note="Is dropout needed?"))
    second = run(experiment())
    assert cli_json("tag", first.id, "best", "paper") == {
        "id": first.id,
        "tags": ["paper", "best"],
        "note": "Is dropout needed?",
    }
    assert gpurun.tag(second, ["best"], note="=No\n\x1b[2J")["tags"] == ["best"]
    assert listed("--tag", "best") == [first.id, second.id]
    assert listed("--tag", "best", "--tag", "paper") == [first.id]
    assert list(gpurun.runs(tag="paper").note) == ["Is dropout needed?"]
    for shown in (cli("runs").stdout, cli("show", first.id).stdout):
        assert "paper, best" in shown
        assert "Is dropout needed?" in shown
    assert "\x1b" not in cli("runs").stdout + cli("show", "last").stdout + cli("tag", "last").stdout
    assert list(csv.DictReader(io.StringIO(cli("runs", "--csv").stdout)))[1]["note"][:2] == "'="

    cli("tag", first.id, "paper", "--remove", "--note", "")
    assert listed("--tag", "paper") == []
    assert "paper" not in cli("show", first.id).stdout
    assert "needed" not in cli("show", first.id).stdout + cli("compare", first.id, "last").stdout


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["new", " "], "is no tag"),
        (["x" * 101], "is no tag"),
        (["--remove"], "name the tags"),
        (["paper", "papr", "--remove"], "Did you mean 'paper'"),
    ],
)
def test_bad_input_changes_nothing(words, error):
    run(experiment(tags=["paper"]))
    assert error in cli("tag", "last", *words, "--note", "new", status=2).stderr
    assert gpurun.tag("last") | {"id": ""} == {"id": "", "tags": ["paper"], "note": None}


def test_a_run_that_writes_its_record_again_keeps_what_was_tagged_meanwhile():
    class Tags(Observer):
        def stepped(self, step, epoch, metrics):
            if step == 3:
                cli("tag", "last", "old", "--remove")
                cli("tag", "last", "new", "--note", "while running")

    document = experiment(tags=["old"], train={"checkpoint_every_seconds": 0})
    launch.start(open_source(document), host(Tags()))
    shown = cli_json("show", "last")
    assert (shown["tags"], shown["note"]) == (["new"], "while running")

    folder = stopped_at(document, 2)
    gpurun.tag(folder, "stopped")
    assert resume(folder)["tags"] == ["old", "stopped"]
    assert resume(folder, **{"train.epochs": 3})["tags"] == ["old", "stopped"]


@posix_only
@pytest.mark.slow
def test_a_running_sweep_keeps_its_tags_and_lends_them_to_its_trials(here):
    process = spawn("sweep", write(here, experiment(train={"epochs": 10**7})), "--seeds", 1)
    (trial,) = wait_until(lambda: list(runs_dir().glob("*/*/run.json")), process)
    cli("tag", "last", "night")
    process.send_signal(signal.SIGTERM)
    finish(process, 143)
    assert cli_json("show", "last")["tags"] == ["night"]
    assert listed("--trials", "--tag", "night") == [trial.parent.name]


def test_a_folder_that_returns_from_another_machine_brings_no_old_tags():
    result = run(experiment())
    gpurun.tag(result, "before")
    sent = read_folders(runs_dir(), [result.id])
    gpurun.tag(result, "meanwhile")
    RunFolder(runs_dir()).write_files(sent)
    assert gpurun.tag(result)["tags"] == ["before", "meanwhile"]


def test_commands_at_once_lose_nothing():
    result = run(experiment())
    names = [f"tag-{number}" for number in range(24)]
    processes = [spawn("tag", result.id, name) for name in names[:4]]
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda name: gpurun.tag(result, name), names[4:]))
    for process in processes:
        finish(process)
    assert sorted(gpurun.tag(result)["tags"]) == sorted(names)


@pytest.mark.parametrize("fixture", ["format-1/project", "format-2"])
def test_runs_of_released_formats_are_tagged_watched_and_removed(here, monkeypatch, fixture):
    copy_project(TESTS / "fixtures" / fixture, here)
    monkeypatch.setenv("GPURUN_RUNS_DIR", str(here / "runs"))
    before = cli_json("runs")
    for record in before:
        cli("tag", record["id"], "old", "--note", "kept")
        assert record["status"] in cli("watch", record["id"]).stdout
    assert cli_json("runs") == [each | {"tags": ["old"], "note": "kept"} for each in before]
    for record in before:
        if record["status"] == "finished":
            assert gpurun.rm(record["id"], checkpoints=True, yes=True)["bytes"]
    cli("rm", *(record["id"] for record in before), "--yes")
    assert not list((here / "runs").iterdir())


def test_a_secret_in_a_note_or_a_tag_is_masked():
    result = run(experiment())
    token = "hf_" + "a1B2" * 8
    assert token not in cli("tag", "last", token, "--note", f"with {token}").stdout
    assert token not in (result.path / "tags.json").read_text()


def test_a_damaged_file_of_tags_leaves_the_run_open_and_is_not_written_over():
    result = run(experiment(tags=["first"]))
    (result.path / "tags.json").write_text('{"format": 1, "tags": ["mine"')
    shown = cli("show", "last", "--json")
    assert json.loads(shown.stdout)["tags"] == ["first"]
    assert "tags.json cannot be read" in shown.stderr
    assert "Mend or delete" in cli("tag", "last", "new", status=2).stderr
    assert "mine" in (result.path / "tags.json").read_text()
