import gpurun


@gpurun.hookimpl
def gpurun_trackers() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="tensorboard",
            summary="Event files in the run's folder",
            build="gpurun_builtin.trackers.tensorboard:TensorBoard",
        )
    ]
