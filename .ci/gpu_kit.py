"""Gathers all that .ci/gpu-check needs on a GPU machine: python gpu_kit.py FOLDER [PYTHON_VERSION]

It leaves out the libraries that a machine set up for PyTorch already has.
"""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path

from speed import unpack

WHEELS = (
    *("cloudpickle", "hatchling", "platformdirs", "pooch", "pydantic"),
    *("python-calamine", "tabulate[widechars]", "tomli", "tomli-w"),
)
LIMIT_MIB = 60

kit, version = Path(sys.argv[1]), sys.argv[2:]
for part in ("wheels", "data"):
    shutil.rmtree(kit / part, ignore_errors=True)
download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
download += [f"--python-version={number}" for number in version]
subprocess.run([*download, "--dest", kit / "wheels", *WHEELS], check=True)

unpack(("MNIST", "FashionMNIST"), kit / "data")
for file in list(kit.glob("data/*/raw/*")):
    file.with_suffix(".gz").write_bytes(gzip.compress(file.read_bytes(), 6))
    file.unlink()

tracked = subprocess.check_output(["git", "ls-files"], text=True).splitlines()
files = [path for path in (*map(Path, tracked), *kit.rglob("*")) if path.is_file()]
size = sum(path.stat().st_size for path in files) / 2**20
print(f"The checkout and {kit} come to {size:.1f} MiB.")
if size > LIMIT_MIB:
    sys.exit(f"That is over {LIMIT_MIB} MiB.")
