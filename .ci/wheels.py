"""Downloads the wheels that .ci/gpu-check installs: python wheels.py FOLDER [PYTHON_VERSION]

It leaves out what comes with torch and torchvision, and the large libraries for tables and plots,
which the check does not use.
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

LEFT_OUT = {"torch", "torchvision", "numpy", "pillow", "pandas", "matplotlib"}

folder, *version = sys.argv[1:]
project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
wanted = [*project["dependencies"], *project["optional-dependencies"]["test"], "hatchling"]
wanted = [line for line in wanted if re.split("[<>=]", line)[0] not in LEFT_OUT]
download = [sys.executable, "-m", "pip", "download", "--dest", folder, "--only-binary=:all:"]
download += [f"--python-version={number}" for number in version]
# These come without their dependencies, which would bring NumPy or torch along.
alone = [line for line in wanted if line.startswith("scipy")]
rest = [line for line in wanted if line not in alone]
subprocess.run([*download, *rest], check=True)
subprocess.run(
    [
        *download,
        "--no-deps",
        *alone,
        "lightning",
        "torchmetrics",
        "lightning-utilities",
        "tqdm",
        "pyyaml",
    ],
    check=True,
)
Path(folder, "requirements.txt").write_text("\n".join(wanted) + "\n")
