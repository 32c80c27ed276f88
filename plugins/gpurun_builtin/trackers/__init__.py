"""The built-in trackers. Listing them imports only their options."""

from typing import Literal

from pydantic import Field

import gpurun


class MlflowOptions(gpurun.Options):
    tracking_uri: str | None = None
    """Such as "sqlite:///mlflow.db" or a server's address. Default: MLflow's own."""
    experiment_name: str | None = None
    """Default: MLFLOW_EXPERIMENT_NAME, or else the experiment's name."""
    run_name: str | None = None
    """Default: the run's id."""
    tags: dict[str, str] = Field(default={})
    """Set on the tracked run."""


class WandbOptions(gpurun.Options):
    project: str | None = None
    """Default: WANDB_PROJECT, or else "gpurun"."""
    entity: str | None = None
    """The user or team. Default: the account's."""
    group: str | None = None
    """Shows related runs as one."""
    job_type: str | None = None
    """Tells the runs of a group apart."""
    tags: list[str] = Field(default=[])
    """Set on the tracked run."""
    notes: str | None = None
    """A description of the run."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """offline keeps the run in its folder, for `wandb sync`. Default: WANDB_MODE, or online."""


@gpurun.hookimpl
def gpurun_trackers() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="tensorboard",
            summary="Event files in the run's folder",
            build=f"{__name__}.tensorboard:TensorBoard",
        ),
        gpurun.Component(
            name="mlflow",
            summary="A run in MLflow",
            options=MlflowOptions,
            build=f"{__name__}.mlflow:Mlflow",
        ),
        gpurun.Component(
            name="wandb",
            summary="A run in Weights & Biases",
            options=WandbOptions,
            build=f"{__name__}.wandb:Wandb",
        ),
    ]
