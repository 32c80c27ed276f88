import csv
import io
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import gpurun
from gpurun.views.table.formats import rounded
from support import TESTS, cli, cli_json, experiment, run, runs_dir, stopped_at, table

NAMES = [
    "a|b \\| c\\",
    "_x_ __y__ a_b *z* `c` ~~d~~ $e$",
    "<img src=x> &amp; [a](b) ![c](d)",
    "two\nlines",
    "[first",
    "=1+1",
]


def stored(path):
    return json.loads(Path(path, "run.json").read_text())


def edit(path, **changes):
    Path(path, "run.json").write_text(json.dumps(stored(path) | changes))


def copy(path, folder, seed, **changes):
    copied = shutil.copytree(path, runs_dir() / folder)
    edit(copied, **{"experiment": stored(path)["experiment"] | {"seed": seed}} | changes)
    return copied


def write_table(path, first=0.5):
    random = np.random.default_rng(0)
    x = [first, *random.random(89).round(3)]
    path.write_text(table(x=x, person=np.arange(90) // 3, y=random.random(90).round(3)))
    return path


def on_table(path, seed, **options):
    dataset = {"name": "table", "path": str(path), "target": "y", **options}
    return run(experiment(dataset=dataset, seed=seed, train={"epochs": 1}))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    dataset = {"name": "table", "path": str(write_table(folder / "t.csv")), "target": "y"}
    document = experiment(dataset=dataset, train={"epochs": 1})
    vary = {"optimizer.lr": [0.0001, 0.1, 0.01]}
    study = gpurun.sweep(document, vary=vary, seeds=3, jobs=1, runs_dir=folder, quiet=True)
    return document, study.path


@pytest.fixture
def sweep(original):
    return shutil.copytree(original[1], runs_dir() / original[1].name)


def trial(sweep, number):
    return sweep / f"{sweep.name}.{number}"


def test_the_numbers_are_numpys_in_the_files_order(sweep):
    printed = cli("table", sweep, sweep, trial(sweep, 4), "--format", "csv")
    assert not printed.stderr
    rows = list(csv.DictReader(io.StringIO(printed.stdout)))
    frame = gpurun.table(sweep, metric=["test_rmse", "train_loss"])
    assert [row["optimizer.lr"] for row in rows] == ["0.0001", "0.1", "0.01"]
    for place, row in enumerate(rows):
        metrics = [stored(trial(sweep, 3 * place + seed))["metrics"] for seed in range(3)]
        values = [each["test_rmse"] for each in metrics]
        assert float(row["test_rmse_mean"]) == pytest.approx(np.mean(values), rel=1e-12)
        assert float(row["test_rmse_std"]) == pytest.approx(np.std(values, ddof=1), rel=1e-12)
        assert row["seeds"] == "3"
        losses = [each["train_loss"] for each in metrics]
        assert frame.train_loss_std[place] == pytest.approx(np.std(losses, ddof=1))
    assert (
        gpurun.table(sweep, format="latex") + "\n" == cli("table", sweep, "--format=latex").stdout
    )


def test_a_single_run_joins_its_setting_in_a_sweep(original, sweep):
    same = {"optimizer.lr": 0.1, "train.validation": 0.1, "seed": 3}
    joining = run(original[0] | {"tags": ["late"], "note": "one more"}, **same)
    repeat = run(original[0], **same | {"seed": 0, "train.engine": "eager"})
    other = run(original[0], **same | {"train.epochs": 2})
    printed = cli("table", sweep, joining.id, repeat.id, other.id, "--json")
    result = json.loads(printed.stdout)
    assert result["keys"] == ["optimizer.lr", "train.epochs"]
    assert [row["seeds"] for row in result["rows"]] == [3, 4, 3, 1]
    assert {joining.id, repeat.id} < set(result["rows"][1]["runs"])
    assert printed.stderr.strip().endswith(f"latest run. Left out: {trial(sweep, 3).name}.")
    assert result["rows"][3]["metrics"]["test_rmse"]["std"] is None
    assert "±" not in cli("table", other.id).stdout


def test_trials_without_a_final_score_are_named_and_not_averaged(sweep):
    edit(trial(sweep, 0), status="failed")
    edit(trial(sweep, 1), stopped_by="pruning")
    edit(trial(sweep, 3), status="running")
    edit(trial(sweep, 4), metrics={"test_rmse": None})
    shutil.rmtree(trial(sweep, 6))
    (trial(sweep, 7) / "run.json").write_text("{")
    printed = cli("table", sweep, "--json")
    means = [row["metrics"]["test_rmse"]["mean"] for row in json.loads(printed.stdout)["rows"]]
    assert means == [stored(trial(sweep, n))["metrics"]["test_rmse"] for n in (2, 5, 8)]
    causes = {
        0: "failed",
        1: "pruned",
        3: "interrupted",
        4: "test_rmse",
        6: "missing",
        7: "damaged",
    }
    for number, cause in causes.items():
        assert f"{cause}: {trial(sweep, number).name}." in printed.stderr
    assert "(n = 1)" in cli("table", sweep).stdout
    stopped = stopped_at(experiment(), 2)
    assert "none of these runs has finished" in cli("table", stopped, status=2).stderr


@pytest.mark.parametrize("options", [{}, {"group": "person"}])
def test_seeds_split_a_table_anew_but_an_edited_cell_makes_another_row(here, options):
    path = write_table(here / "t.csv")
    before = [on_table(path, 0, **options), on_table(shutil.copy(path, "u.csv"), 1, **options)]
    assert before[0].record["data"]["fingerprint"] != before[1].record["data"]["fingerprint"]
    after = on_table(write_table(path, first=0.6), 2, **options)
    printed = cli("table", *(each.id for each in (*before, after)), "--json")
    rows = json.loads(printed.stdout)["rows"]
    assert [(row["settings"]["data version"], row["seeds"]) for row in rows] == [(1, 2), (2, 1)]
    assert "different data" in printed.stderr


DRAWN = """
import gpurun, numpy as np, torch

def rows(context):
    x = np.random.default_rng(context.seed).random((40, 2), dtype="float32")
    parts = gpurun.hold_out(x[:, 0], 0.2, context, [], inputs=x)
    x = torch.from_numpy(x)
    return gpurun.Data(**{name: (x[part], x[part, 0]) for name, part in parts.items()})
"""


def test_rows_that_the_seed_draws_are_averaged_with_a_warning_until_the_code_changes(here):
    ids = []
    for seed, ending in enumerate(["", "", "# edited\n"]):
        (here / "drawn.py").write_text(DRAWN + ending)
        ids.append(run(experiment(dataset="drawn.py:rows", seed=seed)).id)
    printed = cli("table", *ids, "--json")
    assert [row["runs"] for row in json.loads(printed.stdout)["rows"]] == [ids[:2], ids[2:]]
    assert "different code" in printed.stderr and "either by the seed or" in printed.stderr


@pytest.mark.parametrize(
    ("seeds", "fingerprints", "counts"),
    [("012", "aaa", [3]), ("012", "aab", [2, 1]), ("00", "ab", [1, 1]), ("012", "abc", [3])],
)
def test_earlier_releases_runs_are_told_apart_by_their_fingerprints(
    sweep, seeds, fingerprints, counts
):
    folders = [
        copy(trial(sweep, 0), f"old{place}", int(seed), data={"fingerprint": mark, "rows": {}})
        for place, (seed, mark) in enumerate(zip(seeds, fingerprints, strict=True))
    ]
    printed = cli("table", *folders, "--json")
    assert [row["seeds"] for row in json.loads(printed.stdout)["rows"]] == counts
    assert bool(printed.stderr) == (len(set(fingerprints)) > 1)


def test_another_optimizers_own_options_get_no_column():
    optimizers = [{"name": "adam", "lr": 0.01}, {"name": "sgd", "lr": 0.1}]
    ids = [run(experiment(optimizer=each)).id for each in optimizers]
    result = cli_json("table", *ids)
    assert result["keys"] == ["optimizer.name", "optimizer.lr"]
    assert result["metrics"] == ["test_accuracy"]


@pytest.mark.slow
def test_each_fold_is_a_value(original):
    study = gpurun.sweep(original[0], folds=3, seeds=2, jobs=1, quiet=True)
    printed = cli("table", study.path, "--metric", "validation_rmse", "--json")
    (row,) = json.loads(printed.stdout)["rows"]
    values = [stored(trial(study.path, n))["metrics"]["validation_rmse"] for n in range(6)]
    assert (row["seeds"], row["folds"]) == (2, 6)
    assert row["metrics"]["validation_rmse"]["std"] == pytest.approx(np.std(values, ddof=1))
    assert "between the folds" in printed.stderr and "Warning" not in printed.stderr


class Cells(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.cells = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        if data.strip():
            self.cells.append(data)


def test_names_stay_text(sweep):
    folders = [
        copy(trial(sweep, 0), f"named{place}", 0, name=f"toy-{name}", variant=name)
        for place, name in enumerate(NAMES)
    ]
    parser = MarkdownIt().enable(["table", "strikethrough"])
    page = Cells(parser.render(cli("table", *folders).stdout))
    assert page.tags == {"table", "thead", "tbody", "tr", "th", "td"}
    assert page.cells[::3] == ["variant", *(name.replace("\n", " ") for name in NAMES)]

    rows = csv.DictReader(io.StringIO(cli("table", *folders, "--format", "csv").stdout))
    assert [row["variant"] for row in rows] == [*NAMES[:-1], "'=1+1"]

    edit(folders[0], name="toy-*", variant="*")
    edit(folders[1], name="toy-#$%&_{}~^\\--", variant="#$%&_{}~^\\--")
    lines = cli("table", *folders, "--format", "latex").stdout.splitlines()
    names = [line.partition(" & ")[0] for line in lines[5:-2]]
    assert names[:2] == [
        "{*}",
        r"\#\$\%\&\_\{\}\textasciitilde{}\textasciicircum{}\textbackslash{}-{}-",
    ]
    assert names[3:5] == ["two lines", "{[}first"]


@pytest.mark.parametrize(
    ("mean", "deviation", "usual", "expected"),
    [
        (0.97234, 0.00123, None, "0.9723 0.0012"),
        (0.97234, 0.0123, 0.004, "0.9723 0.0123"),
        (0.97234, 0.00003, 0.02, "0.97234 0.00003"),
        (0.97234, None, 0.02, "0.972"),
        (0.97234, None, None, "0.9723"),
        (1.0, 0.0, None, "1.000 0.000"),
        (0.0, 0.0, None, "0.000 0.000"),
        (0.5, 1e-16, None, "0.5000000 0.0000000"),
        (-0.0001, 0.5, None, "0.00 0.50"),
        (51234.5, 1234.5, 0.01, "51234 1234"),
        (1.2345e-6, 4.56e-8, None, "1.234e-06 4.6e-08"),
        (3.21e30, 5.5e30, 0.01, "3.21e+30 5.50e+30"),
    ],
)
def test_the_digits_suit_the_deviation(mean, deviation, usual, expected):
    assert " ".join(rounded(mean, deviation, usual)) == expected


def test_bad_input_is_explained(sweep):
    error = cli("table", sweep, "--metric", "rmse", status=2).stderr
    assert "--metric rmse" in error and "Did you mean 'test_rmse'?" in error
    assert "validation_mae" in cli("table", sweep, "--metric", "zzz", status=2).stderr
    assert "not both" in cli("table", sweep, "--json", "--format", "csv", status=2).stderr
    with pytest.raises(gpurun.InputError, match="Did you mean 'latex'"):
        gpurun.table(sweep, format="tex")
    with pytest.raises(gpurun.InputError, match="needs a sweep or a run"):
        gpurun.table([])


@pytest.mark.parametrize(
    ("folder", "metric"),
    [
        ("format-1/project/runs/64f991-sweep", "test_accuracy"),
        ("format-2/runs/5c3805-sweep", "test_rmse"),
    ],
)
def test_stored_sweeps_give_their_tables_without_torch(folder, metric):
    sweep = TESTS / "fixtures" / folder
    command = [sys.executable, "-X", "importtime", "-m", "gpurun", "table", sweep, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (row,) = json.loads(done.stdout)["rows"]
    assert row["settings"] == {"optimizer.lr": 0.001}
    assert row["metrics"][metric]["mean"] == stored(trial(sweep, 0))["metrics"][metric]
    assert "1 interrupted" in done.stderr and "2 waiting" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "gpurun_builtin", "pandas"}


def test_a_sweep_that_an_earlier_release_began_keeps_its_rows(sweep):
    before = cli_json("table", sweep)
    data = stored(trial(sweep, 0))["data"]
    del data["undivided"]
    edit(trial(sweep, 0), data=data)
    assert cli_json("table", sweep) == before


def test_runs_from_other_weights_in_one_file_are_not_averaged(here):
    runs = []
    for start, seeds in ((1, [0, 1]), (2, [2])):
        trained = run(experiment(seed=start))
        shutil.copy(trained.path / "model.safetensors", here / "first.safetensors")
        runs += [run(experiment(start_from="first.safetensors", seed=seed)).id for seed in seeds]
    rows = cli_json("table", *runs)["rows"]
    assert [(row["settings"]["start_from version"], row["seeds"]) for row in rows] == [
        (1, 2),
        (2, 1),
    ]
