"""The keys that several data sets have."""

from typing import Annotated, Literal

from pydantic import Field

import gpurun

Name = Annotated[str, Field(min_length=1)]


class SplitOptions(gpurun.Options):
    test_fraction: float = Field(default=0.2, ge=0, lt=1)
    """The share of rows set aside for testing, if the data has no test rows."""


class TaskOptions(SplitOptions):
    task: Literal["classification", "multi-label", "regression"] | None = None
    """classification, multi-label or regression. Default: inferred."""
