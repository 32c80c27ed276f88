"""The plugin for images: folders of image files, and torchvision's data sets."""

import gpurun
from gpurun_builtin.images import options


@gpurun.hookimpl
def gpurun_datasets() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="image-folder",
            summary="Image files, a folder a class or labelled by a table",
            options=options.ImageFolderOptions,
            build=f"{__name__}.folder:build",
            read="gpurun_builtin.datasets.arrays:read",
        ),
        gpurun.Component(
            name="torchvision",
            summary="CIFAR-10, KMNIST and torchvision's other classification sets",
            options=options.TorchvisionOptions,
            build=f"{__name__}.torchvision_sets:build",
            choices={"source": f"{__name__}.torchvision_sets:set_names"},
            read="gpurun_builtin.datasets.arrays:read",
        ),
    ]
