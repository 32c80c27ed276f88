"""What gpurun costs besides training: --help, listing runs, recording, and ten times the size."""

import functools
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import gpurun
from timing import EXPERIMENTS, GPURUN, HERE, in_turns, median, timed


def recording_share():
    """Everything in a run of mnist.toml that is neither building it nor inside the loop."""
    from gpurun.runner import run as runner

    working, fit, build = [], runner.fit, runner.build

    def counted(function, *arguments, **keywords):
        began = time.perf_counter()
        result = function(*arguments, **keywords)
        working.append(time.perf_counter() - began)
        return result

    runner.fit = lambda training: iter(lambda loop=fit(training): counted(next, loop, None), None)  # noqa: B008
    runner.build = functools.partial(counted, build)
    run, began = gpurun.run, time.perf_counter()
    run(EXPERIMENTS / "mnist.toml", quiet=True)
    total = time.perf_counter() - began
    print(json.dumps([total - sum(working), total]))


class Idle(gpurun.Callback):
    reads_only = True

    def on_step(self, run):
        pass


def callback_cost(steps=5000):
    def seconds(callbacks):
        overrides = {"model.hidden": 64, "train.epochs": steps, "callbacks": callbacks}
        with tempfile.TemporaryDirectory() as root:
            result = gpurun.run(EXPERIMENTS / "xor.toml", overrides, runs_dir=root, quiet=True)
        return result.seconds["train"] / result.steps

    gap = statistics.median(seconds(["__main__:Idle"]) - seconds([]) for _ in range(3))
    print(f"a callback's call: {gap * 1e3:.2f} ms")


def listing(count):
    with tempfile.TemporaryDirectory() as root:
        for number in range(count):
            (folder := Path(root, f"{number:06x}-small")).mkdir()
            shutil.copy(HERE.parent / "tests/fixtures/format-1/finished/run.json", folder)
        runs = in_turns({"runs": [*GPURUN, "runs", "--runs-dir", root]}, 5)["runs"]
    print(f"listing {count:,} runs: {median(runs):.2f} s, {runs[0].peak_bytes / 1e6:.0f} MB")


def longer(epochs):
    run = timed(
        [
            *GPURUN,
            "exp",
            EXPERIMENTS / "xor.toml",
            "--set=model.hidden=64",
            f"--set=train.epochs={epochs}",
        ]
    )
    print(f"xor at width 64, {epochs:,} steps: {run.seconds:.1f} s, {run.peak_bytes / 1e6:.0f} MB")


def main():
    print(f"--help: {median(in_turns({'help': [*GPURUN, '--help']}, 11)['help']):.3f} s")
    listing(5_000)
    listing(50_000)
    callback_cost()
    longer(10_000)
    longer(100_000)
    pairs = [timed([sys.executable, __file__, "recording"]).result for _ in range(3)]
    spent, total = map(statistics.median, zip(*pairs, strict=True))
    print(f"recording mnist.toml: {spent * 1e3:.0f} ms of {total:.1f} s, {spent / total:.1%}")


if __name__ == "__main__":
    recording_share() if sys.argv[1:] == ["recording"] else main()
