"""Fine-tunes two real checkpoints, in turns with hand-written scripts. It downloads them once.

DATA holds ants-bees/ and text/sst2-*.csv.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import click
from tabulate import tabulate

from timing import EXPERIMENTS, GPURUN, HERE, median, timed


def commands(job, data):
    if job == "pictures":
        folder, file = data / "ants-bees", EXPERIMENTS / "ants-bees.toml"
        paths = {"path": folder}
    else:
        folder, file = data / "text", "sst2"
        paths = {"path": folder / "sst2-train.csv", "test_path": folder / "sst2-dev.csv"}
    flags = [f"--set=dataset.{key}={path}" for key, path in paths.items()]
    return {
        "gpurun": [*GPURUN, "exp", file, *flags, "--json", "--device", "cpu", "--seed"],
        "script": [sys.executable, HERE / "fine_tuning_peer.py", job, folder],
    }


def measure(job, data, seeds):
    each = commands(job, data)
    os.environ.pop("HF_HUB_OFFLINE", None)
    timed([*each["gpurun"], 0, "--dry-run"])
    # So that neither waits for the hub.
    os.environ["HF_HUB_OFFLINE"] = "1"
    runs = {name: [] for name in each}
    for seed in range(seeds):
        for name in list(each)[:: -1 if seed % 2 else 1]:
            # No run finds the images decoded already.
            with tempfile.TemporaryDirectory() as os.environ["GPURUN_DATA_DIR"]:
                runs[name].append(timed([*each[name], seed]))
    for name, done in runs.items():
        scores = [v for r in done for k, v in r.result["metrics"].items() if "accuracy" in k]
        yield [
            *(job, name, median(done), median(done) / median(runs["script"])),
            statistics.mean(scores) if scores else None,
            " ".join(f"{score:.3f}" for score in scores),
            " ".join(f"{run.seconds:.1f}" for run in done),
        ]


@click.command(help=__doc__)
@click.argument("data", envvar="GPURUN_TEST_DATA", type=click.Path(exists=True, path_type=Path))
@click.option("--job", "jobs", multiple=True, default=["pictures", "texts"])
def main(data, jobs):
    seeds = {"pictures": 5, "texts": 3}
    rows = [row for job in jobs for row in measure(job, data.absolute(), seeds[job])]
    headers = ["", "", "median s", "/ script", "mean accuracy", "by seed", "s by seed"]
    print(tabulate(rows, headers, floatfmt=".3f"))


if __name__ == "__main__":
    main()
