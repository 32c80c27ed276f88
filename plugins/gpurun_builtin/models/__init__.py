"""The built-in models, and the bundled experiments, which use them.

Listing them imports no torch: each model imports it when it is built.
"""

from pathlib import Path

import gpurun
from gpurun_builtin.models import cnn, mlp, threshold, timm, torchvision


@gpurun.hookimpl
def gpurun_models() -> list[gpurun.Component]:
    return [
        threshold.COMPONENT,
        *mlp.COMPONENTS,
        cnn.COMPONENT,
        torchvision.COMPONENT,
        timm.COMPONENT,
    ]


@gpurun.hookimpl
def gpurun_experiments() -> list[Path]:
    package = Path(__file__).parents[1]
    folder = package / "_experiments"
    if not folder.is_dir():  # Only a wheel has that. A checkout keeps them at its root.
        folder = package.parents[1] / "experiments"
    return list(folder.glob("*.toml"))
