"""The built-in callbacks. Listing them imports only their options."""

from typing import Any

from pydantic import Field

import gpurun


class EmaOptions(gpurun.Options):
    decay: float = Field(0.999, ge=0, lt=1)
    """Each step's weights count this much less than the next step's."""


class UnfreezeOptions(gpurun.Options):
    after_epochs: int = Field(1, ge=1)
    """How long they stay frozen."""
    after_steps: int | None = Field(None, ge=1)
    """In place of after_epochs."""
    modules: list[str] = Field(default_factory=list)
    """Submodules to freeze until then. Default: whatever the model has frozen."""

    def model_post_init(self, context: Any, /) -> None:
        if self.after_steps and self.after_epochs != 1:
            raise ValueError("give after_epochs or after_steps, not both")


@gpurun.hookimpl
def gpurun_callbacks() -> list[gpurun.Component]:
    return [
        gpurun.Component(
            name="ema",
            summary="Evaluates and saves a moving average of the weights",
            options=EmaOptions,
            build="gpurun_builtin.callbacks.ema:Ema",
        ),
        gpurun.Component(
            name="unfreeze",
            summary="Trains the frozen layers too, after some epochs or steps",
            options=UnfreezeOptions,
            build="gpurun_builtin.callbacks.unfreeze:Unfreeze",
        ),
    ]
