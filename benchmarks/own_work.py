"""gpurun against a careful loop on users' own models and data, as whole processes in turns."""

import json
import sys
import tempfile
from pathlib import Path

import click
import tomli_w
from tabulate import tabulate

from speed import elsewhere, unpack
from timing import GPURUN, HERE, in_turns, median


def code(name, **options):
    return {"name": f"{HERE / 'users_code.py'}:{name}", **options}


def job(model, dataset, batch_size, epochs, **train):
    train |= {"batch_size": batch_size, "epochs": epochs}
    return {"model": model, "dataset": dataset, "train": train, "device": {"name": "cpu"}}


def jobs(root):
    waiting = code("two_layers", inputs=40), code("Waiting"), 32, 3
    return {
        "mnist": job(code("two_layers", inputs=784), code("tutorial_mnist", root=root), 128, 4),
        "waiting-workers": job(*waiting, workers=2),
        "waiting-cache": job(*waiting, cache=True),
        "mlp": job(code("regularized"), code("table"), 64, 20),
        "resnet": job(code("resnet"), code("pictures"), 32, 2),
    }


def training(run):
    return run.result["seconds"]["train"]


@click.command(help=__doc__)
@click.option("--repeats", default=3)
@click.option("--job", "names", multiple=True, type=click.Choice(list(jobs(""))))
def main(repeats, names):
    rows = []
    with tempfile.TemporaryDirectory() as root:
        elsewhere(unpack, ["MNIST"], root)
        for name in names or jobs(root):
            experiment, file = jobs(root)[name], Path(root, f"{name}.toml")
            file.write_text(tomli_w.dumps(experiment))
            commands = {
                "loop": [sys.executable, HERE / "careful_loop.py", json.dumps(experiment)],
                "gpurun": [*GPURUN, "exp", file, "--json"],
            }
            loop, ours = in_turns(commands, repeats).values()
            whole = median(ours), median(loop), median(loop) / median(ours)
            alone = median(ours, training), median(loop, training)
            rows.append([name, ours[0].result["engine"], *whole, *alone])
    headers = ["", "engine", "gpurun s", "loop s", "loop / gpurun", "training s", "the loop's"]
    print(tabulate(rows, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()
