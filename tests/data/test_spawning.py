"""Spawned data workers, as on Windows and macOS, read what the training process would."""

import csv
import multiprocessing
import sys

import numpy as np
import pytest

import gpurun
from support import assert_same_run, experiment, resume, run, stopped_at

# A worker must have both what an import of these files does, and the state that they have now.
POINTS = """
import csv, enum, functools, sqlite3, threading
from collections import namedtuple
from dataclasses import dataclass, field
from pathlib import Path
from random import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import knobs, parts

csv.field_size_limit(200_000)
X = torch.randn(32, 4)
LABELS = (Path(__file__).parent / "labels.txt").read_text().split()
MAPPED = np.load(Path(__file__).parent / "mapped.npy", mmap_mode="r")[1:]
SHIFT, DATABASE, UNSET, VISITS = 0.0, None, object(), {}
Row = namedtuple("Row", "x y")

class Size(enum.Enum):
    SMALL = 1, 2

    def __init__(self, rows, columns):
        self.area = rows * columns

@dataclass
class Note:
    words: list = field(default_factory=list)

class Store:
    def __init__(self):
        self.lock, self.noise = threading.Lock(), torch.rand(32)

STORE = Store()

@functools.lru_cache
def row(at, noise=torch.rand(4)):
    return X[at] + SHIFT + noise

def visit(at, visits=VISITS, count=UNSET):
    assert count is UNSET
    visits[at] = visits.get(at, 0) + 1

def label(at):
    global DATABASE
    DATABASE = DATABASE or sqlite3.connect(":memory:")
    return DATABASE.execute("select ?", (int(LABELS[at]),)).fetchone()[0]

class Points(Dataset):
    tilt = torch.rand(4)

    def __len__(self):
        return 32

    def __getitem__(self, at):
        from parts.noise import NOISE

        assert MAPPED.filename and csv.field_size_limit() == 200_000 and Note().words == []
        before = VISITS.get(at, 0)
        visit(at)
        assert VISITS[at] == before + 1
        knobs.LATEST = at
        x = row(knobs.latest()) * getattr(knobs, "GAIN", 1) + NOISE[at] + float(MAPPED[at])
        with STORE.lock:
            x += STORE.noise[at] + self.tilt * Size.SMALL.area + random()
        return Row(x, label(at))

def loader(workers):
    global SHIFT
    SHIFT = float(torch.rand(()))
    context = "spawn" if workers else None
    return DataLoader(Points(), 8, True, num_workers=workers, multiprocessing_context=context)
"""
KNOBS = """
import sqlite3, torch
GAIN, LATEST, UNUSED = torch.rand(4), 0, sqlite3.connect(":memory:")

def latest():
    return LATEST
"""
NOISE = "import torch\nNOISE = torch.arange(32) / 9 + torch.rand(32)\n"


@pytest.fixture(autouse=True)
def usual_field_limit():
    limit = csv.field_size_limit()
    yield
    csv.field_size_limit(limit)


def project(folder, name, workers):
    (folder / "parts").mkdir(exist_ok=True)
    (folder / "parts" / "__init__.py").write_text("from . import noise\n")
    (folder / "parts" / "noise.py").write_text(NOISE)
    (folder / "knobs.py").write_text(KNOBS)
    (folder / f"{name}.py").write_text(POINTS)
    (folder / "labels.txt").write_text("0 1 2 1 " * 8)
    np.save(folder / "mapped.npy", np.arange(33) / 7)
    document = experiment(dataset={"name": f"{name}.py:loader", "workers": workers})
    return document | {"train": {"epochs": 2, "cache": False}}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["points", "test"])
def test_a_worker_has_the_globals_of_the_users_files_and_so_has_a_resumed_runs(here, name):
    alone = run(project(here, name, workers=0))
    folder = stopped_at(project(here, name, workers=1), 3)
    (here / f"{name}.py").unlink()
    assert_same_run(resume(folder), alone)


NOTEBOOK = """
import sqlite3, sys
from collections import namedtuple
from random import random
from numpy.random import rand
import torch
from torch.utils.data import DataLoader, Dataset

Row = namedtuple("Row", "x y")
DATABASE = sqlite3.connect(":memory:")

class Rows(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, at):
        return Row(torch.tensor([at / 16, random(), rand()]).float(), at % 2)

class Queried(Rows):
    def __getitem__(self, at):
        return super().__getitem__(*DATABASE.execute("select ?", (at,)).fetchone())

class Unsendable(Rows):
    def __getitem__(self, at):
        return namedtuple("Local", "x y")(*super().__getitem__(at))

def job(rows, method):
    loader = DataLoader(rows, 4, num_workers=int(bool(method)), multiprocessing_context=method)
    train = {"epochs": 1, "cache": False}
    return {"model": "mlp", "dataset": loader, "device": "cpu", "train": train}
"""


@pytest.mark.slow
def test_a_notebooks_draws_are_seeded_and_a_batch_of_its_class_comes_back(cell):
    notebook = cell(NOTEBOOK)
    spawned, alone = (run(notebook.job(notebook.Rows(), each)) for each in ("spawn", None))
    assert spawned.weights_sha256 == alone.weights_sha256


@pytest.mark.slow
def test_a_dataset_that_a_notebook_imports_keeps_its_data_and_its_code(here, cell, monkeypatch):
    project(here, "imported", workers=0)
    monkeypatch.syspath_prepend(here)
    notebook = cell(NOTEBOOK + "from imported import Points")
    (here / "imported.py").write_text(POINTS.replace("SHIFT + noise", "SHIFT - noise"))
    try:
        spawned, alone = (run(notebook.job(notebook.Points(), each)) for each in ("spawn", None))
    finally:
        for name in ("imported", "knobs", "parts", "parts.noise"):
            del sys.modules[name]
    assert spawned.weights_sha256 == alone.weights_sha256


@pytest.mark.slow
def test_so_does_it_in_a_sweeps_workers(here, cell, monkeypatch):
    project(here, "swept", workers=0)
    monkeypatch.syspath_prepend(here)
    notebook = cell("import swept; swept.SHIFT = 3.0")
    job = experiment(dataset=notebook.swept.Points(), train={"validation": 0.25})
    try:
        (first, _) = gpurun.sweep(job, seeds=2, jobs=2, quiet=True).record["trials"]
        assert first["metrics"] == run(job).metrics
    finally:
        for name in ("swept", "knobs", "parts", "parts.noise"):
            del sys.modules[name]


def test_a_notebooks_global_that_cannot_be_copied_is_a_clear_error(cell):
    notebook = cell(NOTEBOOK)
    with pytest.raises(gpurun.Error, match=r"cannot be copied.*sqlite3.*train.workers = 0"):
        run(notebook.job(notebook.Queried(), "spawn"))


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_batch_that_cannot_be_sent_is_told_at_once(cell, method):
    notebook = cell(NOTEBOOK)
    with pytest.raises(gpurun.Error, match=r"a batch cannot be sent.*Local"):
        run(notebook.job(notebook.Unsendable(), method))
