import json
import os
import signal

import psutil
import pytest

from gpurun.components.registry import discover
from gpurun.config.files import open_source
from gpurun.config.resolve import resolve
from gpurun.studies.bench import verdicts
from gpurun.studies.bench.cells import Cell, read_shipped, work_of
from gpurun.views import bench as views
from support import (
    EXPERIMENTS,
    cli,
    cli_json,
    experiment,
    finish,
    host,
    posix_only,
    runs_dir,
    spawn,
    toy,
    wait_until_gone,
    write,
)

JITTER = (1.0, 1.02, 0.98, 1.01, 0.99)


def cell(name, seconds, size=1, jitter=JITTER, **facts):
    samples = [seconds * factor for factor in jitter]
    return Cell(contender=name, vary={"size": size}, samples=samples, steps=1000, **facts)


def kinds(cells):
    return {verdict["kind"]: verdict for verdict in verdicts.judge(cells)}


def test_an_interval_that_spans_1_is_too_close_to_call():
    noisy = cell("b", 1.2, jitter=(0.5, 1.5, 0.7, 1.4, 1.1))
    assert "too close to call" in kinds([cell("a", 1), noisy])["tie"]["text"]
    assert (
        "too few samples"
        in kinds([cell("a", 1, jitter=[1]), cell("b", 9, jitter=[1])])["tie"]["text"]
    )
    assert kinds([cell("a", 1.2), cell("b", 1)])["winner"]["winner"] == "b"


def test_the_crossover_lies_between_the_sizes_that_have_a_winner(tmp_path):
    times = {1000: (4, 1), 10: (1, 4), 100: (2, 2)}
    cells = [
        cell(n, t, size)
        for size, pair in times.items()
        for n, t in zip(("cpu", "gpu"), pair, strict=True)
    ]
    crossover = kinds(cells)["crossover"]
    assert (crossover["between"], crossover["estimate"]) == ([10, 1000], pytest.approx(100))
    assert "from cpu to gpu" in crossover["text"]
    result = {
        "name": "$x_",
        "cells": [c.as_json() for c in cells],
        "verdicts": verdicts.judge(cells),
    }
    views.plot(result, tmp_path / "plot.svg")
    assert "crossover" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(("startup", "steps", "too_short"), [(0.5, 500, False), (3, 3000, True)])
def test_start_up_is_repaid_after_so_many_steps(startup, steps, too_short):
    verdict = kinds([cell("cpu", 2), cell("gpu", 1, startup_seconds={"context": startup})])[
        "start-up"
    ]
    assert verdict["steps"] == steps
    assert ("cpu finishes it first" in verdict["text"]) == too_short


@pytest.mark.parametrize(("loss", "disagrees"), [(2.2901, False), (2.3, True)])
def test_a_contender_that_does_not_learn_is_noticed(loss, disagrees):
    cells = [cell("a", 1, first_loss=2.3, loss=2.29), cell("b", 2, first_loss=2.3, loss=loss)]
    assert ("losses" in kinds(cells)) == disagrees


@pytest.mark.parametrize("waits", [True, False])
def test_the_known_crossover_is_found_only_by_synchronizing(stand_in_backends, monkeypatch, waits):
    """On a simulated clock: a step costs 1 ms a unit on one device, 100 ms on the other."""
    from gpurun.studies.bench.contender import Contender

    now = [0.0]
    monkeypatch.setattr("time.sleep", lambda seconds: now.append(now[-1] + seconds))
    monkeypatch.setattr("time.perf_counter", lambda: now[-1])
    devices = {"near": {"seconds_a_unit": 1e-3}, "far": {"launch_seconds": 0.1, "waits": waits}}
    cells = []
    for width in (16, 64, 256):
        for name, options in devices.items():
            document = experiment(
                model={"name": "mlp", "widths": [width]}, device={"name": "queued", **options}
            )
            with Contender(open_source(document), host()) as contender:
                samples = [contender.time_steps(10) + 1e-6 for _ in range(3)]
            cells.append(Cell(contender=name, vary={"width": width}, samples=samples))
    found = kinds(cells)
    if waits:
        assert found["crossover"]["between"] == [64, 256]
        assert found["crossover"]["estimate"] == pytest.approx(100, rel=0.01)
    else:
        assert "crossover" not in found


def test_contenders_that_fail_are_marked_and_the_rest_go_on(here):
    path = write(here, experiment(model=toy("Fragile")))
    flags = ["--contenders", "model.fault=none,memory,kill", "--repeats", 2, "--plot", "p.png"]
    result = cli_json("bench", path, *flags, "--save", "out.json")
    good, full, dead = result["cells"]
    assert (len(good["samples"]), good["projected"], good["steps"], good["rows"]) == (
        2,
        True,
        8,
        100,
    )
    assert "out of memory" in full["error"]
    assert "signal 9" in dead["error"]
    assert "no memory" in views.view(result).as_text()
    assert json.loads((here / "out.json").read_text()) == result
    assert (here / "p.png").read_bytes().startswith(b"\x89PNG")
    assert not runs_dir().exists()


def test_one_device_inference_and_another_machines_result(here, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    path = EXPERIMENTS / "threshold.toml"
    shown = cli("bench", path, "--repeats", 2, "--save", "colab.json").stdout
    assert all(words in shown for words in ("engine inference", "cuda is not timed: "))
    result = cli_json("bench", path, "--full", "--against", "colab.json")
    assert [(c["contender"], c["projected"]) for c in result["cells"]] == [
        ("cpu", False),
        ("cpu (colab)", True),
    ]
    assert [v["kind"] for v in result["verdicts"] if v["kind"] == "losses"] == []
    other = ["--set", "model.threshold=0.4", "--against", "colab.json"]
    assert (
        "model.threshold is 0.5 there and 0.4 here" in cli("bench", path, *other, status=2).stderr
    )
    assert "must end in .json" in cli("bench", path, "--save", "a.toml", status=2).stderr
    (here / "colab.json").write_text('{"format": 1, "cells": [{"samples": "x"}]}')
    assert "is damaged" in cli("bench", path, "--against", "colab.json", status=2).stderr


@pytest.mark.parametrize("name", ["xor", "mnist", "fashion-mnist", "fashion-mlp", "fashion-cnn"])
def test_the_shipped_benches_are_of_the_bundled_experiments_as_they_are(name):
    work = work_of(resolve(open_source(EXPERIMENTS / f"{name}.toml"), discover()))
    (cell,) = read_shipped("h100", [Cell(contender="", vary={}, work=work)])
    assert cell.is_measured
    assert "H100" in cell.device["name"]


def test_a_shipped_bench_is_found_by_its_work_under_any_name(here):
    cli("new", "experiment", "mine", "--from", "xor")
    flags = ["--repeats", 2, "--against", "h100"]
    cells = cli_json("bench", "mine.toml", "--set", "model.hidden=64", *flags)["cells"]
    assert [cell["contender"] for cell in cells] == ["cpu", "cuda (h100)"]
    assert cells[1]["work"]["model.hidden"] == 64
    refused = cli("bench", "mine.toml", "--set", "model.hidden=65", *flags, status=2)
    assert "h100 has not timed this work" in refused.stderr


@pytest.mark.slow
@posix_only
@pytest.mark.cold
def test_ctrl_c_prints_what_was_measured_and_leaves_no_process(tmp_path):
    flags = [
        "--contenders",
        "seed=0",
        "--vary",
        "train.batch_size=4,8,16",
        "--repeats",
        2,
        "--json",
    ]
    process = spawn("bench", write(tmp_path, experiment()), *flags)
    while "batch_size = 8" not in (line := process.stderr.readline()):
        assert line
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    output, errors = finish(process, 130)
    assert json.loads(output)["cells"][0]["median_seconds"] > 0
    assert "Traceback" not in errors
    assert children
    wait_until_gone(children)


def test_only_exhaustion_is_marked_as_no_memory(here):
    (here / "net.py").write_text(
        "import torch\n"
        "def net(fault):\n"
        "    if fault == 'access': raise RuntimeError('an illegal memory access was encountered')\n"
        "    return torch.nn.Linear(4, 3 if fault == 'none' else 2**50)\n"
    )
    path = write(here, experiment(model={"name": "net.py:net", "fault": "none"}))
    result = cli_json("bench", path, "--contenders", "model.fault=none,access,size", "--repeats", 1)
    rows = [line.split(maxsplit=1) for line in views.view(result).as_text().splitlines()[3:5]]
    assert rows == [["access", "failed"], ["size", "no memory"]]
