"""What size costs: a run with a million lines of history, and saving 100 million parameters."""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

from timing import GPURUN, HERE, in_turns, median, timed

LINES = 10**6
LARGE = """
model = {name = "mlp", widths = [10000, 10000]}
dataset = "xor"
device = {name = "cpu", threads = 1}
train = {epochs = 2}
"""


def cost(runs):
    return f"{median(runs):.2f} s, {median(runs, lambda run: run.peak_bytes) / 1e6:,.0f} MB"


def long_run(root, status):
    folder = shutil.copytree(HERE.parent / "tests/fixtures/format-1/finished", root / status / "a")
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"status": status}))
    chance = random.Random(0)
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, LINES + 1):
            metrics = {k: chance.random() for k in ("train_loss", "test_loss", "test_accuracy")}
            print(
                json.dumps({"format": 1, "step": step, "epoch": step, "metrics": metrics}),
                file=file,
            )
    return folder


def long_history(root):
    folders = {status: long_run(root, status) for status in ("finished", "interrupted")}
    listings = {status: [*GPURUN, "runs", "--runs-dir", root / status] for status in folders}
    for status, runs in in_turns(listings, 11).items():
        print(f"runs, {status} with {LINES:,} lines: {cost(runs)}")
    page = root / "report.html"
    reports = [timed([*GPURUN, "report", folders["interrupted"], "-o", page]) for _ in range(3)]
    print(f"its report: {cost(reports)}, a page of {page.stat().st_size / 1e3:.0f} kB")


def train_alone(file):
    """The same run through the same loop, with no recorder."""
    from gpurun.components.registry import discover
    from gpurun.config.files import open_source
    from gpurun.config.resolve import resolve
    from gpurun.process.context import Observer, RunContext
    from gpurun.runtime.runtime import open_runtime
    from gpurun.training.build import build
    from gpurun.training.loop import fit

    context = RunContext(registry=discover(), runs_dir=file.parent, observer=Observer())
    experiment = resolve(open_source(file), context.registry)
    with open_runtime(experiment, context) as runtime:
        for _ in fit(build(experiment, runtime)):
            pass


def large_model(root):
    (file := root / "large.toml").write_text(LARGE)
    alone = timed([sys.executable, __file__, file]).peak_bytes
    print(f"100 million parameters, training alone: {alone / 1e9:.2f} GB")
    for name, arguments in {
        "with saving": ["exp", file],
        "resumed": ["resume", "last", "--set=train.epochs=3"],
        "predicting": ["predict", "last", "--values=1,0"],
    }.items():
        peak = timed([*GPURUN, *arguments, "--runs-dir", root / "runs"]).peak_bytes
        print(f"{name}: {peak / 1e9:.2f} GB, {peak / alone:.2f} times that")


def main():
    for measure in (long_history, large_model):
        with tempfile.TemporaryDirectory() as root:
            measure(Path(root))


if __name__ == "__main__":
    train_alone(Path(sys.argv[1])) if sys.argv[1:] else main()
