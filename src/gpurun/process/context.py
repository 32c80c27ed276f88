"""What a run needs from the process that it is in. This module imports no torch until asked."""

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
from gpurun.process import hash_seed
from gpurun.store.records import RunRecord, Trial


class Observer:
    """Is told what happens, in order to show it. This one shows nothing."""

    def show(self, message: Message) -> None:
        """Listens to the channel of messages."""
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
        """Is called before the first step.

        `total_epochs` is 0 for a run by steps. `loss` returns the latest loss, and waits for the
        device to do so.
        """

    def stepped(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        """Is called after a step, with the metrics that were logged at it, if any."""

    def trials_ended(self, trials: Sequence[Trial], ended: int, total: int, metric: str) -> None:
        """Is called with a sweep's trials that have just ended. `ended` counts all so far."""

    def ended(self) -> None:
        """Is called when the work is over, however it ended."""


@dataclass(kw_only=True)
class RunContext:
    """What the runs in one process share."""

    registry: Registry
    runs_dir: Path
    observer: Observer = field(default_factory=Observer)
    owns_process: bool = False
    may_relaunch: bool = False
    """The process is the `gpurun` program, and can start again with nothing lost."""
    slot: Slot = field(default_factory=Slot)
    preferred_devices: tuple[str, ...] = ()
    """The ids of devices to take even if others are freer, where the experiment allows them."""
    began: float = field(default_factory=time.perf_counter)
    loaded_data: dict[str, Any] = field(default_factory=dict)
    """The latest data set, for the next run in this process that wants the same."""
    silent_trackers: set[str] = field(default_factory=set)
    """Those that a run has waited for in vain, so that a sweep's next trials do not."""
    data_caches: dict[str, dict[Any, Any]] | None = None
    """The latest data set's `Context.cache`, by its options. None where only one run is made."""

    def fix_hash_seed(self, stored: RunRecord | None = None) -> None:
        """Has the command start again under a fixed hash seed, or under that of a stored run."""
        if stored is None:
            wanted = os.environ.get(hash_seed.VARIABLE) or hash_seed.USUAL
        elif stored.hashing and stored.hashing.sample != hash_seed.sample():
            wanted = stored.hashing.seed or ""
        else:
            return
        if self.may_relaunch and wanted and wanted != os.environ.get(hash_seed.VARIABLE):
            raise hash_seed.Relaunch(wanted)

    def import_torch(self, experiment: Experiment | None = None) -> None:
        """Imports torch, which takes seconds. The experiment's data may load meanwhile."""
        if "torch" in sys.modules:
            return
        if experiment:
            _prefetch_data(experiment)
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


def _prefetch_data(experiment: Experiment) -> None:
    prefetch = experiment.dataset.component.prefetch
    if not prefetch:
        return
    # `build` meets the same fault, and explains it.
    with suppress(Exception):
        load_callable(prefetch)(experiment.dataset.options, data_context(experiment.seed))


def data_dir() -> Path:
    """Returns the folder for downloaded data: GPURUN_DATA_DIR, or else the user's cache."""
    given = os.environ.get("GPURUN_DATA_DIR")
    if given:
        return Path(given).expanduser().absolute()
    return platformdirs.user_cache_path("gpurun")


def data_context(seed: int, kind: type[Context] = Context, **more: Any) -> Context:
    """Builds the `Context` that a data set's builder is given."""
    offline = os.environ.get("GPURUN_OFFLINE", "").lower() not in ("", "0", "false", "no")
    return kind(seed=seed, data_dir=data_dir(), offline=offline, **more)
