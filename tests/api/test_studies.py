"""Sweeps and benches of what a cell defines, in real workers."""

import sys
import threading

import pytest

import gpurun
from support import experiment, finish, run, spawn

CELL = """
import os, torch
from torch import nn
x = torch.randn(80, 4, generator=torch.Generator().manual_seed(0))
y = x[:, :3].argmax(1)

class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.second = nn.Linear(4, width), nn.Linear(width, 3)

    def forward(self, x):
        return self.second(self.first(x).relu())

class Moody(gpurun.Callback):
    reads_only = True

    def on_step(self, run):
        if run.step == 2 and os.environ.get("MOOD") and hasattr(run.model, "first"):
            raise ValueError("not now")
"""


@pytest.mark.slow
@pytest.mark.cold
def test_a_sweep_of_a_cells_objects_gives_the_single_runs_and_resumes(cell, monkeypatch):
    notebook = cell(f"import gpurun\n{CELL}")
    data, linear = (notebook.x, notebook.y), notebook.nn.Linear(4, 3)
    first = linear.weight.clone()
    document = experiment(dataset=data, callbacks=[notebook.Moody], train={"validation": 0.2})
    vary = {"model": [notebook.Net, linear]}
    monkeypatch.setenv("MOOD", "bad")
    study = gpurun.sweep(document, vary=vary, seeds=2, quiet=True)
    assert sorted(study.table.failed) == [0, 2]
    assert 'raise ValueError("not now")' in repr(study)
    assert f'resume("{study.path.name}", dataset=..., retry_failed=True)' in repr(study)
    assert linear.weight.equal(first)
    monkeypatch.delenv("MOOD")
    net = notebook.Net
    cell("class Net: pass")
    again = {"retry_failed": True, "quiet": True, "dataset": data}
    with pytest.raises(gpurun.InputError, match="other code or weights"):
        gpurun.resume(study.path, **again)
    with pytest.raises(gpurun.InputError, match="other code or weights"):
        gpurun.resume(study.path, model=notebook.nn.Linear(4, 3), **again)
    study = gpurun.resume(study.path, model=linear, **again)
    assert list(study.table.n) == [2, 2]
    assert study.table.equals(gpurun.show("last").table)
    trial, alone = gpurun.show(f"{study.path.name}.1"), run(document, model=net, seed=1)
    assert (trial.engine, trial.weights_sha256) == ("dense", alone.weights_sha256)
    assert gpurun.predict(trial, notebook.x).equals(alone.predict(notebook.x))


@pytest.mark.slow
def test_a_script_without_a_main_guard_benches_its_own_class_once(here):
    (here / "script.py").write_text(
        f"import gpurun\n{CELL}\nprint('began')\n"
        "job = {'model': '__main__:Net', 'dataset': (x, y), 'train': {}}\n"
        "study = gpurun.bench(job, contenders=['cpu'], repeats=2, save='mine.json')\n"
        "print(study.table.engine[0], study.table.median_seconds[0] > 0, study.verdict)\n"
    )
    output, errors = finish(spawn("script.py", program=[sys.executable]))
    assert output.startswith("began\ndense True ")
    assert "see contenders=, against=" in output
    assert "began" not in errors
    assert (here / "mine.json").exists()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gpurun.sweep(experiment(), vary={"optimizer.lr": 0.1}), "give keys with lists"),
        (lambda: gpurun.sweep(experiment(), vary={"seed": [1, 2]}), "Give seeds=N"),
        (lambda: gpurun.bench(experiment(), vary={"a": [1], "b": [2]}), "one contenders= and"),
        (lambda: gpurun.bench(experiment(), repeats=0), "from 1 to"),
        (lambda: gpurun.bench(experiment(dataset=[threading.Lock()])), "cannot be sent"),
    ],
)
def test_a_wrong_call_is_refused_in_its_own_terms(call, cause):
    with pytest.raises(gpurun.InputError, match=cause):
        call()


@pytest.mark.parametrize("options", ["{'body': body}", "{}"])
def test_no_trial_trains_the_next_ones_module(cell, options):
    notebook = cell(
        f"import gpurun\n{CELL}\nbody = nn.Linear(4, 8)\n"
        "def make(tag, body=None):\n"
        "    return nn.Sequential(body or shared(), nn.ReLU(), nn.Linear(8, 3))\n"
        f"def shared():\n    return body\nmodel = {{'name': make}} | {options}"
    )
    document = experiment(model=notebook.model, train={"validation": 0.1})
    study = gpurun.sweep(document, vary={"model.tag": [0, 1, 2]}, seeds=2)
    assert study.table["mean"].nunique() == 1
    assert (
        gpurun.show(f"{study.path.name}.1").weights_sha256
        == (run(document, **{"model.tag": 0, "seed": 1})).weights_sha256
    )


def test_a_bench_that_cannot_run_says_why():
    with pytest.raises(gpurun.InputError, match=r"no contender could run: .*does not suit"):
        gpurun.bench(experiment(train={"loss": "bce-with-logits"}), contenders=["cpu"])
