import gpurun
from gpurun_builtin.models import cnn, mlp, table_net, threshold, timm, torchvision


@gpurun.hookimpl
def gpurun_models() -> list[gpurun.Component]:
    return [
        threshold.COMPONENT,
        *mlp.COMPONENTS,
        table_net.COMPONENT,
        cnn.COMPONENT,
        torchvision.COMPONENT,
        timm.COMPONENT,
    ]


@gpurun.hookimpl
def gpurun_callbacks() -> list[gpurun.Component]:
    return [table_net.CALLBACK]
