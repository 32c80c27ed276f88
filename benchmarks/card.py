"""gpurun's training time on a card against a plain and a careful loop, in turns in one process.

A new process also pays for loading kernels and for importing Dynamo, so some jobs run in one.
"""

import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import click
import torch
from tabulate import tabulate

import card_loops
import gpurun
import peer
from gpurun.components.registry import discover
from gpurun.devices.selection import list_candidates
from gpurun.engines.choice import STEPS_THAT_REPAY_DYNAMO
from own_work import code
from speed import unpack
from timing import EXPERIMENTS, GPURUN, timed
from workloads import WORKLOADS

TURNS = 3
# A job takes no further turn after this, so that every job gets its first.
SECONDS_A_JOB = 60


def by_gpurun(device, experiment, overrides):
    result = gpurun.run(experiment, overrides | {"device.name": device}, quiet=True)
    return {
        "seconds": result.seconds["train"],
        "setup_seconds": result.seconds["setup"],
        "engine": result.engine,
        "card": result.device["name"],
        "notes": result.record["notes"],
    }


def by_command(device, file, overrides, is_whole=False):
    """Times a new process: its training, or with `is_whole` all of it."""
    flags = [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
    process = timed([*GPURUN, "exp", file, "--device", device, "--json", "--quiet", *flags])
    record = process.result
    return {
        "seconds": process.seconds if is_whole else record["seconds"]["train"],
        "engine": record["engine"],
        "card": record["device"]["name"],
    }


def by_loop(loop, *arguments, **options):
    return {"seconds": loop(*arguments, **options)}


def mnist(device, is_quick, root):
    epochs = 1 if is_quick else WORKLOADS["mnist"].epochs
    overrides = {"train.epochs": epochs, "dataset.root": root}

    def training_seconds(loop):
        return loop(WORKLOADS["mnist"], device, root, epochs)[0]

    return {
        "gpurun": partial(by_gpurun, device, EXPERIMENTS / "mnist.toml", overrides),
        "gpurun, new process": partial(by_command, device, EXPERIMENTS / "mnist.toml", overrides),
        "careful": partial(by_loop, training_seconds, peer.tuned),
        "plain": partial(by_loop, training_seconds, peer.plain),
    }


def example(name, device, steps):
    file = EXPERIMENTS / "examples" / f"{name}.toml"
    overrides = {"train.steps": steps, "callbacks": []}
    loop = partial(by_loop, getattr(card_loops, name), device, steps)
    return {
        "gpurun": partial(by_gpurun, device, file, overrides),
        "careful": partial(loop, is_careful=True),
        "plain": partial(loop, is_careful=False),
    }


def tracing(name, device, steps):
    """Whole processes of the fewest steps that are traced, to show whether that is repaid."""
    file = EXPERIMENTS / "examples" / f"{name}.toml"
    overrides = {"train.steps": steps, "callbacks": []}
    whole = partial(by_command, device, file, is_whole=True)
    return {
        "gpurun": partial(whole, overrides),
        "gpurun, eager": partial(whole, overrides | {"train.engine": "eager"}),
    }


def resnet(device, steps):
    """On a card in tf32, which plain PyTorch's convolutions use too."""
    offered = list_candidates(discover())
    backend = type(next(each.backend for each in offered if each.backend_name == device))
    precision = "tf32" if "tf32" in backend.precisions else "fp32"
    train = {"steps": steps, "batch_size": 128, "precision": precision}
    experiment = {"model": code("resnet"), "dataset": code("small_pictures"), "train": train}

    def converting(precisions):
        with mock.patch.object(backend, "channels_last", precisions):
            return by_gpurun(device, experiment, {})

    loop = partial(by_loop, card_loops.resnet, device, steps)
    return {
        "gpurun": partial(converting, [precision]),
        "gpurun, usual layout": partial(converting, []),
        "careful, channels-last": partial(loop, is_careful=True, layout=torch.channels_last),
        "careful": partial(loop, is_careful=True),
        "plain": partial(loop, is_careful=False),
    }


def measure(job, contenders, turns, output):
    """Appends each measurement to the file as it is taken, and prints the job's medians."""
    taken = {name: [] for name in contenders}
    began = time.perf_counter()
    for turn in range(turns):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            found = contenders[name]()
            taken[name].append(found)
            with output.open("a") as file:
                print(json.dumps({"job": job, "by": name, "turn": turn, **found}), file=file)
        if time.perf_counter() - began > SECONDS_A_JOB:
            break
    medians = {name: statistics.median(m["seconds"] for m in own) for name, own in taken.items()}
    rows = [
        [name, taken[name][0].get("engine"), seconds, seconds / medians["gpurun"]]
        for name, seconds in medians.items()
    ]
    print(f"\n{job} on {taken['gpurun'][0]['card']}, medians of {len(taken['gpurun'])}")
    print(tabulate(rows, ["", "engine", "seconds", "/ gpurun"], floatfmt=".2f"), flush=True)


@click.command(help=__doc__)
@click.argument("output", type=Path)
@click.option("--device", default="cuda")
@click.option("--quick", is_flag=True, help="One turn of a few steps, as a rehearsal.")
def main(output, device, quick):
    steps = 12 if quick else 2000
    traced_steps = 12 if quick else STEPS_THAT_REPAY_DYNAMO
    failed = []
    with tempfile.TemporaryDirectory() as root:
        unpack(["MNIST"], root)
        jobs = {
            "mnist.toml": mnist(device, quick, root),
            "vae.toml": example("vae", device, steps),
            "transformer.toml": example("transformer", device, steps),
            "ResNet-18": resnet(device, steps // 4),
            "vae.toml, whole process": tracing("vae", device, traced_steps),
            "transformer.toml, whole process": tracing("transformer", device, traced_steps),
        }
        for job, contenders in jobs.items():
            try:
                measure(job, contenders, 1 if quick else TURNS, output)
            except Exception as error:
                # The other jobs' figures are still worth the card's time.
                print(f"\n{job} failed: {error!r}", flush=True)
                failed.append(job)
    if failed:
        raise SystemExit(f"No figure for {', '.join(failed)}.")


if __name__ == "__main__":
    main()
