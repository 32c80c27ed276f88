"""An experiment as the user wrote it: the TOML text, and the overrides on top."""

import copy
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpurun.config import literals, toml_file
from gpurun.contract.errors import InputError
from gpurun.usercode.live import MAX_DEPTH, LiveObjects

Table = dict[str, Any]

STORED_MARK = "# gpurun format"
# `model = "mlp"` is short for a table with that name.
_NAMED_TABLES = (
    *("model", "dataset", "device", "optimizer", "scheduler"),
    *("loss", "objective", "step_function", "sampler"),
)


@dataclass(frozen=True)
class Flag:
    """A value from the command line, which is text until its key's type is known."""

    shown: str
    """The whole flag, such as `--seed 3`."""
    text: str


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    folder: str
    """What a relative path in the value is relative to."""
    flag: str = ""
    """What error messages blame, if not the file."""
    text: str | None = None
    """The value as it was typed."""


@dataclass(frozen=True)
class Source:
    label: str
    """What error messages call it."""
    folder: str
    document: Table
    overrides: tuple[Override, ...] = ()
    code_copies: Mapping[str, str] = field(default_factory=dict)
    """Folders of the user's code, and the copies to read in their place."""
    notes: Sequence[str] = ()
    """What the run should say about how the file was read."""
    varied: Mapping[str, Table] = field(default_factory=dict)
    """For each key that a flag varies, that `flag`, and the `texts` of its values by their JSON."""
    is_stored: bool = False
    """A run has written it, so it is complete without the model's defaults."""
    objects: LiveObjects = field(default_factory=LiveObjects, compare=False)
    """Those that a Python caller gave, whose names stand in the document and the overrides."""

    def as_written(self, value: Any, key: str = "") -> Any:
        """A Python caller's value, as a file would have it."""
        return plain(self.objects.with_names(value, key), key)

    def overridden(self, values: Mapping[str, Any], folder: str | None = None) -> "Source":
        folder = folder or str(Path.cwd())
        added = (self._override(key, value, folder) for key, value in values.items())
        return replace(self, overrides=(*self.overrides, *added))

    def _override(self, key: str, value: Any, folder: str) -> Override:
        if isinstance(value, Flag):
            text = plain(value.text, key)
            return Override(key, plain(literals.guess(text), key), folder, value.shown, text)
        value = self.as_written(value, key)
        if varied := self.varied.get(key):
            return Override(
                key, value, folder, varied["flag"], varied["texts"].get(json.dumps(value))
            )
        return Override(key, value, folder)

    def as_one_run(self) -> "Source":
        if "sweep" not in self.merged():
            return self
        note = "[sweep] is not used: this is one run. `gpurun sweep` tries the table's settings."
        return replace(self, notes=(*self.notes, note))

    def merged(self) -> Table:
        document = copy.deepcopy(self.document)
        for override in self.overrides:
            _assign(document, override.key, copy.deepcopy(override.value))
        return document

    def override_of(self, key: str) -> Override | None:
        """None where the key's value is the file's."""
        return next((each for each in reversed(self.overrides) if is_within(key, each.key)), None)

    def folder_of(self, key: str) -> Path:
        return Path((self.override_of(key) or self).folder)

    def blame(self, key: str) -> str:
        """How an error at this key starts: with the flag that gave the value, or with the file."""
        override = self.override_of(key)
        if varied := self.varied.get(key.removeprefix("sweep.")):
            return str(varied["flag"])
        if override and override.flag:
            return override.flag if override.key == key else f"{override.flag}: {key}"
        for table in (key, key.rpartition(".")[0]):
            if table and lookup(self.document, table) is None and self._flags_in(table):
                return f"{self._flags_in(table)}: {key}"
        return f"{self.label_with_flags(key)}: {key}"

    def label_with_flags(self, table: str = "") -> str:
        """For a fault that may be the file's or that of a flag in this table."""
        return " with ".join(filter(None, (self.label, self._flags_in(table))))

    def _flags_in(self, table: str) -> str:
        inside = (each for each in self.overrides if not table or is_within(each.key, table))
        return " ".join(each.flag for each in inside if each.flag)


def is_within(key: str, table: str) -> bool:
    return f"{key}.".startswith(f"{table}.")


def lookup(document: Table, key: str) -> Any:
    """The value at a dotted key, or None."""
    found: Any = document
    for name in key.split("."):
        found = found.get(name) if isinstance(found, dict) else None
    return found


def open_source(experiment: str | os.PathLike[str] | Mapping[str, Any]) -> Source:
    if isinstance(experiment, Mapping):
        source = Source("experiment", str(Path.cwd()), {})
        return replace(source, document={"name": "experiment", **source.as_written(experiment)})
    if not isinstance(experiment, str | os.PathLike):
        raise InputError(
            f"the experiment is a {type(experiment).__name__}. Give a file's name, or a dict such "
            'as {"model": net, "dataset": (x, y), "train": {}}.'
        )
    path = Path(experiment)
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".py", ".ipynb"):
        raise InputError(
            f"{path}: give an experiment file, which names this one. "
            "`gpurun new experiment NAME` writes one to start from."
        )
    text, encoding = toml_file.read_text(path)
    notes = () if encoding == "utf_8" else (f"{path.name} is not UTF-8: read as {encoding}.",)
    parsed = toml_file.parse(text, path, notes)
    try:
        document = {"name": path.stem, **plain(parsed)}
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    is_stored = text.startswith(STORED_MARK)
    return Source(
        str(path), str(path.absolute().parent), document, notes=notes, is_stored=is_stored
    )


def plain(value: Any, key: str = "", depth: int = 0) -> Any:
    """The value in types that both TOML and strict JSON can hold."""
    if depth > MAX_DEPTH:
        raise InputError(f"{key:.60}: nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {
            plain(str(name), key): plain(item, f"{key}.{name}".lstrip("."), depth + 1)
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list | tuple):
        return [plain(item, key, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist(), key, depth + 1)
    if isinstance(value, str):
        if re.search("[\0\ud800-\udfff]", value):
            raise InputError(f"{key}: {value!r:.60} is not valid text")
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InputError(f"{key}: {value!s:.60} is not text, a finite number, a list or a table")


def absolute(text: str, folder: Path) -> Path:
    # TOML reads "C:\temp\new" without complaint, as a tab and a line break.
    if re.search("[\x00-\x1f]", text):
        raise InputError(f"{text!r} holds a control character. {toml_file.PATH_HINT}")
    try:
        return (folder / Path(text).expanduser()).resolve()
    except (OSError, RuntimeError) as error:
        raise InputError(f"{text!r:.80} is not a usable path: {error}") from error


def _assign(document: Table, key: str, value: Any) -> None:
    *parents, last = parts = key.split(".")
    if not all(parts) or len(parts) > MAX_DEPTH:
        raise InputError(f"{key!r:.60} is not a key. Write one like train.epochs")
    table = document
    for parent in parents:
        inner = table.setdefault(parent, {})
        if isinstance(inner, str) and (parent in _NAMED_TABLES or parts[0] == "optimizers"):
            inner = table[parent] = {"name": inner}
        if isinstance(inner, bool) and parent == "normalize":
            inner = table[parent] = {}
        if not isinstance(inner, dict):
            raise InputError(f"cannot set {key}: {parent} is not a table")
        table = inner
    table[last] = value


def split_assignment(text: str, flag: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        example = {"--set": "train.epochs=3", "--contenders": "device.name=cpu,cuda"}
        such_as = example.get(flag, "model.hidden=64,256")
        raise InputError(f"{flag} takes KEY=VALUE, such as {such_as}, not {text!r}")
    return key.strip(), value.strip()


def parse_settings(assignments: Iterable[str]) -> Table:
    """By their look, for where no experiment says what type a key has."""
    pairs = (split_assignment(text, "--set") for text in assignments)
    return {key: literals.parse_value(value) for key, value in pairs}


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """Nested tables as dotted keys."""
    flat: Table = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
