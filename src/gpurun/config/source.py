"""An experiment as the user wrote it: the TOML text, and the overrides on top."""

import copy
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from gpurun.config import literals, toml_file
from gpurun.config.layers import (
    Layer,
    Origin,
    Table,
    assign,
    is_within,
    keys_in,
    laid_over,
    lookup,
    settings_in,
    stack,
)
from gpurun.contract import spelling
from gpurun.contract.errors import Error, InputError, suggest
from gpurun.usercode.live import MAX_DEPTH, LiveObjects

SHORTHANDS = {
    "device": "device.name",
    "seed": "seed",
    "seeds": "sweep.seeds",
    "folds": "sweep.folds",
    "trials": "sweep.trials",
}
"""The keys that flags and keywords of these names stand for."""
NAME_KEYS = ("experiment", "variant")
"""Under these, a sweep's setting names its source."""
STORED_MARK = "# gpurun format"
_LONGEST_NAME = 200
_EXAMPLE_ASSIGNMENTS = {"--set": "train.epochs=3", "--contenders": "device.name=cpu,cuda"}


@dataclass(frozen=True)
class Flag:
    """A value from the command line, which is text until its key's type is known."""

    shown: str
    """The whole flag, such as `--seed 3`."""
    text: str


@dataclass(frozen=True)
class Override:
    """A value that takes the place of the file's. Stored sweeps hold these fields by name."""

    key: str
    value: Any
    folder: str
    """What a relative path in the value is relative to."""
    flag: str = ""
    """What error messages blame, if not the file."""
    text: str | None = None
    """The value as it was typed."""

    @property
    def settings(self) -> Table:
        return settings_in(self.key, self.value)

    @property
    def turn(self) -> tuple[int, bool]:
        """Sorts a table before its keys, and a component's name before its options."""
        return self.key.count("."), f"{self.key}.name" not in self.settings

    def gives(self, key: str) -> bool:
        """Whether its value has this key, or is the table that the key names."""
        if not is_within(key, self.key):
            return False
        return any(is_within(key, each) or is_within(each, key) for each in self.settings)


@dataclass(frozen=True)
class Source:
    """An unchecked experiment with its overrides. Stored sweeps hold these fields by name."""

    label: str
    """What error messages call it."""
    folder: str
    document: Table
    """The file, laid over those that it extends, and under its variant if one is chosen."""
    overrides: tuple[Override, ...] = ()
    origins: Mapping[str, Origin] = field(default_factory=dict)
    """Of the document's keys that come from another file, or from the variant."""
    variants: Mapping[str, Sequence[Layer]] = field(default_factory=dict)
    """Those to choose from. Each has a layer for each file that mentions it."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The chosen `variant`, and in a sweep of several files the `experiment`."""
    code_copies: Mapping[str, str] = field(default_factory=dict)
    """Folders and files of the user's code, and the copies to read in their place."""
    kept_in: str | None = None
    """The run or the sweep whose copy of the project's modules is imported."""
    notes: Sequence[str] = ()
    """What the run should say about how the file was read."""
    varied: Mapping[str, Table] = field(default_factory=dict)
    """For each key that a flag varies, that `flag`, and the `texts` of its values by their JSON."""
    is_stored: bool = False
    """A run has written it, so it is complete without the model's defaults."""
    is_resumed: bool = False
    """It is that run's own, and will be written back."""
    has_old_rules: bool = False
    """Release 0.2.0 or an earlier one began the run or the sweep, which keeps its splits, its task
    and its order of settings."""
    trained_in: str | None = None
    """The folder of the run that a Python caller's module has its weights from."""
    users_folders: Mapping[str, str] = field(default_factory=dict)
    """For the folder of each file that a plugin ships, the folder from which it was asked for."""
    objects: LiveObjects = field(default_factory=LiveObjects, compare=False)
    """Those that a Python caller gave, whose names stand in the document and the overrides."""

    @property
    def users_folder(self) -> str:
        """The file's folder or, for a file that a plugin ships, where it was asked for."""
        return self.users_folders.get(self.folder, self.folder)

    def as_written(self, value: Any, key: str = "") -> Any:
        """Returns a Python caller's value as a file would have it, and takes in its objects."""
        written = plain(self.objects.with_names(value, key), key)
        return self.with_main_objects(written, key)

    def with_main_objects(self, written: Any, key: str = "") -> Any:
        """Takes in what names like "__main__:Net" stand for, as if the caller had given that."""
        return plain(self.objects.with_main_objects(written, key), key)

    def overridden(self, values: Mapping[str, Any], folder: str | None = None) -> "Source":
        """Returns a copy with more overrides, whose paths are relative to `folder` or to here.

        They are one layer, so no two may give one setting different values.
        """
        folder = folder or str(Path.cwd())
        added = [self._override(key, value, folder) for key, value in values.items()]
        for one, other in itertools.combinations(added, 2):
            given = one.settings
            for key, value in other.settings.items():
                if given.get(key, value) != value:
                    raise clash(one.flag or one.key, other.flag or other.key, key)
        return replace(self, overrides=(*self.overrides, *added))

    def refuse_varying(self, varied: Iterable[tuple[str, str, Iterable[Any]]]) -> None:
        """Refuses a setting that is varied, and also overridden or varied again.

        Each entry is what the option is called, its key, and its values.
        """
        givers = {key: each.flag or each.key for each in self.overrides for key in each.settings}
        for option, key, values in varied:
            shown = f"{option} {key}"
            keys = {inner for value in values for inner in settings_in(key, value)}
            shared = min(keys & givers.keys(), default=None)
            if shared is not None:
                raise clash(givers[shared], shown, shared)
            givers |= dict.fromkeys(keys, shown)

    def _override(self, key: str, value: Any, folder: str) -> Override:
        if isinstance(value, Flag):
            text = plain(value.text, key)
            stand_in = plain(literals.guess(text), key)
            return Override(key, stand_in, folder, flag=value.shown, text=text)
        value = self.as_written(value, key)
        varied = self.varied.get(key)
        if not varied:
            return Override(key, value, folder)
        text = varied["texts"].get(json.dumps(value))
        return Override(key, value, folder, flag=varied["flag"], text=text)

    def with_variant(self, name: str) -> "Source":
        """Returns the source of one of the variants."""
        if name not in self.variants:
            self.refuse_variant(name)
        named = self.document | {"name": f"{self.document['name']}-{name}"[:_LONGEST_NAME]}
        document, origins = stack(named, self.origins, self.variants[name])
        names = {**self.names, "variant": name}
        return replace(self, document=document, origins=origins, variants={}, names=names)

    def refuse_variant(self, name: str) -> NoReturn:
        advice = "It has no [variants.NAME] table."
        if self.variants:
            advice = suggest(name, self.variants)
        raise InputError(f"there is no variant {name!r}. {advice}").at(self.label)

    def as_one_run(self, variant: str | None = None) -> "Source":
        """Returns the source of a single run, with a note on what only a sweep would use."""
        source = self
        if variant is not None:
            source = self.with_variant(variant)
        sweep = spelling.command("sweep")
        notes = list(source.notes)
        if source.variants:
            notes.append(
                f"No variant is used. {spelling.option('variant')} picks one of "
                f"{', '.join(source.variants)}, and {sweep} runs them all."
            )
        if "sweep" in source.merged():
            notes.append(
                f"[sweep] is not used: this is one run. {sweep} tries the table's settings."
            )
        return replace(source, notes=tuple(notes))

    def merged(self) -> Table:
        """Returns a copy of the document with the overrides applied."""
        document = copy.deepcopy(self.document)
        for override in self._in_turn():
            value = copy.deepcopy(override.value)
            if not self.has_old_rules:
                value = laid_over(lookup(document, override.key), value, override.key)
            assign(document, override.key, value)
        return document

    def _in_turn(self) -> Sequence[Override]:
        """Returns the overrides as they are applied, whatever order they were given in."""
        if self.has_old_rules:
            return self.overrides
        return sorted(self.overrides, key=lambda override: override.turn)

    def override_of(self, key: str) -> Override | None:
        """Returns the override that gives the key its value, or None where the file does."""
        around = [each for each in reversed(self._in_turn()) if is_within(key, each.key)]
        for override in around:
            if self.has_old_rules or override.gives(key):
                return override
        if around and lookup(self.document, key) is None:
            return around[0]
        return None

    def folder_of(self, key: str) -> Path:
        """Returns what a relative path at this key is relative to."""
        override = self.override_of(key)
        if override:
            return Path(override.folder)
        return Path(self._written_in(key)["folder"])

    def folder_for_data(self, key: str, path: str) -> Path:
        """Like `folder_of`, but what a plugin does not ship with its file is the user's own.

        So the user can supply a shipped experiment's data, and nothing is written into the plugin.
        """
        folder = self.folder_of(key)
        # Path.exists raises on some text that is no path.
        if str(folder) in self.users_folders and not os.path.exists(folder / path):  # noqa: PTH110
            return Path(self.users_folders[str(folder)])
        return folder

    def _written_in(self, key: str) -> Origin:
        """Returns the file that holds a key, or all of a table. By default it is this one."""
        own = Origin(label=self.label, folder=self.folder, prefix="")
        if not self.origins:
            return own
        origins = [
            self.origins.get(each, own)
            for each in keys_in(self.document)
            if is_within(key, each) or is_within(each, key)
        ]
        if origins and origins.count(origins[0]) == len(origins):
            return origins[0]
        return own

    def origin_of(self, key: str) -> tuple[str, str | None]:
        """Returns the flags or the file that gave the key its value, and the key to name after it.

        That is None where the flag is for this very key, and so names it already.
        """
        varied = self.varied.get(key.removeprefix("sweep."))
        if varied:
            return varied["flag"], None
        override = self.override_of(key)
        if override and override.flag:
            if override.key == key:
                return override.flag, None
            return override.flag, key
        for table in (key, key.rpartition(".")[0]):
            flags = self._flags_in(table)
            if table and flags and lookup(self.document, table) is None:
                return flags, key
        if override:
            # With no flag, it is a choice from [sweep] or a Python caller's.
            return self._written_in(f"sweep.{override.key}")["label"], key
        origin = self._written_in(key)
        place = " with ".join(filter(None, (origin["label"], self._flags_in(key))))
        return place, origin["prefix"] + key

    def blame(self, key: str) -> str:
        """Returns how an error at this key starts: with its flag, or with the file."""
        place, shown_key = self.origin_of(key)
        if shown_key is None:
            return place
        return f"{place}: {shown_key}"

    @contextmanager
    def naming_causes(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.name_the_cause(error)
            raise

    def name_the_cause(self, error: Error) -> None:
        """Makes an error that names this file name the flag or the file that holds its key."""
        if self.label not in error.places:
            return
        places = list(error.places)
        if error.key and places[-1] == self.label:
            places[-1], error.key = self.origin_of(error.key)
        else:
            places[places.index(self.label)] = self._label_with_layers()
        error.places = tuple(places)

    def _label_with_layers(self) -> str:
        """Names the file, those that it extends and the flags, for a fault with no key."""
        files = dict.fromkeys(origin["label"] for origin in self.origins.values())
        files.pop(self.label, None)
        others = ", ".join(filter(None, (*files, self._flags_in(""))))
        return " with ".join(filter(None, (self.label, others)))

    def overridden_in_variant(self) -> list[str]:
        """Returns the variant's keys that [sweep] or a flag overrides."""
        own_keys = [key for key, origin in self.origins.items() if origin["prefix"]]
        return [key for key in own_keys if self.override_of(key)]

    def _flags_in(self, table: str) -> str:
        inside = (each for each in self.overrides if not table or is_within(each.key, table))
        return " ".join(each.flag for each in inside if each.flag)


def plain(value: Any, key: str = "", depth: int = 0) -> Any:
    """Returns the value in types that both TOML and strict JSON can hold."""
    if depth > MAX_DEPTH:
        raise InputError(f"nested more than {MAX_DEPTH} deep", key=key[:60])
    if isinstance(value, Mapping):
        table = {}
        for name, item in value.items():
            if item is not None:
                checked_name = plain(str(name), key)
                table[checked_name] = plain(item, f"{key}.{name}".lstrip("."), depth + 1)
        return table
    if isinstance(value, list | tuple):
        return [plain(item, key, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist(), key, depth + 1)
    if isinstance(value, str):
        if re.search("[\0\ud800-\udfff]", value):
            raise InputError(f"{value!r:.60} is not valid text", key=key)
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InputError(f"{value!s:.60} is not text, a finite number, a list or a table", key=key)


def absolute(text: str, folder: Path) -> Path:
    """Resolves a path that the user wrote, which may be relative to the folder or start with ~."""
    # TOML reads "C:\temp\new" without complaint, as a tab and a line break.
    if re.search("[\x00-\x1f]", text):
        raise InputError(f"{text!r} holds a control character. {toml_file.PATH_HINT}")
    try:
        return (folder / Path(text).expanduser()).resolve()
    except (OSError, RuntimeError) as error:
        raise InputError(f"{text!r:.80} is not a usable path: {error}") from error


def clash(one: str, other: str, key: str) -> InputError:
    return InputError(f"{one} and {other} both set {key}. Give only one of them.")


def split_assignment(text: str, flag: str) -> tuple[str, str]:
    """Splits a flag's KEY=VALUE."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        example = _EXAMPLE_ASSIGNMENTS.get(flag, "model.hidden=64,256")
        raise InputError(f"{flag} takes KEY=VALUE, such as {example}, not {text!r}")
    return key.strip(), value.strip()


def parse_settings(assignments: Iterable[str]) -> Table:
    """Reads each KEY=VALUE as TOML, for where no experiment says what type a key has."""
    pairs = (split_assignment(text, "--set") for text in assignments)
    return {key: literals.parse_value(value) for key, value in pairs}


def name_without_variant(name: str, variant: str | None) -> str:
    """Returns an experiment's name as it was before `Source.with_variant` added the variant's."""
    if variant is None:
        return name
    return name.removesuffix(f"-{variant}")
