"""Spawns the contenders, and gives them turns."""

import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gpurun.config.resolve import resolve
from gpurun.config.source import Source
from gpurun.contract import spelling
from gpurun.contract.errors import Error, InputError, Interrupted, OutOfMemory
from gpurun.process import signals
from gpurun.process.context import RunContext
from gpurun.process.workers import Worker
from gpurun.store import files, provenance
from gpurun.studies.bench import remote, verdicts
from gpurun.studies.bench.cells import Cell, read_saved, refuse_other_work, work_of

Alternatives = tuple[str, Sequence[Any]]

MAX_CONTENDERS = 16
MAX_REPEATS = 1000
_TURN_SECONDS = 0.25
_SHORTEST_TURN_SECONDS = 0.03
_LONGEST_TURN_SECONDS = 2.0


@dataclass(kw_only=True)
class BenchRunner:
    source: Source
    context: RunContext
    contenders: Alternatives | None
    """None for every usable device."""
    vary: Alternatives | None
    repeats: int
    full: bool
    saved: list[Cell] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    errors: list[Error] = field(default_factory=list)
    stopped_by: int = 0
    """A signal's number."""
    _idle: list[Worker] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        source: Source,
        context: RunContext,
        contenders: Sequence[Alternatives],
        vary: Sequence[Alternatives],
        repeats: int | None,
        full: bool,
        against: Path | None,
    ) -> Self:
        if len(contenders) > 1 or len(vary) > 1:
            raise InputError(
                f"bench takes one {spelling.option('contenders')} and one {spelling.option('vary')}"
            )
        if repeats is not None and not (type(repeats) is int and 1 <= repeats <= MAX_REPEATS):
            raise InputError(f"repeats: should be from 1 to {MAX_REPEATS:,}, not {repeats!r}")
        return cls(
            source=source,
            context=context,
            contenders=next(iter(contenders), None),
            vary=next(iter(vary), None),
            repeats=repeats or (3 if full else 9),
            full=full,
            saved=read_saved(against) if against else [],
        )

    @property
    def has_measured(self) -> bool:
        return any(cell.is_measured for cell in self.cells)

    def raise_unless_measured(self) -> None:
        if self.stopped_by:
            raise Interrupted("Stopped. That is what was measured so far.", self.stopped_by)
        if self.has_measured:
            return
        if self.errors:
            raise type(self.errors[0])(f"no contender could run: {self.cells[0].error}")
        raise InputError("no device is usable")

    def run(self) -> dict[str, Any]:
        """What was measured, even if a signal cut it short."""
        sizes = [{self.vary[0]: value} for value in self.vary[1]] if self.vary else [{}]
        name = self._check(sizes)
        try:
            with signals.raising():
                contenders = _labelled(self.contenders or ("device.name", self._usable_devices()))
                for size in sizes:
                    self._time_size(size, contenders)
        except KeyboardInterrupt as stop:
            self.stopped_by = getattr(stop, "signal_number", signal.SIGINT)
        finally:
            Worker.stop(self._idle)
        own = [cell for cell in self.cells if cell.samples or cell.error]
        cells = [cell for size in sizes for cell in (*own, *self.saved) if cell.vary == size]
        verdicts.add_speedups(cells)
        return {
            "format": files.FORMAT,
            "name": name,
            "status": "interrupted" if self.stopped_by else "finished",
            "hardware": provenance.hardware(),
            "cells": [cell.as_json() for cell in cells],
            "verdicts": verdicts.judge(cells),
            "missing": self.missing,
        }

    def _check(self, sizes: Sequence[Mapping[str, Any]]) -> str:
        if len({repr(size) for size in sizes}) < len(sizes):
            raise InputError(f"{spelling.option('vary')} lists a value twice")
        contenders = _labelled(self.contenders) if self.contenders else {}
        if len(contenders) > MAX_CONTENDERS:
            raise InputError(
                f"at most {MAX_CONTENDERS}, as each is a process", key=spelling.name("contenders")
            )
        if self.contenders and self.vary and self.contenders[0] == self.vary[0]:
            both = f"{spelling.option('contenders')} and {spelling.option('vary')}"
            raise InputError(f"{both} both set {self.vary[0]}")
        if self.saved and not any(cell.vary in sizes for cell in self.saved):
            there = [cell.vary for cell in self.saved]
            values = dict.fromkeys(str(value) for size in there for value in size.values())
            flag = f"no {spelling.option('vary')}"
            if there[0]:
                key = next(iter(there[0]))
                listed = ",".join(values)
                flag = spelling.either(
                    shell=f"--vary {key}={listed}", python=f'vary={{"{key}": [{listed}]}}'
                )
            raise InputError(f"{self.saved[0].saved_in} timed different work. It had {flag}.")
        for size in sizes:
            experiment = resolve(self.source.overridden(size), self.context.registry)
            refuse_other_work(
                self.saved, Cell(contender="", vary=dict(size), work=work_of(experiment))
            )
            for override in contenders.values():
                resolve(self.source.overridden({**size, **override}), self.context.registry)
        return experiment.name

    def _usable_devices(self) -> list[str]:
        self._idle.append(worker := Worker())
        devices = worker.call(remote.list_devices)
        self.missing = [f"{d.id} is not timed: {d.reason}" for d in devices if not d.available]
        return [device.id for device in devices if device.available]

    def _time_size(self, size: dict[str, Any], contenders: Mapping[str, Mapping[str, Any]]) -> None:
        """In new processes, so that each size pays its own start-up and has its own peak."""
        while len(self._idle) < len(contenders):
            self._idle.append(Worker())
        workers = self._idle[: len(contenders)]
        for worker in workers:
            worker.submit(remote.wake)
        for worker in workers:
            with suppress(Error):
                worker.result()
        work = work_of(resolve(self.source.overridden(size), self.context.registry))
        ready, step_seconds = [], []
        for worker, (label, override) in zip(workers, contenders.items(), strict=True):
            where = "".join(f" at {key} = {value}" for key, value in size.items())
            self.context.observer.note(f"Timing {label}{where}")
            self.cells.append(
                cell := Cell(contender=label, vary=size, work=work, projected=not self.full)
            )
            source = self.source.overridden({**size, **override})
            if facts := self._call(cell, worker, remote.prepare, source, self.context.runs_dir):
                step_seconds.append(facts.pop("step_seconds"))
                vars(cell).update(facts)
                refuse_other_work(self.saved, cell)
                ready.append((cell, worker))
        steps = None if self.full or not ready else _steps_a_turn(step_seconds)
        for turn in range(self.repeats):
            # There and back, so that a drift in the machine's speed favours nobody.
            for cell, worker in ready[:: -1 if turn % 2 else 1]:
                if not cell.error and (timed := self._call(cell, worker, remote.take_turn, steps)):
                    seconds, cell.peak_bytes = timed
                    whole = (
                        seconds / steps * cell.steps + cell.evaluate_seconds if steps else seconds
                    )
                    cell.samples.append(whole)
        Worker.stop(self._idle)
        self._idle.clear()

    def _call(self, cell: Cell, worker: Worker, *call: Any) -> Any:
        try:
            return worker.call(*call)
        except Error as error:
            cell.error = str(error).removeprefix(f"{self.source.label}: ")
            cell.out_of_memory = isinstance(error, OutOfMemory)
            self.errors.append(error)
            # Its memory must not count against the others.
            Worker.stop([worker])
            return None


def _labelled(contenders: Alternatives) -> dict[str, dict[str, Any]]:
    key, values = contenders
    key = "device.name" if key == "device" else key
    labelled: dict[str, dict[str, Any]] = {}
    for number, value in enumerate(values, 1):
        label = value if isinstance(value, str) else f"{key.rpartition('.')[2]}={value}"
        labelled[f"{label} #{number}" if label in labelled else label] = {key: value}
    return labelled


def _steps_a_turn(step_seconds: Sequence[float]) -> int:
    """The same for all, so that they see the same batches."""
    slowest, fastest = max(step_seconds), min(step_seconds)
    wanted = max(_TURN_SECONDS / slowest, _SHORTEST_TURN_SECONDS / fastest)
    return max(2, round(min(wanted, _LONGEST_TURN_SECONDS / slowest)))
