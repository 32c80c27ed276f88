"""What a run or a sweep stores as JSON. A field with a default is left out while it has it."""

from pathlib import Path
from typing import Annotated, Any, Self

import pydantic

from gpurun.contract import secrets
from gpurun.store import files, migrations

Json = dict[str, Any]
Metrics = dict[str, float | None]
STATUSES = ("running", "finished", "interrupted", "failed")
ENDED = ("finished", "pruned", "failed")
"""The statuses of a trial that its sweep is done with."""
_NO_PLUGINS = ("python", "torch", "gpurun", "gpurun-torch")
# The fields with settings or messages.
_MAY_HOLD_SECRETS = (
    *("experiment", "given", "command", "tags", "note", "notes", "remarks", "error", "stopped_by"),
    *("plan", "origin", "trials", "groups", "best", "verdict", "witnesses", "first_answers"),
)
Whole = Annotated[int, pydantic.Field(gt=-(2**63), lt=2**63)]


class Record(pydantic.BaseModel):
    """Stored JSON with strict types. Fields that this release does not know are kept."""

    model_config = pydantic.ConfigDict(
        strict=True, extra="allow", allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def checked(cls, value: Json, path: Path) -> Self:
        """Validates what was read from a file, and blames that file for a fault."""
        try:
            return cls.model_validate(value)
        except pydantic.ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise files.damaged(path, f"{key} is missing or of the wrong kind") from None

    def as_json(self) -> Json:
        return self.model_dump(exclude_defaults=True)


class UsedDevice(Record):
    backend: str
    id: str
    name: str


class Total(Record):
    """The seconds that something took in all."""

    total: float


class Seconds(Total):
    """The seconds that a run took, in all and in each phase."""

    setup: float
    train: float
    evaluate: float


class MemoryUse(Record):
    allocated_bytes: Whole
    peak_bytes: Whole


class DataIdentity(Record):
    """The data's fingerprint, and the number of rows in each split."""

    fingerprint: str
    rows: dict[str, Whole]
    undivided: str | None = None
    """A fingerprint that is the same for every seed's split, where the data has one."""


class Prediction(Record):
    """A row of the truth table that a run on a tiny data set keeps."""

    input: Any
    target: Any
    prediction: Any


class Git(Record):
    commit: str
    dirty: bool


class Hashing(Record):
    """How Python hashed strings in a run."""

    seed: str | None
    """PYTHONHASHSEED, if it was set."""
    sample: str
    """The hash of a fixed string."""
    matters: bool
    """The user's code makes a set, or calls `hash`."""


class RunProgress(Record):
    """Where a running run is, and how fast it goes."""

    total_steps: Whole
    epoch: Whole
    """The one that is under way, from 1."""
    total_epochs: Whole
    """0 for a run by steps."""
    loss: float | None
    """That of the latest step."""
    steps_per_second: float | None
    seconds_left: float | None


class FolderRecord(Record):
    """What runs and sweeps have in common."""

    format: int
    id: str
    name: str
    path: str
    status: str
    created: str
    metrics: Metrics
    notes: list[str]
    moved_from: list[str] = []
    """Where the folder has been. The paths in its settings may have moved along."""
    given: Json | None = None
    """Only of one that can be asked for again: the settings that its first command gave."""
    tags: list[str] = []
    note: str | None = None
    """The user's own words. `notes` are gpurun's."""

    def without_secrets(self) -> Json:
        """Returns the record as it is written, printed or sent."""
        record = self.as_json()
        free = {name: value for name, value in record.items() if name in _MAY_HOLD_SECRETS}
        record.update(secrets.masked(free))
        return record


class RunRecord(FolderRecord):
    """run.json. docs/reference/runs.md explains the fields."""

    experiment: Json
    device: UsedDevice
    engine: str
    threads: Whole
    ranks: Whole
    epochs: Whole
    steps: Whole
    seconds: Seconds
    memory: MemoryUse
    weights_sha256: str | None
    parameters: Whole
    data: DataIdentity
    versions: dict[str, str]
    hardware: Json
    components: dict[str, list[str]] | None = None
    """By kind, the full names of the installed components that the run uses."""
    code_sha256: str | None = None
    hashing: Hashing | None = None
    """Only of a run with the user's code."""
    command: list[str] | None = None
    git: Git | None = None
    predictions: list[Prediction] | None = None
    baseline: Metrics | None = None
    """For a table: the metrics of always answering the commonest class, or the mean."""
    profile: dict[str, float] | None = None
    error: str | None = None
    stopped_by: str | None = None
    best_epoch: Whole | None = None
    best_step: Whole | None = None
    """Only of a run by steps."""
    remarks: list[str] | None = None
    """Those of the notes that call for nothing, such as why the engine is eager."""
    first_weights_sha256: str | None = None
    """Only of a sweep's trial without start_from."""
    start_from_sha256: str | None = None
    """Of the weights that start_from gave it."""
    variant: str | None = None
    """The name of the file's variant that it runs."""
    progress: RunProgress | None = None
    """Only of a running run that is read to be shown. It is never in the file."""
    saved_steps: Whole | None = None
    """Likewise, of a killed run that got beyond its latest save: where a resume starts."""

    @property
    def outcome(self) -> str:
        """Its status as a sweep counts it, which may be "pruned"."""
        if self.stopped_by == "pruning":
            return "pruned"
        return self.status

    @property
    def plugins(self) -> list[str]:
        """The distributions of its plugins. A run without `components` has no other versions."""
        names = list(self.versions)
        if self.components:
            full_names = [name for names in self.components.values() for name in names]
            names = [name.partition("/")[0] for name in full_names]
        return [name for name in dict.fromkeys(names) if name not in _NO_PLUGINS]


def is_by_steps(experiment: Json) -> bool:
    """Tells whether a stored experiment counts its length or its evaluations in steps."""
    train = experiment.get("train")
    return isinstance(train, dict) and ("steps" in train or "evaluate_every_steps" in train)


class HistoryLine(Record):
    """A line of metrics.jsonl."""

    format: int
    step: Whole
    epoch: Whole
    metrics: Metrics


class Trial(Record):
    """One run of a sweep, as sweep.json lists it."""

    id: str
    settings: Json
    seed: int
    status: str
    metrics: Metrics
    metric: str | None = None
    """The one that it is listed by, where that is not the sweep's."""
    fold: int | None = None
    """From 1."""
    engine: str | None = None
    error: str | None = None
    fingerprint: str | None = None
    """Of its data."""
    first_weights_sha256: str | None = None
    steps: Whole | None = None
    progress: RunProgress | None = None
    """This and `steps` are only of a running trial that is read to be shown."""

    def update_from(self, run: RunRecord) -> None:
        self.status = run.outcome
        self.metrics = run.metrics
        self.engine = run.engine
        self.error = run.error
        self.fingerprint = run.data.fingerprint
        self.first_weights_sha256 = run.first_weights_sha256


class DataSignature(Record):
    """What a setting's data was with one seed. Loading that again shows whether it has changed."""

    settings: Json
    seed: int
    fingerprint: str | None
    """None for data that differs each time it is loaded."""
    steady_fingerprint: str | None = None
    """Then, for a Dataset, of what stays the same."""
    start_from_sha256: str | None = None
    threads: Whole | None = None
    """The last bits of data that torch computes depend on them."""

    @property
    def identity(self) -> str | None:
        """Returns the fingerprint to compare, or None if nothing of the data can be checked."""
        return self.fingerprint or self.steady_fingerprint


class Group(Record):
    """One setting's trials."""

    settings: Json
    n: Whole
    failed: Whole
    pruned: Whole
    mean: float | None
    interval: Annotated[list[float], pydantic.Field(min_length=2, max_length=2)] | None
    values: list[float]
    run: str | None
    """The best of them."""
    metric: str | None = None
    """That of its values, where it is not the sweep's."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fill_in_run(cls, stored: Any) -> Any:
        if isinstance(stored, dict):
            return {"run": None} | stored
        return stored


class SweepRecord(FolderRecord):
    """sweep.json. docs/reference/sweeps.md explains the fields."""

    kind: str
    metric: str
    direction: str
    seconds: Total
    trials: list[Trial]
    groups: list[Group]
    best: Group | None
    ahead: bool | None
    verdict: str
    plan: Json
    stacked: list[int]
    origin: Json
    is_ranked: bool = True
    """False where the settings differ in their data or metric. `groups` is then in their order."""
    witnesses: list[DataSignature] = []
    ranks_on_trained_rows: bool = False
    shares_split: bool = False
    hash_seed: str | None = None
    """That of its workers."""
    first_answers: list[Json] = []
    """Of the untrained models that a Python caller's objects make, each with its `settings`."""

    @property
    def has_folds(self) -> bool:
        return any(trial.fold for trial in self.trials)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fill_in_optional_fields(cls, stored: Json) -> Json:
        """Supplies the fields that a sweep can be shown without."""
        optional: Json = {"best": None, "ahead": None, "plan": {}, "stacked": [], "origin": {}}
        return optional | migrations.upgrade_sweep(stored) | {"kind": "sweep"}


RunOrSweep = RunRecord | SweepRecord
