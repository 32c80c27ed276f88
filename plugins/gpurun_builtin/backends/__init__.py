"""The cpu, cuda and mps backends. Listing them imports none of them."""

import gpurun


@gpurun.hookimpl
def gpurun_backends() -> list[gpurun.Component]:
    return [
        gpurun.Component(name="cpu", summary="The processor", build=f"{__name__}.cpu:build"),
        gpurun.Component(
            name="cuda", summary="NVIDIA cards", build=f"{__name__}.cuda.backend:build"
        ),
        gpurun.Component(name="mps", summary="Apple's GPUs", build=f"{__name__}.mps:build"),
    ]
