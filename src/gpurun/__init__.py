"""Run PyTorch experiments from a short TOML file. The public names, imported on first use."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpurun.api import (
        Result,
        Study,
        bench,
        compare,
        export,
        load,
        predict,
        report,
        resume,
        rm,
        run,
        runs,
        show,
        sweep,
        table,
        tag,
        watch,
    )
    from gpurun.contract.backend import Activation, Backend, Device, Finding, Memory
    from gpurun.contract.callback import Callback, Run
    from gpurun.contract.component import Component, Options
    from gpurun.contract.data import Context, Data, DataInfo, Rows
    from gpurun.contract.errors import Error, InputError, Interrupted, RunError, require, suggest
    from gpurun.contract.executor import Executor, Outcome, Slot
    from gpurun.contract.holding_out import Fold, hold_out
    from gpurun.contract.hooks import hookimpl
    from gpurun.contract.images import Resize
    from gpurun.contract.tables import Table, read_table
    from gpurun.contract.text import decode_text
    from gpurun.contract.tracker import Tracker
    from gpurun.process.workers import Worker

    __version__: str

__all__ = [
    "Activation",
    "Backend",
    "Callback",
    "Component",
    "Context",
    "Data",
    "DataInfo",
    "Device",
    "Error",
    "Executor",
    "Finding",
    "Fold",
    "InputError",
    "Interrupted",
    "Memory",
    "Options",
    "Outcome",
    "Resize",
    "Result",
    "Rows",
    "Run",
    "RunError",
    "Slot",
    "Study",
    "Table",
    "Tracker",
    "Worker",
    "bench",
    "compare",
    "decode_text",
    "export",
    "hold_out",
    "hookimpl",
    "load",
    "predict",
    "read_table",
    "report",
    "require",
    "resume",
    "rm",
    "run",
    "runs",
    "show",
    "suggest",
    "sweep",
    "table",
    "tag",
    "watch",
]

# OpenMP's threads spin while they wait for each other, which takes the cores from the one that they
# wait for when the machine is busy. A runtime reads these once, as torch loads it: GNU's the first,
# and LLVM's and Intel's the second.
if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "KMP_LIBRARY"}:
    os.environ.update(GOMP_SPINCOUNT="2000", KMP_BLOCKTIME="1")

# Lightest first, so that a plugin's `gpurun.Options` does not load the runner.
_HOMES = (
    "contract.errors",
    "contract.component",
    "contract.hooks",
    "contract.data",
    "contract.images",
    "contract.tables",
    "contract.text",
    "contract.backend",
    "contract.callback",
    "contract.tracker",
    "contract.executor",
    "process.workers",
    "api",
    "contract.holding_out",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("gpurun-torch")
        if name in __all__:
            for home in _HOMES:
                if hasattr(module := importlib.import_module(f"gpurun.{home}"), name):
                    return getattr(module, name)
        raise AttributeError(f"module 'gpurun' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
