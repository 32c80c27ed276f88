"""Goes just past each stated limit, with little memory, and checks that the refusal names it."""

import gzip
import json
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np

from timing import GPURUN

GIB = 2**30
MEMORY = 2 * GIB


def experiment(name, padded_to=0, **options):
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())
    text = f'model.name = "mlp"\ndevice.name = "cpu"\n[dataset]\nname = "{name}"\n{keys}'
    Path("e.toml").write_text(text.ljust(padded_to, "#"))
    return ["exp", "e.toml"]


def table(header, rows, times=1):
    """Gzip members can be joined, so the rows are packed only once."""
    first, rest = (gzip.compress(text.encode(), 1) for text in (f"{header}\n", rows))
    Path("t.csv.gz").write_bytes(first + rest * times)
    return experiment("csv", path="t.csv.gz", target="y")


def names(count):
    return ",".join(["y", *(f"x{number}" for number in range(1, count))])


def sparse(name, header, size):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(header)
    os.truncate(name, len(header) + size)
    return name


def one_hot():
    rows = "".join(f"{number % 2}{f',c{number}' * 10}\n" for number in range(1000))
    return table(f"{names(11)}\n0{',c0' * 10}", rows, 100)


def idx():
    size = 8 * GIB - 8
    inputs = sparse("x.idx", struct.pack(">HBB2I", 0, 8, 2, 8, size // 8), size)
    targets = sparse("y.idx", struct.pack(">HBBI", 0, 8, 1, 8), 8)
    return experiment("idx", train_inputs=inputs, train_targets=targets)


def npz():
    """Only the archive's directory has the size, as packing that much takes a minute."""
    with zipfile.ZipFile("a.npz", "w") as archive:
        for name, size in (("x.npy", 8 * GIB), ("y.npy", 1)):
            archive.writestr(name, b"")
            archive.getinfo(name).file_size = size
    return experiment("npz", path="a.npz")


def array_classes():
    np.savez("a.npz", x=np.zeros((100_001, 1)), y=np.arange(100_001))
    return experiment("npz", path="a.npz", task="classification")


def image():
    for label in "ab":
        sparse(f"images/{label}/1.pgm", b"P5 15000 10001 255\n", 15_000 * 10_001)
    return experiment("image-folder", path="images")


CASES = {
    "experiment file": ("1 MiB", lambda: experiment("xor", padded_to=2**20 + 1)),
    "trials": ("10,000", lambda: ["sweep", experiment("xor")[1], "--seeds=10001"]),
    "table text": (f"{2 * GIB:,}", lambda: table("y,x", f"a,{'1' * 1021}\n" * 1024, 2048)),
    "table lines": ("20,000,000", lambda: table("y,x", "a,1\nb,2\n" * 10_000, 1000)),
    "table columns": ("100,000", lambda: table(names(100_001), f"a{',1' * 100_000}\n", 2)),
    "table cells": ("1,000,000,000", lambda: table(names(1000), f"a{',' * 999}\n" * 1000, 1001)),
    "one-hot cells": ("1,000,000,000", one_hot),
    "quoted cell": ("131,072", lambda: table("y,x", f'a,1\nb,"{"x" * 131_073}"\n')),
    "IDX file": (f"{8 * GIB:,}", idx),
    "npz arrays": (f"{8 * GIB:,}", npz),
    "table classes": (
        "100,000",
        lambda: table("y,x", "".join(f"c{n},1\n" for n in range(100_001))),
    ),
    "array classes": ("100,000", array_classes),
    "image": ("150,000,000", image),
}


def is_refused(name, limit, arguments):
    began = time.perf_counter()
    with subprocess.Popen(
        [*GPURUN, *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"GPURUN_RUNS_DIR": "runs", "GPURUN_DATA_DIR": "data"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY)),
    ) as process:
        error = process.stderr.read().strip()
        _, status, usage = os.wait4(process.pid, 0)
    seconds, status = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    clear = status == 2 and limit in error
    verdict = "refused" if clear else f"FAILED with status {status}"
    print(f"{name}: {verdict}, {seconds:.1f} s, {peak / 1e6:.0f} MB\n  {error}", flush=True)
    return clear


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        clear = [is_refused(name, limit, make()) for name, (limit, make) in CASES.items()]
    print("image folder: not tried, as 20 million files take too long to make")
    return 0 if all(clear) else 1


if __name__ == "__main__":
    sys.exit(main())
