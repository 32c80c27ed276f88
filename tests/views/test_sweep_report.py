import html
import json
import re
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure

import gpurun
from gpurun.views.report import drawing, mean_curves
from support import cli_json, experiment, runs_dir, table, write

RATES = [0.001, 0.01, 0.1]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    x = np.random.default_rng(0).random(100)
    (folder / "t.csv").write_text(table(x=x, y=x**2))
    document = experiment(dataset={"name": "table", "path": str(folder / "t.csv"), "target": "y"})
    vary = {"optimizer.lr": RATES, "model.activation": ["relu", "tanh"]}
    return gpurun.sweep(document, vary=vary, seeds=2, jobs=1, runs_dir=folder, quiet=True)


@pytest.fixture
def sweep(original):
    return gpurun.show(shutil.copytree(original.path, runs_dir() / original.path.name))


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each plot that a report draws."""
    every_axes = []

    def keep(draw, height=None):
        every_axes.append(Figure().subplots())
        draw(every_axes[-1])
        return "<svg/>"

    monkeypatch.setattr(drawing, "svg", keep)
    return every_axes


def sections(sweep, tmp_path):
    page = gpurun.report(sweep, output=tmp_path / "out.html").read_text("utf-8")
    found = re.findall(r'<section class="([\w-]+)">(.*?)</section>', page, re.S)
    return {name: html.unescape(re.sub(r"<[^>]*>", " ", part)).split() for name, part in found}


def trials_of(sweep, group):
    trials = [each for each in sweep.record["trials"] if each["settings"] == group["settings"]]
    return [gpurun.show(sweep.path / trial["id"]) for trial in trials]


def test_only_the_best_setting_shows_its_test_score(sweep, tmp_path, drawn):
    parts = sections(sweep, tmp_path)
    best = sweep.record["best"]
    scores = {trial.id: trial.metrics["test_rmse"] for trial in trials_of(sweep, best)}
    words = parts.pop("best")
    mean, _, deviation, of_the_run = words[words.index("test_rmse") + 1 :][:4]
    rounding = 0.51 * 10 ** -len(mean.partition(".")[2])
    assert float(mean) == pytest.approx(np.mean(list(scores.values())), abs=rounding)
    assert float(deviation) == pytest.approx(np.std(list(scores.values()), ddof=1), abs=rounding)
    assert best["run"] in words and of_the_run == f"{scores[best['run']]:.4g}"
    assert not [word for words in parts.values() for word in words if word.startswith("test_")]
    assert {"train.epochs", "model.widths"} < set(parts["fixed"])
    assert not {"seed", "optimizer.lr", "model.activation"} & set(parts["fixed"])


def test_the_plots_hold_the_trials_numbers(sweep, tmp_path, drawn):
    sections(sweep, tmp_path)
    _, by_rate, by_activation, score_curves, *_ = drawn
    groups = sweep.record["groups"]
    assert by_rate.get_xscale() == "log" and list(by_rate.get_xticks()) == RATES
    diamonds = next(line for line in by_rate.lines if line.get_marker() == "D")
    expected = [[group["settings"]["optimizer.lr"], group["mean"]] for group in groups]
    assert diamonds.get_xydata().tolist() == expected
    assert [label.get_text() for label in by_activation.texts] == ["relu", "tanh"]
    for line, group in zip(score_curves.lines[::-1], groups, strict=True):
        curves = [trial.history.validation_rmse.dropna() for trial in trials_of(sweep, group)]
        assert list(line.get_xdata()) == [1, 2]
        np.testing.assert_allclose(line.get_ydata(), np.mean(curves, axis=0))


def test_a_band_marks_where_a_seed_has_ended():
    band = mean_curves.band([[(1, 4), (2, 2), (3, 1)], [(1, 6), (2, 4)]])
    assert band.mean.tolist() == [5, 3, 1] and band.has_all.tolist() == [True, True, False]
    assert (band.low.tolist(), band.high.tolist()) == ([4, 2, 1], [6, 4, 1])


def test_a_damaged_trial_costs_its_curve(sweep, tmp_path):
    best = sweep.record["best"]["run"]
    (sweep.path / best / "run.json").write_text("{")
    page = gpurun.report(sweep, output=tmp_path / "out.html").read_text("utf-8")
    assert f"left out the curves of {best}" in page and "1 of 2 trials" in page


def test_a_weight_decay_of_zero_stays_on_a_log_axis(sweep, tmp_path, drawn):
    path = sweep.path / "sweep.json"
    record = json.loads(path.read_text())
    for each in (*record["trials"], *record["groups"]):
        if each["settings"]["optimizer.lr"] == 0.01:
            each["settings"]["optimizer.lr"] = 0
    path.write_text(json.dumps(record))
    sections(sweep, tmp_path)
    low, high = drawn[1].get_xlim()
    assert drawn[1].get_xscale() == "symlog" and low < 0 < 0.1 < high


@pytest.mark.slow
def test_variants_go_by_their_names_in_the_report_and_the_table(tmp_path, drawn):
    slow = {"optimizer": {"lr": 1e-5}}
    document = experiment(variants={"slow": slow, "<b>base": {}, "twin": {}})
    study = gpurun.sweep(document, seeds=2, jobs=1, quiet=True)
    parts = sections(study, tmp_path)
    assert [label.get_text() for label in drawn[1].texts] == ["slow", "<b>base", "twin"]
    assert " ".join(parts["named"]).endswith("optimizer. lr 1e-05 0.01 0.01")
    frame = gpurun.table(study)
    assert list(frame.variant) == ["slow", "<b>base", "twin"] and list(frame.seeds) == [2, 2, 2]
    assert list(frame.columns[:2]) == ["variant", "test_accuracy_mean"]


@pytest.mark.slow
def test_a_listed_sweep_has_each_metrics_curves_and_no_best(original, tmp_path):
    dataset = gpurun.show(original.path / original.record["best"]["run"]).experiment["dataset"]
    files = [
        write(tmp_path, experiment(name="blobs"), "blobs.toml"),
        write(tmp_path, experiment(name="line", dataset=dataset), "line.toml"),
    ]
    path = cli_json("sweep", *files, "--seeds", 2, "--jobs", 1)["path"]
    parts = sections(path, tmp_path)
    assert "best" not in parts and "better" not in parts["sweep"]
    assert {"test_accuracy", "test_rmse"} < set(parts["mean-curves"])
    frame = gpurun.table(path)
    assert list(frame.experiment) == ["blobs", "line"]
    assert list(frame.test_accuracy_n) == [2, 0] and list(frame.test_rmse_n) == [0, 2]


def test_a_key_that_one_variant_varies_is_shown_for_the_others(tmp_path):
    variants = {"low": {"optimizer": {"lr": 0.003}}, "grid": {"sweep": {"optimizer.lr": RATES}}}
    study = gpurun.sweep(experiment(variants=variants), jobs=1, quiet=True)
    assert sections(study, tmp_path)["named"][-3:] == ["lr", "0.003", "varied"]
