"""An ensemble of small nets for tables, after RealMLP (Holzmüller and others, 2024)."""

from typing import Literal

from pydantic import Field

import gpurun


class TableNetOptions(gpurun.Options):
    members: int = Field(10, ge=1, le=1000)
    """Nets that train side by side, each on its own nine tenths of the rows."""
    width: int = Field(128, ge=1, le=100_000)
    """Units in each hidden layer."""
    layers: int = Field(2, ge=1, le=100)
    """Hidden layers."""
    version: Literal[1, 2] = 2
    """1 is the net of release 0.2.0, which its runs keep: uncalibrated, and slow on wide tables."""


COMPONENT = gpurun.Component(
    name="table-net",
    summary="An ensemble of small nets for tables, which needs no settings",
    options=TableNetOptions,
    build=f"{__name__}.network:TableNet",
    prepare=f"{__name__}.network:TableNet.prepare",
    objective=f"{__name__}.losses:objective",
    defaults={
        "train": {
            "steps": 1800,
            "epochs": 10,
            "batch_size": 128,
            "evaluate_every_steps": 200,
            "evaluate_every_epochs": 1,
        },
        "optimizer": {"name": "adamw", "lr": 0.12, "betas": [0.9, 0.95], "weight_decay": 0.01},
        "scheduler": {"name": "cosine", "warmup_steps": 50},
        "callbacks": ["best-members"],
    },
)

CALLBACK = gpurun.Component(
    name="best-members",
    summary="Keeps each member of a table-net at its best on the rows that it holds out",
    build=f"{__name__}.members:BestMembers",
)
