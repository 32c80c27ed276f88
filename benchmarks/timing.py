"""Runs commands as whole processes, in turns."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
EXPERIMENTS = HERE.parent / "experiments"
GPURUN = [sys.executable, "-m", "gpurun"]


@dataclass(frozen=True)
class Timed:
    seconds: float
    peak_bytes: int
    """Of the largest process, among it and its children."""
    output: str

    @property
    def result(self):
        return json.loads(self.output)


def timed(command):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        environment = {"GPURUN_RUNS_DIR": scratch} | dict(os.environ)
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=environment,
        )
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = status
        if status:
            errors.seek(0)
            raise SystemExit(f"{command} failed:\n{errors.read()[-3000:]}")
    return Timed(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output)


def in_turns(commands, repeats):
    """Each command's runs. The order reverses each round, so that drift favours none."""
    runs = {name: [] for name in commands}
    for round_number in range(repeats):
        for name in list(commands)[:: -1 if round_number % 2 else 1]:
            runs[name].append(timed(commands[name]))
    return runs


def median(runs, pick=lambda run: run.seconds):
    return statistics.median(map(pick, runs))
