"""Time MNIST as a 60,000 x 785 CSV, and compare a streamed image folder's memory at two sizes.

    python benchmarks/data_loading.py [--mnist FOLDER] [--images 2000]

Each measurement runs in a fresh process. The times leave out importing torch.
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from tabulate import tabulate

import gpurun
from gpurun_builtin.datasets import mnist
from gpurun_builtin.datasets.options import MnistOptions
from gpurun_builtin.images import folder
from gpurun_builtin.images.options import ImageFolderOptions
from gpurun_builtin.tables.options import TableOptions


def write_csv(path: Path, mnist_folder: Path | None) -> None:
    context = gpurun.Context(seed=0, data_dir=path.parent)
    images, labels = mnist.build(MnistOptions(root=mnist_folder), context).train
    words = [str(value) for value in range(256)]
    with path.open("w") as file:
        print("label", *(f"pixel{n}" for n in range(784)), sep=",", file=file)
        for label, image in zip(labels.tolist(), images.flatten(1), strict=True):
            print(label, ",".join([words[value] for value in image.tolist()]), sep=",", file=file)


def write_images(root: Path, count: int) -> None:
    noise = np.random.default_rng(0).integers(0, 256, (10, 12, 16, 3), np.uint8)
    for label, pixels in enumerate(noise):
        first = root / str(label) / "0.jpg"
        first.parent.mkdir(parents=True)
        Image.fromarray(pixels).resize((128, 96)).save(first)
        for number in range(1, count // 10):
            shutil.copyfile(first, first.with_stem(str(number)))


def load_csv(path: Path) -> None:
    from gpurun_builtin.tables.build import build

    context = gpurun.Context(seed=0, data_dir=path.parent)
    data = build(TableOptions(path=path, target="label"), context)
    assert data.train[0].shape == (48_000, 784)


def stream_one_epoch(root: Path) -> None:
    settings = ImageFolderOptions(path=root, max_memory_mb=0)
    train = folder.build(settings, gpurun.Context(seed=0, data_dir=root.parent)).train
    for start in range(0, len(train), 100):
        train.__getitems__(range(start, min(start + 100, len(train))))


def measure(job, path: Path) -> tuple[float, float]:
    """Seconds, and the process's peak resident megabytes."""
    process, samples, done = psutil.Process(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    job(path)
    done.set()
    return time.perf_counter() - start, max(samples) / 1e6


def in_fresh_process(job, path: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, job, path).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", type=Path, default=os.environ.get("GPURUN_DATA_DIR"))
    parser.add_argument("--images", type=int, default=2000, help="in the smaller folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "mnist.csv")
        write_csv(path, arguments.mnist)
        rows = [("MNIST as CSV", *in_fresh_process(load_csv, path))]
        for count in (arguments.images, 10 * arguments.images):
            root = Path(scratch, f"images-{count}")
            write_images(root, count)
            rows.append((f"{count:,} streamed images", *in_fresh_process(stream_one_epoch, root)))
    print(tabulate(rows, headers=("", "seconds", "peak MB"), floatfmt=".1f"))


if __name__ == "__main__":
    main()
