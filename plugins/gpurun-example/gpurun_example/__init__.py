"""Offers the model `residual-mlp`, the data set `spirals`, and an experiment with both."""

from pathlib import Path

from pydantic import Field

import gpurun


class ResidualOptions(gpurun.Options):
    width: int = Field(64, ge=1)
    """Units in each layer."""
    blocks: int = Field(3, ge=0)
    """Residual blocks, of two layers each."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The share of units dropped inside each block."""


class SpiralOptions(gpurun.Options):
    arms: int = Field(3, ge=2)
    """Spiral arms. Each is a class."""
    points: int = Field(1500, ge=5)
    """Rows in all. A fifth of them are for testing."""
    noise: float = Field(0.02, ge=0)
    """The standard deviation of a point around its arm."""


@gpurun.hookimpl
def gpurun_models() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="residual-mlp",
            summary="Fully connected residual blocks, for tables",
            options=ResidualOptions,
            build="gpurun_example.residual:ResidualMlp",
        )
    ]


@gpurun.hookimpl
def gpurun_datasets() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="spirals",
            summary="Points on interleaved spiral arms",
            options=SpiralOptions,
            build="gpurun_example.spirals:build",
            read="gpurun_example.spirals:read",
        )
    ]


@gpurun.hookimpl
def gpurun_experiments() -> list[Path]:
    return list(Path(__file__).parent.glob("*.toml"))
