"""Spawns the contenders, and gives them turns."""

import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gpurun.config.layers import Table
from gpurun.config.resolve import resolve
from gpurun.config.source import Source
from gpurun.contract import secrets, spelling
from gpurun.contract.errors import Error, InputError, Interrupted, OutOfMemory
from gpurun.contract.messages import announce
from gpurun.process import signals
from gpurun.process.context import RunContext
from gpurun.process.workers import Worker
from gpurun.store import files, provenance
from gpurun.studies.bench import remote, verdicts
from gpurun.studies.bench.cells import (
    Cell,
    read_saved,
    read_shipped,
    refuse_other_work,
    shipped_cards,
    work_of,
)

Alternatives = tuple[str, Sequence[Any]]
"""A key, and the values to give it."""

MAX_CONTENDERS = 16
MAX_REPEATS = 1000
_TURN_SECONDS = 0.25
_SHORTEST_TURN_SECONDS = 0.03
_LONGEST_TURN_SECONDS = 2.0


@dataclass(kw_only=True)
class BenchRunner:
    """Times each contender at each size. A size is an override, as a contender is."""

    source: Source
    context: RunContext
    contenders: Alternatives | None
    """None for every usable device."""
    vary: Alternatives | None
    repeats: int
    full: bool
    """Each turn is a whole run, and nothing is projected."""
    against: Path | None = None
    """A saved bench, or the name of a card whose benches ship with gpurun."""
    saved: list[Cell] = field(default_factory=list)
    """From another machine."""
    cells: list[Cell] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """A sentence for each device that cannot be used."""
    errors: list[Error] = field(default_factory=list)
    stopped_by: int = 0
    """A signal's number."""
    _workers: list[Worker] = field(default_factory=list)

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
        """Checks a caller's options, and fills in the defaults."""
        if len(contenders) > 1 or len(vary) > 1:
            raise InputError(
                f"bench takes one {spelling.option('contenders')} and one {spelling.option('vary')}"
            )
        if repeats is not None and not (type(repeats) is int and 1 <= repeats <= MAX_REPEATS):
            raise InputError(f"should be from 1 to {MAX_REPEATS:,}, not {repeats!r}", key="repeats")
        usual_repeats = 3 if full else 9
        return cls(
            source=source,
            context=context,
            contenders=next(iter(contenders), None),
            vary=next(iter(vary), None),
            repeats=repeats or usual_repeats,
            full=full,
            against=against,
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
        """Returns what was measured, even if a signal cut it short."""
        sizes: list[Table] = [{}]
        if self.vary:
            key, values = self.vary
            sizes = [{key: value} for value in values]
        name = self._check(sizes)
        try:
            with signals.raising():
                contenders = _labelled(self.contenders or ("device.name", self._usable_devices()))
                for size in sizes:
                    self._time_size(size, contenders)
        except KeyboardInterrupt as stop:
            self.stopped_by = getattr(stop, "signal_number", signal.SIGINT)
        finally:
            Worker.stop(self._workers)
        return self._result(name, sizes)

    def _result(self, name: str, sizes: Sequence[Table]) -> dict[str, Any]:
        tried = [cell for cell in self.cells if cell.samples or cell.error]
        cells = []
        for size in sizes:
            cells += [cell for cell in (*tried, *self.saved) if cell.vary == size]
        verdicts.add_speedups(cells)
        status = "interrupted" if self.stopped_by else "finished"
        return {
            "format": files.FORMAT,
            "name": name,
            "status": status,
            "hardware": provenance.hardware(),
            "cells": secrets.masked([cell.as_json() for cell in cells]),
            "verdicts": verdicts.judge(cells),
            "missing": self.missing,
        }

    def _check(self, sizes: Sequence[Table]) -> str:
        """Makes the checks that need no torch, and returns the experiment's name."""
        if len({repr(size) for size in sizes}) < len(sizes):
            raise InputError(f"{spelling.option('vary')} lists a value twice")
        contenders = {}
        if self.contenders:
            contenders = _labelled(self.contenders)
        if len(contenders) > MAX_CONTENDERS:
            raise InputError(
                f"at most {MAX_CONTENDERS}, as each is a process", key=spelling.name("contenders")
            )
        if self.contenders and self.vary and self.contenders[0] == self.vary[0]:
            both = f"{spelling.option('contenders')} and {spelling.option('vary')}"
            raise InputError(f"{both} both set {self.vary[0]}")
        for name, varied in (("contenders", self.contenders), ("vary", self.vary)):
            if varied:
                self.source.refuse_varying([(spelling.option(name), *varied)])
        planned = []
        for size in sizes:
            experiment = resolve(self.source.overridden(size), self.context.registry)
            planned.append(Cell(contender="", vary=size, work=work_of(experiment)))
            for override in contenders.values():
                resolve(self.source.overridden(size | override), self.context.registry)
        if self.against:
            self.saved = _saved_cells(self.against, planned)
        return experiment.name

    def _usable_devices(self) -> list[str]:
        worker = Worker()
        self._workers.append(worker)
        devices = worker.call(remote.list_devices)
        for device in devices:
            if not device.available:
                self.missing.append(f"{device.id} is not timed: {device.reason}")
        return [device.id for device in devices if device.available]

    def _time_size(self, size: Table, contenders: Mapping[str, Table]) -> None:
        """Times one size in new processes, so that it has its own start-up and peak memory."""
        workers = self._start_workers(len(contenders))
        work = work_of(resolve(self.source.overridden(size), self.context.registry))
        where = "".join(f" at {key} = {value}" for key, value in size.items())
        ready = []
        step_seconds = []
        for worker, (label, override) in zip(workers, contenders.items(), strict=True):
            announce(f"Timing {label}{where}")
            cell = Cell(contender=label, vary=size, work=work, projected=not self.full)
            self.cells.append(cell)
            source = self.source.overridden(size | override)
            devices = tuple(each.device["id"] for each in self.cells if each.device)
            facts = self._call(cell, worker, remote.prepare, source, self.context.runs_dir, devices)
            if facts:
                step_seconds.append(facts.pop("step_seconds"))
                vars(cell).update(facts)
                refuse_other_work(self.saved, cell)
                ready.append((cell, worker))
        steps = None
        if ready and not self.full:
            steps = _steps_a_turn(step_seconds)
        for _ in range(self.repeats):
            for cell, worker in ready:
                self._take_turn(cell, worker, steps)
            # There and back, so that a drift in the machine's speed favours nobody.
            ready.reverse()
        Worker.stop(self._workers)
        self._workers.clear()

    def _start_workers(self, count: int) -> list[Worker]:
        """Returns so many workers, which have all imported torch at the same time."""
        while len(self._workers) < count:
            self._workers.append(Worker())
        workers = self._workers[:count]
        for worker in workers:
            worker.submit(remote.import_torch)
        for worker in workers:
            # The next call meets the same fault, and records it.
            with suppress(Error):
                worker.result()
        return workers

    def _take_turn(self, cell: Cell, worker: Worker, steps: int | None) -> None:
        """Adds a sample: of a whole run, or projected from so many steps."""
        if cell.error:
            return
        measured = self._call(cell, worker, remote.take_turn, steps)
        if not measured:
            return
        seconds, cell.peak_bytes = measured
        if steps:
            seconds = seconds / steps * cell.steps + cell.evaluate_seconds
        cell.samples.append(seconds)

    def _call(
        self, cell: Cell, worker: Worker, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Calls a contender's worker. After an error, which the cell gets, it returns None."""
        try:
            return worker.call(function, *arguments)
        except Error as error:
            # Every cell is of the same file.
            error.places = tuple(place for place in error.places if place != self.source.label)
            cell.error = str(error)
            cell.out_of_memory = isinstance(error, OutOfMemory)
            self.errors.append(error)
            # Its memory must not count against the others.
            Worker.stop([worker])
            return None


def _saved_cells(against: Path, planned: Sequence[Cell]) -> list[Cell]:
    """Reads another machine's cells, or raises if it timed other work. A file comes first."""
    if str(against) in shipped_cards() and not against.is_file():
        return read_shipped(against.name, planned)
    saved = read_saved(against, label=against.stem)
    sizes = [cell.vary for cell in planned]
    if saved and not any(cell.vary in sizes for cell in saved):
        raise InputError(f"{against.name} timed different work. It had {_vary_of(saved)}.")
    for cell in planned:
        refuse_other_work(saved, cell)
    return saved


def _labelled(contenders: Alternatives) -> dict[str, Table]:
    """Returns each contender's override, by the name that it is shown under."""
    key, values = contenders
    if key == "device":
        key = "device.name"
    labelled: dict[str, Table] = {}
    for number, value in enumerate(values, 1):
        label = value
        if not isinstance(value, str):
            label = f"{key.rpartition('.')[2]}={value}"
        if label in labelled:
            label += f" #{number}"
        labelled[label] = {key: value}
    return labelled


def _vary_of(cells: Sequence[Cell]) -> str:
    """Spells the option that gave these cells their sizes."""
    if not cells[0].vary:
        return f"no {spelling.option('vary')}"
    key = next(iter(cells[0].vary))
    values: dict[str, None] = {}
    for cell in cells:
        values |= dict.fromkeys(map(str, cell.vary.values()))
    listed = ",".join(values)
    return spelling.either(shell=f"--vary {key}={listed}", python=f'vary={{"{key}": [{listed}]}}')


def _steps_a_turn(step_seconds: Sequence[float]) -> int:
    """Chooses one number for all contenders, so that they see the same batches."""
    slowest = max(step_seconds)
    fastest = min(step_seconds)
    wanted = max(_TURN_SECONDS / slowest, _SHORTEST_TURN_SECONDS / fastest)
    return max(2, round(min(wanted, _LONGEST_TURN_SECONDS / slowest)))
