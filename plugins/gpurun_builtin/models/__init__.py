"""The built-in models. Listing them imports no torch: each imports it when it is built."""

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
