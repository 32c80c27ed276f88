"""The Python API: thin functions over what the commands call."""

from gpurun.api.looking import compare, report, runs, show
from gpurun.api.results import Result, Study
from gpurun.api.studies import bench, sweep
from gpurun.api.training import resume, run
from gpurun.api.using import export, load, predict

__all__ = [
    "Result",
    "Study",
    "bench",
    "compare",
    "export",
    "load",
    "predict",
    "report",
    "resume",
    "run",
    "runs",
    "show",
    "sweep",
]
