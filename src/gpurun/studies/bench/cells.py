"""What was measured for one contender at one size, and the file that holds it."""

import hashlib
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pydantic

from gpurun.config.experiment import Experiment
from gpurun.config.layers import flatten, leaving_out
from gpurun.config.settings import CONDITIONS, LABELS
from gpurun.contract import secrets, spelling
from gpurun.contract.errors import InputError
from gpurun.store import files

_SHIPPED = Path(__file__).parent / "shipped"
"""A folder for each card, with its saved benches of the bundled experiments."""
# These change how the work is done or shown, not what it is. The data has its fingerprint.
_NOT_WORK = (
    *LABELS,
    # A loader's workers take cores, so two machines must agree on them.
    *(key for key in CONDITIONS if not key.startswith("train.worker")),
    "deterministic",
    "start_from",
    "dataset",
    "train.precision",
    "train.log_every_steps",
)


@dataclass(kw_only=True)
class Cell:
    """One contender's times at one size. Saved benches hold these fields by name."""

    contender: str
    vary: dict[str, Any]
    work: dict[str, Any] = field(default_factory=dict)
    """See `work_of`."""
    samples: list[pydantic.PositiveFloat] = field(default_factory=list)
    """Seconds for the whole run, start-up left out; one for each turn."""
    projected: bool = True
    saved_in: str | None = None
    """The file that it came from, when it was not measured in turns with the others."""
    error: str | None = None
    out_of_memory: bool = False
    device: dict[str, str] | None = None
    engine: str | None = None
    threads: int | None = None
    data_fingerprint: str | None = None
    steps: pydantic.PositiveInt = 1
    rows: int = 0
    startup_seconds: dict[str, float] = field(default_factory=dict)
    evaluate_seconds: float = 0.0
    peak_bytes: int = 0
    first_loss: float | None = None
    loss: float | None = None
    """After the warm-up steps."""
    speedup: float | None = None
    interval: tuple[float, float] | None = None

    @property
    def is_measured(self) -> bool:
        return bool(self.samples) and not self.error

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the samples lie within this share of the median."""
        middle = self.median_seconds
        return statistics.median(abs(sample - middle) for sample in self.samples) / middle

    @property
    def startup(self) -> float:
        return sum(self.startup_seconds.values())

    def as_json(self) -> dict[str, Any]:
        derived: dict[str, Any] = dict.fromkeys(("median_seconds", "spread", "rows_per_second"))
        if self.is_measured:
            middle = self.median_seconds
            derived = {
                "median_seconds": middle,
                "spread": self.spread,
                "rows_per_second": self.rows / middle,
            }
        return {"contender": self.contender, "vary": self.vary} | derived | asdict(self)


def work_of(experiment: Experiment) -> dict[str, Any]:
    """Returns the settings and the code that two machines must share for their times to compare."""
    code = experiment.snapshot()
    work = leaving_out(flatten(secrets.masked(experiment.document(code.places))), *_NOT_WORK)
    if not work.get("train.drop_last"):
        # A bench that was saved before this key existed has done the same work.
        work.pop("train.drop_last", None)
    work["dataset.name"] = experiment.dataset.name
    texts = []
    for name, text in sorted(code.files.items()):
        if name.endswith((".py", ".txt")):
            # Line endings differ between two clones of one repository.
            texts.append(text.replace(b"\r\n", b"\n"))
    if texts:
        work["code"] = hashlib.sha256(b"\0".join(texts)).hexdigest()[:12]
    return work


def shipped_cards() -> list[str]:
    return sorted(folder.name for folder in _SHIPPED.iterdir() if folder.is_dir())


def read_shipped(card: str, planned: Sequence[Cell]) -> list[Cell]:
    """Returns the cells that ship with gpurun, of this card and of the same work as is planned."""
    paths = sorted((_SHIPPED / card).glob("*.json"))
    shipped = [cell for path in paths for cell in read_saved(path, label=card)]
    found = []
    for wanted in planned:
        found += [replace(cell, vary=wanted.vary) for cell in shipped if cell.work == wanted.work]
    if not found:
        names = ", ".join(path.with_suffix(".toml").name for path in paths)
        raise InputError(f"{card} has not timed this work. It has {names}, as they are shipped.")
    return found


def read_saved(path: Path, label: str) -> list[Cell]:
    """Reads the cells that another machine measured itself, and adds the label to their names."""
    try:
        cells = pydantic.TypeAdapter(list[Cell]).validate_python(files.read_json(path).get("cells"))
    except pydantic.ValidationError:
        writer = spelling.either(shell="`gpurun bench --save`", python="gpurun.bench(save=...)")
        raise InputError(f"{path} is damaged, or was not written by {writer}") from None
    measured_there = [cell for cell in cells if not cell.saved_in]
    for cell in measured_there:
        cell.contender = f"{cell.contender} ({label})"
        cell.saved_in = path.name
    return measured_there


def refuse_other_work(saved: list[Cell], cell: Cell) -> None:
    """Raises if a saved cell of the same size timed other settings, code or data."""
    for other in saved:
        if other.vary != cell.vary:
            continue
        differences = [
            f"{key} is {other.work.get(key)} there and {cell.work.get(key)} here"
            for key in other.work | cell.work
            if other.work.get(key) != cell.work.get(key)
        ]
        known_fingerprints = {other.data_fingerprint, cell.data_fingerprint} - {None}
        if len(known_fingerprints) > 1:
            differences.append("the data differs")
        if differences:
            raise InputError(f"{other.saved_in} timed different work: {'; '.join(differences[:5])}")
