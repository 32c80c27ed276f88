import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support

import gpurun
import real_data
from gpurun.cli import cli
from support import TESTS, experiment, run

MARKUP = '<img src=x id=planted></title><script>document.title="ran"</script>'
CLASSES = ["_first", r"$\frac$", "猫", MARKUP]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def png(side):
    Image.new("L", (side, side)).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def group(label, values, interval):
    mean = sum(values) / len(values) if values else None
    counts = {"n": len(values), "failed": 2 - len(values), "pruned": 0}
    return {"settings": {label: 1}, "values": values, "mean": mean, "interval": interval, **counts}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    images = random.integers(0, 256, (300, 8, 8), dtype=np.uint8)
    np.savez(root / "few.npz", x=images, y=np.arange(300) % 4)
    np.savez(root / "many.npz", x=images, y=np.arange(300) % 100)
    np.savez(root / "line.npz", x=random.random((40, 3)), y=random.random(40))

    def training(lr=0.01):
        return {"train": {"epochs": 3, "batch_size": 64}, "optimizer": {"name": "sgd", "lr": lr}}

    def npz(name):
        return {"dataset": {"name": "npz", "path": str(root / f"{name}.npz")}}

    experiments = {
        "images": npz("few") | training(),
        "faster": npz("few") | training(lr=0.125),
        "hundred": npz("many") | training(),
        "regression": npz("line") | training(),
        "untrained": {"dataset": {"name": "xor"}},
    }
    shared = {"model": {"name": "mlp", "widths": [4]}, "device": {"name": "cpu"}}
    runs = root / "runs"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPURUN_RUNS_DIR", str(runs))
        for name, document in experiments.items():
            (runs / gpurun.run({"name": name} | shared | document).id).rename(runs / name)
    edit(runs / "images/run.json", name=MARKUP)
    edit(runs / "images/evaluation.json", classes=CLASSES)
    sweep = {
        "format": 1,
        "name": "sweep",
        "status": "finished",
        "created": "2025-01-01T00:00:00+00:00",
        "metric": "validation_accuracy",
        "direction": "max",
        "notes": [MARKUP],
        "verdict": "The best is not ahead beyond noise.",
        "seconds": {"total": 1.0},
        "trials": [{"id": "0", "settings": {}, "seed": 0, "status": "finished", "metrics": {}}],
        "groups": [
            group(CLASSES[0], [0.8, 0.9], [0.21, 1.49]),
            *(group(name, [0.5], None) for name in CLASSES[1:]),
            group("diverged", [], None),
        ],
    }
    (runs / "sweep").mkdir()
    (runs / "sweep/sweep.json").write_text(json.dumps(sweep))
    return runs


@pytest.fixture
def runs(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "runs")


def invoke(runs, *names, output="out.html"):
    arguments = ["report", *names, "-o", str(runs.parent / output), "--runs-dir", str(runs)]
    return CliRunner().invoke(cli, arguments)


def report(runs, *names):
    result = invoke(runs, *names)
    assert result.exit_code == 0, result.stderr
    return Page(runs.parent / "out.html")


def test_the_command_needs_no_torch_plugin_or_matplotlib_settings(runs, tmp_path):
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\n")
    arguments = ["report", "images", "faster", "images", "sweep", "-o", "out.HTM", "--json"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpurun", *arguments, "--runs-dir", runs],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    written = {"path": str(tmp_path / "out.HTM"), "runs": ["images", "faster", "sweep"]}
    assert json.loads(done.stdout) == written
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jinja2" in imported
    assert not imported & {"torch", "gpurun_builtin", "matplotlib.pyplot"}
    assert "Warning" not in done.stderr


def test_runs_share_plots_and_their_differences_come_first(runs):
    page = report(runs, "images", "faster")
    assert page.tags.count("svg") == 2
    assert page.tags.count("img") == 48
    differing = page.text.partition("These differ")[2].partition("The same in every run")[0]
    assert "optimizer.lr" in differing and "0.125" in differing
    assert "train.epochs" not in differing
    assert all(name in page.text for name in CLASSES)
    assert "script" not in page.tags


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("regression", "R²", "Confusion matrix"),
        ("untrained", "Truth table", "Training"),
        ("hundred", "Most often confused", "Truth table"),
        ("sweep", "0.21 to 1.49", "Timing"),
    ],
)
def test_each_kind_of_run_gets_its_own_parts(runs, name, present, absent):
    text = report(runs, name).text
    assert present in text and absent not in text and "Warning" not in text


def test_a_sweeps_plot_shows_any_name_as_it_is(runs):
    text = report(runs, "sweep").text
    assert all(f"{rank}. {name}=1" in text for rank, name in enumerate(CLASSES[:3], 1))
    assert "2 failed" in text and "not ahead beyond noise" in text


@pytest.mark.slow
def test_a_real_sweep_is_ranked(tmp_path):
    runs, file = tmp_path / "runs", tmp_path / "xor.toml"
    file.write_text(
        'model = {name = "mlp", widths = [4]}\ndataset.name = "xor"\ndevice.name = "cpu"\n'
        'train = {epochs = 2, batch_size = 4}\noptimizer = {name = "sgd", lr = 0.1}\n'
    )
    arguments = ["sweep", file, "--vary", "optimizer.lr=0.1,0.01", "--seeds", "2", "--json"]
    command = [sys.executable, "-m", "gpurun", *arguments, "--runs-dir", runs]
    sweep = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    text = report(runs, sweep["id"]).text
    assert sweep["verdict"] in text and "lower is better" in text
    assert f"1. optimizer.lr={sweep['groups'][0]['settings']['optimizer.lr']}" in text


def class_scores(path):
    """Precision, recall, F1 and rows by class, as the page has them."""
    tables = re.findall(r'<table class="classes">.*?</table>', path.read_text("utf-8"), re.S)
    rows = re.findall(r'<th scope="row">(.*?)</tr>', "".join(tables))
    return {name: cells for name, *cells in (row.split("<td>") for row in rows)}


@pytest.mark.parametrize("kind", ["few", "two", "many", "labels"])
def test_precision_and_recall_are_scikit_learns(tmp_path, kind):
    x = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
    y = {
        "few": (x[:, :4] + torch.tensor([0, 0, 0, -2.5])).argmax(1),
        "two": (x[:, 0] > 0.5).long(),
        "many": torch.arange(600) % 130,
        "labels": (x > torch.tensor([0, 0.5, 1, 2.2])).float(),
    }[kind]
    result = run(experiment(dataset=((x[:400], y[:400]), (x[400:], y[400:]))))
    outputs = gpurun.load(result)(x[400:])
    answers = (outputs > 0).long() if kind == "labels" else outputs.argmax(1)
    scores = precision_recall_fscore_support(y[400:].long(), answers, zero_division=np.nan)
    expected = {
        str(name): [*(f"{share:.1%}".replace("nan%", "-") for share in shares), f"{rows:.0f}"]
        for name, (*shares, rows) in enumerate(zip(*scores, strict=True))
    }
    assert (kind != "two") == any(cells[0] == "-" for cells in expected.values())
    page = gpurun.report(result, output=tmp_path / "out.html")
    assert class_scores(page) == expected
    if kind == "few":
        # As earlier releases stored it.
        edit(result.path / "evaluation.json", by_class=None)
        assert class_scores(gpurun.report(result, output=page)) == expected


@pytest.mark.parametrize(
    ("folder", "metric"),
    [
        ("format-1/project/runs/64f991-sweep", "test_accuracy"),
        ("format-2/runs/5c3805-sweep", "test_rmse"),
    ],
)
def test_an_earlier_releases_unfinished_sweep_has_every_part_that_it_can(tmp_path, folder, metric):
    text = Page(gpurun.report(TESTS / "fixtures" / folder, output=tmp_path / "out.html")).text
    parts = [
        "The best setting so far",
        metric,
        "Learning curves",
        "Of the settings that have begun",
    ]
    assert all(part in text for part in parts) and "Warning" not in text


def test_unfinished_runs_show_what_they_have(runs):
    edit(runs / "images/run.json", status="failed", error="the loss became nan", metrics={})
    edit(runs / "faster/run.json", status="running", metrics={})
    lines = [
        {"format": 1, "step": step, "epoch": 1, "metrics": {"recent_loss": 0.1**step}}
        for step in range(1, 5)
    ]
    (runs / "faster/metrics.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"form')
    text = report(runs, "images", "faster").text
    assert "failed: the loss became nan" in text and "interrupted" in text
    assert "log scale" in text


@pytest.mark.parametrize(
    ("changes", "lost", "kept"),
    [
        ({"by_class": {"hits": [1]}}, "Precision and recall", "Confusion matrix"),
        ({"confusion": [[1]]}, "Confusion matrix", "Worst mistakes"),
        ({"confusion": [[-1] * 4] * 4}, "Confusion matrix", "Worst mistakes"),
        ({"png": 'x" onerror="alert(1)'}, "Worst mistakes", "Confusion matrix"),
        ({"png": png(8)[:60]}, "Worst mistakes", "Confusion matrix"),
        ({"png": png(600)}, "Worst mistakes", "Confusion matrix"),
        ({"target": 4}, "Worst mistakes", "Confusion matrix"),
        ({"format": 99}, "Confusion matrix", "Training"),
    ],
)
def test_a_damaged_part_costs_a_warning(runs, changes, lost, kept):
    path = runs / "faster/evaluation.json"
    mistake = json.loads(path.read_text())["mistakes"][0]
    edit(path, mistakes=[mistake | changes], **changes)
    result = invoke(runs, "faster")
    assert result.exit_code == 0 and "Warning: left out" in result.stderr
    text = Page(runs.parent / "out.html").text
    assert "Warning: left out" in text and kept in text and lost not in text
    (warning,) = [line for line in text.splitlines() if "Warning: left out" in line]
    assert f": {path.relative_to(runs)} " in warning


def places(value):
    """Each container with each of its keys; of a list, only the first."""
    keys = value if isinstance(value, dict) else [0] if value and isinstance(value, list) else ()
    for key in list(keys):
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(
    "file", ["untrained/run.json", "faster/evaluation.json", "sweep/sweep.json"]
)
def test_any_value_in_any_field_gives_a_page_or_an_input_error(runs, file):
    (runs / "faster/metrics.jsonl").unlink()  # spares the plots
    path, odd = runs / file, [None, "\ud800\x1b", -(10**308), 1e308, [[]], {"a": None}]
    content = json.loads(path.read_text())
    content["experiment"] = {"seed": 0}
    for number, (holder, key) in enumerate(list(places(content))):
        before, holder[key] = holder[key], odd[number % len(odd)]
        path.write_text(json.dumps(content))
        result = invoke(runs, path.parent.name)
        assert result.exit_code in (0, 2), (key, holder[key], result.stderr)
        holder[key] = before


@pytest.mark.parametrize(
    ("name", "output", "cause"),
    [
        ("faster", "runs/faster/run.json", "must end in .html"),
        ("faster", "absent/out.html", "there is no folder"),
        ("absent", "out.html", "there is no run"),
        ("sweep", "out.html", "groups.0.interval is missing or of the wrong kind"),
    ],
)
def test_a_refusal_keeps_the_old_page(runs, name, output, cause):
    edit(runs / "sweep/sweep.json", groups=[group("lr", [1], [1])])
    (old := runs.parent / "out.html").write_text("old")
    result = invoke(runs, name, output=output)
    assert result.exit_code == 2 and cause in result.stderr
    assert old.read_text() == "old"


@pytest.fixture
def browser(tmp_path):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    try:
        from selenium import webdriver
    except ImportError:
        real_data.skip_or_fail("selenium is not installed")
    if not (binary and driver):
        real_data.skip_or_fail("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in f"{flags} disable-component-update disable-sync".split():
        options.add_argument(f"--{flag}")
    options.add_argument(f"--user-data-dir={tmp_path / 'profile'}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # With both programs named, selenium downloads nothing and reports nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


SEEN = """
document.querySelectorAll("details").forEach(part => part.open = true);
const all = selector => [...document.querySelectorAll(selector)];
const page = document.documentElement, box = item => item.getBoundingClientRect();
return {
  overflow: page.scrollWidth - page.clientWidth,
  plots: all("svg").map(svg => box(svg).width > 280 && box(svg).height > 100),
  images: all("img").map(image => image.naturalWidth),
  strokes: all("#curves path").map(path => getComputedStyle(path).stroke),
  firstRun: getComputedStyle(all(".run")[0], "::before").backgroundColor,
  planted: all("#planted, script").length,
  heading: all("h1")[0].textContent,
};
"""


@pytest.mark.slow
@pytest.mark.system
def test_in_a_browser(runs, browser):
    edit(runs / "faster/run.json", name="long" * 60)
    report(runs, "images", "faster", "hundred", "regression", "untrained", "sweep")
    address = (runs.parent / "out.html").as_uri()
    for width in (1280, 375):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get(address)
        seen = browser.execute_script(SEEN)
        assert seen["overflow"] == 0
        assert len(seen["plots"]) >= 5 and all(seen["plots"])
        assert seen["images"] == [8] * 72
        assert seen["firstRun"] in seen["strokes"]
        assert not seen["planted"] and MARKUP in seen["heading"] and MARKUP in browser.title
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
    fetched = {r["request"]["url"] for r in requests if r["documentURL"] == address}
    assert {url for url in fetched if not url.startswith("data:")} == {address}
    assert not [entry for entry in browser.get_log("browser") if entry["source"] == "security"]


RANKING = """
const table = document.querySelector(".sweep .scroll"), range = document.createRange();
const texts = document.createTreeWalker(table, NodeFilter.SHOW_TEXT), split = [];
while (texts.nextNode()) {
  for (const number of texts.currentNode.data.matchAll(/\\d[\\d.,e-]*\\d/g)) {
    range.setStart(texts.currentNode, number.index);
    range.setEnd(texts.currentNode, number.index + number[0].length);
    if (range.getClientRects().length > 1) split.push(number[0]);
  }
}
return {split, hidden: table.scrollWidth - table.clientWidth};
"""


@pytest.mark.slow
@pytest.mark.system
def test_a_ranking_shows_whole_numbers_and_all_columns(runs, browser):
    groups = [
        group("", values, interval) | {"settings": {"optimizer.lr": lr, "model.widths": [32, 32]}}
        for lr, values, interval in [(0.001, [270.1, 280.3], [249.2, 301.2]), (1e9, [], None)]
    ]
    edit(runs / "sweep/sweep.json", groups=groups)
    report(runs, "sweep")
    for width in (1280, 900, 700, 375):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get((runs.parent / "out.html").as_uri())
        assert browser.execute_script(RANKING) == {"split": [], "hidden": 0}, width
