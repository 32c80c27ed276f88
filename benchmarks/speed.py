"""gpurun against hand-written loops on the same work, as whole processes that take turns."""

import importlib.util
import multiprocessing
import struct
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
from tabulate import tabulate

from timing import EXPERIMENTS, GPURUN, HERE, in_turns, median
from workloads import WORKLOADS

PEERS = ("plain", "lightning", "tuned", "compiled", "eager")


def unpack(names, root):
    """Everyone reads the same files, unpacked, in torchvision's layout."""
    from gpurun.components.registry import discover
    from gpurun.contract.component import load_callable
    from gpurun.process.context import data_context

    for name in names:
        component = (
            discover().find("dataset", {"MNIST": "mnist"}.get(name, "fashion-mnist")).component
        )
        data = load_callable(component.build)(component.options(), data_context(0))
        (folder := Path(root, name, "raw")).mkdir(parents=True)
        for prefix, (images, labels) in (("train", data.train), ("t10k", data.test)):
            for kind, array in (("images", images[:, 0]), ("labels", labels.byte())):
                header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
                file = folder / f"{prefix}-{kind}-idx{array.ndim}-ubyte"
                file.write_bytes(header + array.numpy().tobytes())


def product_rate(device):
    """Operations a second in a large matrix product, at best."""
    import torch

    size = 2048 if device == "cpu" else 8192
    matrix, times = torch.randn(size, size, device=device), []
    for _ in range(12):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def elsewhere(function, *arguments):
    """This process stays small, since a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def table(runs, floor):
    def training(run):
        return run.result["seconds"]["train"]

    whole, alone = median(runs["gpurun"]), median(runs["gpurun"], training)
    rows = [
        [
            name,
            median(own),
            f"{min(r.seconds for r in own):.1f}-{max(r.seconds for r in own):.1f}",
            median(own) / whole,
            median(own, training),
            median(own, training) / alone,
            round(median(own, lambda run: run.peak_bytes) / 1e6),
            f"{own[0].result['metrics']['test_accuracy']:.4f}",
        ]
        for name, own in runs.items()
    ]
    rows.append(["floor", None, None, None, floor, floor / alone])
    headers = ["", "whole s", "range", "/ gpurun", "training s", "/ gpurun", "peak MB", "accuracy"]
    return tabulate(rows, headers, floatfmt=".2f", disable_numparse=[2, 7])


@click.command(help=__doc__)
@click.option("--device", default="cpu")
@click.option("--repeats", default=3)
@click.option("--workload", "names", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("--peer", "peers", multiple=True, type=click.Choice(PEERS))
@click.option("--quick", is_flag=True, help="One epoch of the image workloads.")
def main(device, repeats, names, peers, quick):
    names, peers = names or list(WORKLOADS), list(peers or PEERS)
    if "lightning" in peers and not importlib.util.find_spec("lightning"):
        print("Lightning is not installed, so it is left out.")
        peers.remove("lightning")
    with tempfile.TemporaryDirectory() as root:
        elsewhere(unpack, {WORKLOADS[name].data for name in names} - {None}, root)
        for name in names:
            work = WORKLOADS[name]
            epochs = 1 if quick and work.data else work.epochs
            settings = [
                *work.settings,
                f"train.epochs={epochs}",
                *[f"dataset.root={root}"] * bool(work.data),
            ]
            file = EXPERIMENTS / f"{work.experiment}.toml"
            ours = [*GPURUN, "exp", file, "--json", "--device", device]
            ours += [f"--set={setting}" for setting in settings]
            commands = {
                p: [sys.executable, HERE / "peer.py", p, name, device, root, epochs] for p in peers
            }
            if "eager" in peers:
                commands["eager"] = [*ours, "--set=train.engine=eager"]
            runs = in_turns(commands | {"gpurun": ours}, repeats)
            rate, first = elsewhere(product_rate, device), runs["gpurun"][0].result
            print(f"\n{name} on {first['device']['name']}, engine {first['engine']}, ", end="")
            print(f"medians of {repeats}, floor at {rate / 1e9:.0f} GFLOP/s")
            print(table(runs, work.operations(epochs) / rate), flush=True)


if __name__ == "__main__":
    main()
