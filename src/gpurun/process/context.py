"""What a run needs from the process it is in. Imports no torch until asked."""

import gc
import importlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from gpurun.components.registry import Registry
from gpurun.config.experiment import Experiment
from gpurun.contract.component import load_callable
from gpurun.contract.data import Context
from gpurun.contract.errors import RunError
from gpurun.contract.executor import Slot
from gpurun.contract.messages import Message
from gpurun.store.records import RunRecord, Trial


class Observer:
    """Is told what happens, in order to show it. This one shows nothing."""

    def show(self, message: Message) -> None:
        if message.level == "warning":
            self.warn(message.text)
        elif message.level != "remark":
            self.note(message.text)

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def started(
        self,
        record: RunRecord,
        total_steps: int,
        total_epochs: int,
        loss: Callable[[], float | None],
    ) -> None:
        """`total_epochs` is 0 for a run by steps. `loss` waits for the device to read it."""

    def stepped(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        pass

    def trials_ended(self, trials: Sequence[Trial], ended: int, total: int, metric: str) -> None:
        pass

    def ended(self) -> None:
        pass


@dataclass(kw_only=True)
class RunContext:
    registry: Registry
    runs_dir: Path
    observer: Observer = field(default_factory=Observer)
    owns_process: bool = False
    slot: Slot = field(default_factory=Slot)
    began: float = field(default_factory=time.perf_counter)
    loaded_data: dict[str, Any] = field(default_factory=dict)
    """The latest data set, for the next run in this process that wants the same."""
    data_caches: dict[str, dict[Any, Any]] | None = None
    """The latest data set's `Context.cache`, by its options. None where only one run is made."""

    def import_torch(self, experiment: Experiment | None = None) -> None:
        if "torch" in sys.modules:
            return
        if experiment and (prefetch := experiment.dataset.component.prefetch):
            # `build` meets the same fault, and explains it.
            with suppress(Exception):
                load_callable(prefetch)(experiment.dataset.options, data_context(experiment.seed))
        if self.owns_process:
            # Importing makes a million objects that never die; collecting them is wasted time.
            gc.disable()
        try:
            importlib.import_module("torch")
        except Exception as error:
            raise RunError(f"torch does not import: {error}. `gpurun doctor` says more.") from error
        finally:
            if self.owns_process:
                gc.freeze()
                gc.enable()


def data_dir() -> Path:
    given = os.environ.get("GPURUN_DATA_DIR")
    return Path(given).expanduser().absolute() if given else platformdirs.user_cache_path("gpurun")


def data_context(seed: int, kind: type[Context] = Context, **more: Any) -> Context:
    offline = os.environ.get("GPURUN_OFFLINE", "").lower() not in ("", "0", "false", "no")
    return kind(seed=seed, data_dir=data_dir(), offline=offline, **more)
