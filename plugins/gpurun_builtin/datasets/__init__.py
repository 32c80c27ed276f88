"""The built-in data sets that are arrays. Listing them imports only their options."""

import gpurun
from gpurun_builtin.datasets import options


@gpurun.hookimpl
def gpurun_datasets() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="preferences",
            summary="The 8 rows of: has a flat, likes hard rock, is good-looking",
            build=f"{__name__}.truth_tables:build_preferences",
            read=f"{__name__}.arrays:read",
        ),
        gpurun.Component(
            name="xor",
            summary="The 4 rows of exclusive or",
            build=f"{__name__}.truth_tables:build_xor",
            read=f"{__name__}.arrays:read",
        ),
        gpurun.Component(
            name="mnist",
            summary="70,000 handwritten digits, 28 x 28",
            options=options.MnistOptions,
            build=f"{__name__}.mnist:build",
            prefetch=f"{__name__}.mnist:prefetch",
            read=f"{__name__}.arrays:read",
        ),
        gpurun.Component(
            name="fashion-mnist",
            summary="70,000 pictures of clothes in 10 classes, 28 x 28",
            options=options.FashionMnistOptions,
            build=f"{__name__}.mnist:build",
            prefetch=f"{__name__}.mnist:prefetch",
            read=f"{__name__}.arrays:read",
        ),
        gpurun.Component(
            name="idx",
            summary="Your own files in MNIST's IDX format",
            options=options.IdxOptions,
            build=f"{__name__}.idx:build",
            read=f"{__name__}.arrays:read",
        ),
        gpurun.Component(
            name="npz",
            summary="Arrays saved with numpy.savez",
            options=options.NpzOptions,
            build=f"{__name__}.npz:build",
            read=f"{__name__}.arrays:read",
        ),
    ]
