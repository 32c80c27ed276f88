import functools
import gc
import itertools
import linecache
import os
import signal
import sys
from importlib import metadata
from multiprocessing import connection
from types import ModuleType, SimpleNamespace

# Before torch loads. Tests run side by side, and idle OpenMP threads would spin on the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# For the processes that tests start, which would otherwise start again to fix it.
os.environ.setdefault("PYTHONHASHSEED", "0")
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false", WANDB_MODE="offline"
)

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")

# Started in the background, this process and its children would ignore the tests' Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolated(request, tmp_path_factory, monkeypatch):
    """No test reads the user's runs or cache, or downloads anything."""
    import support

    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("GPURUN_RUNS_DIR", str(home / "runs"))
    monkeypatch.setenv("GPURUN_DATA_DIR", str(home / "data"))
    monkeypatch.setenv("GPURUN_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
    monkeypatch.setenv("GPURUN_OFFLINE", "1")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(home / "wandb"))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("GPURUN_DISABLE_PLUGINS", raising=False)
    if request.node.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    yield
    # A test that fails midway must not leave its run training.
    while support.spawned:
        support.spawned.pop().kill()
    assert not [each for each in sys.meta_path if type(each).__module__.startswith("gpurun.")]


@pytest.fixture(autouse=True)
def quick_starts(request, monkeypatch):
    import warm

    is_cold = any(map(request.node.get_closest_marker, ("cold", "gpu")))
    monkeypatch.setattr(warm, "is_on", warm.IS_POSSIBLE and not is_cold)
    if warm.is_on:
        forking = SimpleNamespace(get_context=lambda method: warm.Context(), connection=connection)
        monkeypatch.setattr("gpurun.process.workers.multiprocessing", forking)
        monkeypatch.setattr(metadata, "entry_points", _entry_points)


def _entry_points(scan=metadata.entry_points, **selection):
    """Reading all distributions takes longer than a toy's run, and only a new one changes it."""
    folders = filter(os.path.isdir, sys.path)
    installed = [(f, n) for f in folders for n in os.listdir(f) if n.endswith("-info")]  # noqa: PTH208
    return _scanned(scan, tuple(installed), **selection)


@functools.lru_cache(maxsize=4)
def _scanned(scan, installed, **selection):
    return scan(**selection)


def pytest_collection_finish():
    # Or each full collection would walk through all that the libraries have imported.
    gc.freeze()


def pytest_unconfigure():
    # Or triton's bindings would report their frozen objects as leaks, below the summary.
    gc.unfreeze()


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


_cell_numbers = itertools.count()


@pytest.fixture
def cell(monkeypatch):
    """Runs text in a new __main__, and keeps its source as IPython does. Returns that module."""
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))

    def execute(text):
        name = f"/no/such/folder/cell-{next(_cell_numbers)}.py"
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        exec(compile(text, name, "exec"), vars(notebook))
        return notebook

    return execute


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes the distribution NAME-dist, whose entry point NAME is a module with this source.

    With `commands`, which maps names to the module's attributes, it offers those instead.
    """
    names = []

    def install(name, source, commands=None):
        info = tmp_path / f"{name}_dist-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-dist\nVersion: 1.0\n")
        points = f"[gpurun]\n{name} = {name}_plugin\n"
        if commands:
            lines = [f"{command} = {name}_plugin:{each}\n" for command, each in commands.items()]
            points = "".join(["[gpurun.commands]\n", *lines])
        (info / "entry_points.txt").write_text(points)
        (tmp_path / f"{name}_plugin.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        names.append(f"{name}_plugin")

    yield install
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def stand_in_backends(tmp_path_factory, monkeypatch):
    """Installs tests/stand_ins.py as a plugin, for this process and its children."""
    from support import TESTS

    site = tmp_path_factory.mktemp("site")
    (info := site / "stand_ins-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-ins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[gpurun]\nstand-ins = stand_ins\n")
    monkeypatch.syspath_prepend(site)
    paths = [str(site), str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
