from pydantic import Field

import gpurun


class LocalOptions(gpurun.Options):
    jobs: int = Field(1, ge=1, le=256)
    """Worker processes. The cores are divided among them."""


@gpurun.hookimpl
def gpurun_executors() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="local",
            summary="Worker processes on this machine",
            options=LocalOptions,
            build="gpurun_builtin.executors.local:LocalExecutor",
        ),
    ]
