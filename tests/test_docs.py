"""The docs' examples run, and their links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import tomli

import gpurun
import real_data
from gpurun.components.registry import discover
from gpurun.config.files import open_source
from gpurun.config.resolve import resolve
from support import TESTS, cli, cli_json, plan_of

ROOT = TESTS.parent
GUIDES = ROOT / "docs" / "guides"
REFERENCE = ROOT / "docs" / "reference"
MANUAL = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
PAGES = sorted({*ROOT.glob("*.md"), *MANUAL})


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def follow(page):
    """Saves the page's files and types its commands, in order. Returns each command's result.

    A block is a file if the text before it ends with the file's name. If a command has written
    that file, it must be as shown.
    """
    results = []
    pattern = r"(?:`([\w.-]+)`:\n\n)?^```(\w+)\n(.*?)^```"
    for name, language, text in re.findall(pattern, page.read_text(encoding="utf-8"), re.M | re.S):
        if name and Path(name).exists():
            assert Path(name).read_text() == text
        elif name:
            Path(name).write_text(text)
        elif language == "sh":
            results += [type_in(line) for line in text.splitlines()]
    return results


def type_in(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "python":
        return runpy.run_path(*arguments)
    assert program == "gpurun"
    return cli(*arguments)


def test_the_generated_pages_are_current():
    pytest.importorskip("gpurun_transformers")
    pages = runpy.run_path(ROOT / "docs" / "generate.py")["pages"]()
    for file, text in pages.items():
        assert file.read_text(encoding="utf-8") == text, "Run `make docs`."


def test_the_guides_are_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in GUIDES.iterdir()) <= 6000


def test_the_manual_tells_of_no_release():
    for page in MANUAL:
        assert not re.search(r"(release|gpurun) 0\.\d", page.read_text(encoding="utf-8")), page


def test_the_tour_ships_with_its_outputs():
    tour = nbformat.read(ROOT / "docs" / "tour.ipynb", as_version=4)
    assert all(cell.outputs for cell in tour.cells if cell.cell_type == "code")


def test_the_guide_to_a_first_run(here):
    *_, answers = follow(GUIDES / "first-run.md")
    assert [line.split()[1] for line in answers.stdout.splitlines()[2:]] == ["1", "0"]
    assert len(cli_json("runs")) == 2


@pytest.mark.slow
def test_the_guide_to_cpu_or_gpu(here):
    _, _, shipped, _, saved = follow(GUIDES / "cpu-or-gpu.md")
    assert "H100" in shipped.stdout
    assert "other" in saved.stdout
    assert (here / "sizes.png").exists()


@pytest.mark.slow
def test_the_guide_to_a_script(here):
    follow(GUIDES / "script.md")
    assert gpurun.show("last").metrics["test_accuracy"] > 0.95


@pytest.mark.slow
def test_the_guide_to_a_table(here):
    made, *_ = follow(GUIDES / "table.md")
    answers = pd.read_csv("answers.csv")
    assert answers.date.equals(pd.read_csv("next.csv").date)
    assert abs(answers.sold.to_numpy() - made["expected"][-14:]).mean() < 6


@pytest.mark.slow
def test_the_guide_to_pictures(here):
    follow(GUIDES / "pictures.md")
    assert gpurun.show("last").metrics["test_accuracy"] > 0.9


def test_the_guide_to_a_notebook(here, cell):
    *today, tomorrow = blocks(GUIDES / "notebook.md", "python")
    for code in today:
        notebook = cell(code)
    assert notebook.result.metrics["validation_accuracy"] > 0.9
    del notebook.Net
    assert cell(tomorrow).model(notebook.x).argmax(1).eq(notebook.y).float().mean() > 0.9


@pytest.mark.slow
@pytest.mark.real_data
def test_the_guide_to_an_ablation(here, monkeypatch):
    monkeypatch.setenv("GPURUN_DATA_DIR", str(real_data.find("MNIST").parent))
    page = GUIDES / "ablation.md"
    _, _, table, _ = follow(page)
    assert (here / "mnist-ablation.toml").read_text().endswith(blocks(page, "toml")[0])
    assert len(re.findall(r"0\.9[67]\d+ \\pm", table.stdout)) == 3


@pytest.mark.parametrize("name", ["experiments", "runs", "bench", "sweeps", "results"])
def test_a_reference_pages_commands_and_files_work_in_an_empty_folder(here, name):
    page = REFERENCE / f"{name}.md"
    assert follow(page)
    for text in blocks(page, "toml"):
        source = open_source(tomli.loads(text))
        plan = plan_of(source)
        assert all(resolve(plan.source_for(each), discover()).trains for each in plan.to_check())


def test_the_callback_example_stops_its_run_and_is_in_the_report(here):
    page = REFERENCE / "callbacks.md"
    (here / "watch.py").write_text("\n".join(blocks(page, "python")))
    (here / "watched.toml").write_text(blocks(page, "toml")[0])
    outputs = [cli(*line.split()[1:]).stdout for line in blocks(page, "sh")[0].splitlines()]
    assert "stopped by a callback: good enough" in outputs[0]
    assert "<h3>answers</h3>" in (here / "watched.html").read_text()
    rounded = gpurun.run("watched.toml", {"callbacks": ["watch.py:Rounded"]}, quiet=True)
    assert rounded.metrics["test_accuracy"] == 1
    assert all(p.equal(p.round(decimals=2)) for p in gpurun.load(rounded).parameters())


@pytest.mark.slow
def test_the_python_page(here, cell):
    for code in blocks(REFERENCE / "python.md", "python"):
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
        hasattr(gpurun, name) or name in ("testing", "commands")
        for name in re.findall(r"`gpurun\.([A-Za-z]+)[`(]", text)
    )
