"""The Python API: thin functions over what the commands call."""

from gpurun.api.browsing import compare, report, rm, runs, show, table, tag, watch
from gpurun.api.inference import export, load, predict
from gpurun.api.results import Result, Study
from gpurun.api.studies import bench, sweep
from gpurun.api.training import resume, run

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
    "rm",
    "run",
    "runs",
    "show",
    "sweep",
    "table",
    "tag",
    "watch",
]
