import csv
import io
import json
import shutil

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import gpurun
from gpurun.cli import cli as root
from gpurun.store import catalog
from support import TESTS, cli, cli_json, experiment, run, runs_dir

FINISHED = TESTS / "fixtures" / "format-1" / "finished"


def stored(name, /, **changes):
    folder = shutil.copytree(FINISHED, runs_dir() / name, dirs_exist_ok=True)
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | changes))
    return folder


def test_a_run_is_found_by_id_prefix_folder_or_last():
    stored("abc1-x", created="2030-01-02")
    folder = stored("abd2-x", created="2030-01-01")
    for reference, found in {
        "abd2-x": "abd2-x",
        "abd": "abd2-x",
        folder: "abd2-x",
        "last": "abc1-x",
    }.items():
        assert cli_json("show", reference)["id"] == found
    assert "abc1-x, abd2-x" in cli("show", "ab", status=2).stderr
    assert "there is no run 'zz'" in cli("show", "zz", status=2).stderr


def test_runs_filters_and_sorts():
    for name, lr in (("a", 0.03), ("b", 0.0), ("c", 0.003)):
        run(experiment(name=name, optimizer={"name": "adam", "lr": lr}))

    def names(*flags):
        return "".join(record["name"] for record in cli_json("runs", *flags))

    assert names() == "abc"
    assert names("--sort", "test_loss") == "acb"
    assert names("--sort", "test_accuracy")[0] == "a"
    assert names("--sort", "optimizer.lr", "--reverse", "--limit", 2) == "ac"
    assert names("--sort", "test_loss", "--limit", 1) == "a"
    assert names("--limit", 2) == "bc"
    assert names("--limit", 2, "--reverse") == "cb"
    assert names("--limit", 1, "--name", "[ab]") == "b"
    assert list(gpurun.runs(limit=2).name) == ["b", "c"]
    assert names("--where", "optimizer.lr=3e-3") == "c"
    assert names("--name", "[ab]", "--status", "finished") == "ab"
    assert names("--status", "failed") == ""
    assert "Did you mean 'test_loss'" in cli("runs", "--sort", "testloss", status=2).stderr


def test_compare_shows_only_the_settings_that_differ():
    ids = [run(experiment(), **{"optimizer.lr": lr}).id for lr in (0.1, 0.2)]
    assert cli_json("compare", *ids)["settings"] == {"optimizer.lr": [0.1, 0.2]}
    shown = cli("compare", *ids).stdout
    assert all(word in shown for word in ("optimizer.lr", "test_accuracy", "train time"))
    assert "batch_size" not in shown


def test_a_damaged_or_newer_folder_does_not_break_the_listing():
    stored("good")
    stored("newer", format=2)
    (stored("cut") / "run.json").write_text('{"format": 1, "na')
    assert [record["id"] for record in cli_json("runs")] == ["good"]
    assert cli("runs").stderr.count("Warning") == 2
    for command in ("show", "resume"):
        assert (
            "has format 2, and this gpurun reads up to format 1"
            in cli(command, "newer", status=2).stderr
        )


def test_looking_at_a_run_needs_no_plugin_and_runs_no_code(monkeypatch, here):
    (here / "net.py").write_text(
        "import torch\nopen('ran', 'w').close()\nnet = torch.nn.Linear(4, 3)"
    )
    result = run(experiment(model="net.py:net"))
    (here / "ran").unlink()
    monkeypatch.setenv("GPURUN_DISABLE_PLUGINS", "gpurun-torch")
    assert result.id in cli("runs").stdout
    cli("show", "last")
    cli("compare", "last", "last")
    cli("report", "last", "-o", "page.html")
    assert not (here / "ran").exists()


def test_users_text_stays_text_in_csv_and_on_a_terminal():
    stored("a", name='=HYPERLINK("x")', notes=["\x1b[2Jgone"])
    (row,) = csv.DictReader(io.StringIO(cli("runs", "--csv").stdout))
    assert row["name"] == '\'=HYPERLINK("x")'
    assert "\\x1b[2Jgone" in cli("show", "a").stdout


def paths_in(value, path=()):
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    return [
        found for key, child in children for found in [(*path, key), *paths_in(child, (*path, key))]
    ]


PLACES = paths_in(json.loads((FINISHED / "run.json").read_text()))
JUNK = st.sampled_from(
    [None, -1, 0, 1e308, 10**400, True, "", "sweep", "\ud800", [], [None], {}, {"a": []}]
)


def looks_or_explains(*arguments):
    result = CliRunner().invoke(root, list(arguments), catch_exceptions=False)
    assert result.exit_code in (0, 2), result.stderr
    assert "--debug" not in result.stderr


@pytest.mark.slow
@settings(max_examples=250)
@given(st.sampled_from([*PLACES, ("kind",), ("profile",), ("git",), ("error",)]), JUNK)
def test_any_value_in_a_record_gives_a_result_or_a_clear_error(place, junk):
    file = stored("a") / "run.json"
    record = holder = json.loads(file.read_text())
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = junk
    file.write_text(json.dumps(record))
    for command in (
        "runs --sort seconds",
        "runs --csv --trials",
        "show a",
        "show a --json",
        "compare a a",
    ):
        looks_or_explains(*command.split())


@pytest.mark.parametrize("name", sorted(path.name for path in FINISHED.glob("*")))
@settings(max_examples=12)
@given(st.floats(0, 1), st.binary(max_size=4), st.booleans())
def test_any_bytes_in_a_run_folder_give_a_result_or_a_clear_error(name, share, junk, cut):
    file = stored("a") / name
    content = file.read_bytes()
    at = int(share * len(content))
    file.write_bytes(content[:at] + junk + (b"" if cut else content[at + len(junk) :]))
    for command in ("show a --csv", "predict a --values 0,1", "resume a --set train.epochs=41"):
        looks_or_explains(*command.split())


@pytest.mark.parametrize("damage", [lambda file: file.write_text("{"), lambda file: file.unlink()])
def test_last_names_the_damaged_run_that_it_passes_over(damage, capsys):
    older, newer = run(experiment()), run(experiment())
    damage(newer.path / "run.json")
    assert gpurun.show("last").id == older.id
    assert newer.id in capsys.readouterr().err


def test_a_folders_name_keeps_to_what_the_locale_can_encode(tmp_path, monkeypatch):
    assert catalog.create(tmp_path, "Größe").name.endswith("-Größe")
    monkeypatch.setattr("sys.getfilesystemencoding", lambda: "ascii")
    assert catalog.create(tmp_path, "Größe").name.endswith("-Gr-e")


@pytest.mark.parametrize(("metric", "best"), [("dice", 0.9), ("iou", 0.9), ("rmse", 0.1)])
def test_sorting_by_a_metric_puts_its_best_first(metric, best):
    key = f"test_{metric}"
    for value in (0.5, 0.9, 0.1):
        folder = shutil.copytree(TESTS / "fixtures/format-1/finished", runs_dir() / f"at-{value}")
        record = json.loads((folder / "run.json").read_text())
        (folder / "run.json").write_text(json.dumps(record | {"metrics": {key: value}}))
    assert cli_json("runs", "--sort", key)[0]["metrics"][key] == best
