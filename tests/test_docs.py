"""The docs' examples run, and their links lead somewhere."""

import re
import runpy
import shlex

import pandas as pd
import pytest
import tomli

import gpurun
import real_data
from gpurun.components.registry import discover
from gpurun.config.files import open_source
from gpurun.config.resolve import resolve
from support import TESTS, cli, experiment, plan_of, run

ROOT = TESTS.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def test_the_generated_pages_are_current():
    pytest.importorskip("gpurun_transformers")
    pages = runpy.run_path(ROOT / "docs" / "generate.py")["pages"]()
    for file, text in pages.items():
        assert file.read_text(encoding="utf-8") == text, "Run `make docs`."


@pytest.mark.parametrize("name", ["experiments", "runs", "bench", "sweeps", "results"])
def test_a_pages_commands_files_and_python_work_in_an_empty_folder(here, name):
    page = ROOT / "docs" / "reference" / f"{name}.md"
    commands = [
        shlex.split(line, comments=True) for b in blocks(page, "sh") for line in b.splitlines()
    ]
    assert commands
    for program, *arguments in commands:
        assert program == "gpurun"
        cli(*arguments)
    for text in blocks(page, "toml"):
        source = open_source(tomli.loads(text))
        plan = plan_of(source)
        assert all(resolve(plan.source_for(each), discover()).trains for each in plan.to_check())


def test_the_callback_example_stops_its_run_and_is_in_the_report(here):
    page = ROOT / "docs" / "reference" / "callbacks.md"
    (here / "watch.py").write_text("\n".join(blocks(page, "python")))
    (here / "watched.toml").write_text(blocks(page, "toml")[0])
    outputs = [cli(*line.split()[1:]).stdout for line in blocks(page, "sh")[0].splitlines()]
    assert "stopped by a callback: good enough" in outputs[0]
    assert "<h3>answers</h3>" in (here / "watched.html").read_text()
    rounded = gpurun.run("watched.toml", {"callbacks": ["watch.py:Rounded"]}, quiet=True)
    assert rounded.metrics["test_accuracy"] == 1
    assert all(p.equal(p.round(decimals=2)) for p in gpurun.load(rounded).parameters())


def test_the_documented_defaults_are_the_defaults():
    shown = tomli.loads(blocks(ROOT / "docs" / "reference" / "experiments.md", "toml")[0])
    least = {key: shown[key] for key in ("name", "model", "dataset")} | {"train": {}}
    assert resolve(open_source(shown), discover()) == resolve(open_source(least), discover())


@pytest.mark.slow
@pytest.mark.real_data
def test_the_readmes_table(here):
    (here / "penguins.csv").write_bytes(real_data.find("penguins.csv").read_bytes())
    (here / "penguins.toml").write_text(blocks(ROOT / "README.md", "toml")[0])
    for line in blocks(ROOT / "README.md", "sh")[0].splitlines():
        cli(*line.split()[1:])
    answers, truth = (pd.read_csv(name) for name in ("answers.csv", "penguins.csv"))
    assert answers.island.equals(truth.island)
    assert (answers.species == truth.species).mean() > 0.98


def test_the_readmes_plugin(install):
    (source,) = blocks(ROOT / "README.md", "python")
    install("halving", source)
    result = run(experiment(scheduler="halving", train={"log_every_steps": 4}))
    assert list(result.history.lr) == [0.01, 0.005]


@pytest.mark.slow
def test_the_script_runs_and_its_draft_is_as_shown(here):
    page = ROOT / "docs" / "reference" / "scripts.md"
    (here / "train.py").write_text(blocks(page, "python")[0])
    for line in "".join(blocks(page, "sh")).splitlines():
        cli(*shlex.split(line)[1:])
    assert (here / "rings.toml").read_text() == blocks(page, "toml")[0]
    assert gpurun.show("last").metrics["test_accuracy"] > 0.95


@pytest.mark.slow
@pytest.mark.real_data
def test_the_python_page(here, cell):
    (here / "penguins.csv").write_bytes(real_data.find("penguins.csv").read_bytes())
    for code in blocks(ROOT / "docs" / "reference" / "python.md", "python"):
        notebook = cell(code)
    assert notebook.result.metrics["validation_accuracy"] > 0.9
    assert len(notebook.study.table) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_and_flags_exist(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for command, rest in re.findall(
        r"(?:^|`|\$ |!)gpurun ([a-z]+)\b([^`\n#|]*)",
        "\n".join(re.findall(r"```.*?```|`[^`\n]+`", text, re.S)),
        re.M,
    ):
        words = [command, *re.findall(r"^ (experiment|plugin)\b", rest)]
        usage = cli(*words, "--help").stdout
        own_words, _, _ = rest.partition(" -- ")
        assert all(flag in usage for flag in re.findall(r"(?<= )--[a-z-]+", own_words))
    assert not re.search(
        r"pip install ['\"]?gpurun(-torch)?\b(?![-/])",
        text.replace("Never `pip install gpurun`", ""),
    )
    assert all(
        hasattr(gpurun, name) or name == "testing"
        for name in re.findall(r"`gpurun\.([A-Za-z]+)[`(]", text)
    )
