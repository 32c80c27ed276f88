"""Checks tables against Options classes, and collects every problem in the user's words."""

import dataclasses
import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, get_args

import pydantic

from gpurun.components import core_parts
from gpurun.config import settings
from gpurun.config.layers import Table
from gpurun.config.source import Source, absolute
from gpurun.contract.component import Options
from gpurun.contract.errors import InputError, suggest

SomeOptions = TypeVar("SomeOptions", bound=Options)

# Where each key belongs that is often written in the wrong table.
_RIGHT_PLACES = {
    **dict.fromkeys(core_parts.CrossEntropy.model_fields, 'train.loss = {name = "...", ...}'),
    **dict.fromkeys(("lr", "learning_rate", "momentum"), "[optimizer]"),
    **dict.fromkeys((*settings.Train.model_fields, "step_function", "sampler"), "[train]"),
    **dict.fromkeys(("extends", "variants"), "a file, outside its tables and variants"),
    "warmup_steps": '[scheduler], whose name may be "constant"',
    **dict.fromkeys(settings.Preprocess.model_fields, "[preprocess]"),
    **dict.fromkeys(
        ("seed", "deterministic", "start_from", "trackers", "callbacks", "tags", "note"),
        "the file's first lines",
    ),
}


class Checker:
    """Collects the problems of one source by key, so that `finish` reports them all at once."""

    def __init__(self, source: Source, misread: Mapping[str, str] | None = None) -> None:
        """Starts with no problems.

        `misread` says, by key, why a flag's text is not of the key's type.
        """
        self.source = source
        self._misread = misread or {}
        self._problems: list[tuple[str, str]] = []

    @property
    def problems(self) -> list[str]:
        return [f"{key}: {problem}" for key, problem in self._problems]

    def add(self, key: str, problem: str) -> None:
        """Records a problem. If the key's flag could not be read, that is the problem."""
        override = self.source.override_of(key)
        if override and override.key in self._misread:
            key = override.key
            problem = self._misread[key]
        if (key, problem) not in self._problems:
            self._problems.append((key, problem))

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Records an InputError of the block as a problem at this key."""
        try:
            yield
        except InputError as error:
            self.add(key, str(error))

    def finish(self) -> None:
        """Raises one InputError for all the problems, if there are any."""
        if not self._problems:
            return
        errors = [self._as_error(key, problem) for key, problem in self._problems]
        if len(errors) == 1:
            raise errors[0]
        label = self.source.label
        if all(error.places == (label,) for error in errors):
            lines = [f"{label} has {len(errors)} problems:"]
            lines += [str(error).removeprefix(f"{label}: ") for error in errors]
        else:
            lines = [f"there are {len(errors)} problems:", *map(str, errors)]
        raise InputError("\n  ".join(lines))

    def _as_error(self, key: str, problem: str) -> InputError:
        place, shown_key = self.source.origin_of(key)
        return InputError(problem, key=shown_key).at(place)

    def table(self, key: str, value: Any) -> Table:
        """Returns a copy of the value, which must be a table."""
        if isinstance(value, dict):
            return dict(value)
        self.add(key, f"should be a table, such as [{key}], not {value!r:.60}")
        return {}

    def options(
        self, key: str, kind: type[SomeOptions], table: Table, siblings: Iterable[str] = ()
    ) -> SomeOptions | None:
        """Validates a table, and makes its paths absolute. Returns None if it has problems.

        `siblings` are keys of the same table that are checked elsewhere.
        """
        try:
            # JSON mode is strict about numbers and text, yet takes a list for a tuple.
            options = kind.model_validate_json(json.dumps(table), strict=True)
        except pydantic.ValidationError as error:
            for detail in error.errors():
                names = [key, *map(str, detail["loc"])]
                self.add(".".join(filter(None, names)), _describe(detail, kind, siblings))
            return None
        checked: SomeOptions = self._with_absolute_paths(key, options)
        return checked

    def path(self, key: str, text: str) -> Path:
        """Returns the absolute path, or a stand-in if it has a problem."""
        with self.at(key):
            return absolute(text, self.source.folder_for_data(key, text))
        return Path("?")

    def _with_absolute_paths(self, key: str, value: Any) -> Any:
        """Returns the value with every path in it made absolute, however deep."""

        def inner(name: object, item: Any) -> Any:
            return self._with_absolute_paths(f"{key}.{name}", item)

        if isinstance(value, Path):
            return self.path(key, str(value))
        if isinstance(value, pydantic.BaseModel):
            keys = keys_of(type(value))
            fields = {name: inner(keys.get(name, name), item) for name, item in value}
            # Only those that change, since the others must not count as given.
            changed = {name: fields[name] for name, item in value if fields[name] != item}
            return value.model_copy(update=changed)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [each.name for each in dataclasses.fields(value) if each.init]
            fields = {name: inner(name, getattr(value, name)) for name in names}
            return dataclasses.replace(value, **fields)
        if type(value) is dict:
            return {inner(name, name): inner(name, item) for name, item in value.items()}
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(self._with_absolute_paths(key, item) for item in value)
        return value


def keys_of(kind: type[pydantic.BaseModel]) -> dict[str, str]:
    """Returns each field's key in the file, by the field's name."""
    return {name: field.alias or name for name, field in kind.model_fields.items()}


def _describe(detail: Any, kind: type[Options], siblings: Iterable[str]) -> str:
    """Words one of pydantic's errors in the terms of an experiment file."""
    error_type = detail["type"]
    message: str = detail["msg"]
    if error_type == "extra_forbidden":
        return _describe_unknown_key(detail["loc"], kind, siblings)
    if error_type == "missing":
        return "is required"
    if error_type in ("value_error", "assertion_error"):
        return message.partition(", ")[2]
    message = message.removeprefix("Input ").replace("an object", "a table")
    given = detail["input"]
    problem = f"{message[0].lower()}{message[1:]}, not {_shown(given)}"
    if error_type == "string_type" and isinstance(given, int | float):
        return f"{problem}. Put it in quotes."
    if error_type not in ("list_type", "tuple_type"):
        return problem
    is_quoted_list = isinstance(given, str) and re.search(r"^\W*\d|[,\[]", given)
    if is_quoted_list:
        return f"{problem}. Write a list in brackets, with no quotes around it."
    return f"{problem}. Write [{_shown(given)}]."


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:60]


def _describe_unknown_key(path: Sequence[Any], kind: type[Options], siblings: Iterable[str]) -> str:
    *parents, wrong = path
    if wrong in _RIGHT_PLACES:
        return f"unknown key here. It belongs in {_RIGHT_PLACES[wrong]}."
    if "." in wrong:
        return "unknown key. Write it without the quotes."
    known = list(_nested_options(kind, parents).model_fields)
    if not parents:
        known += siblings
    if kind is settings.Top and not difflib.get_close_matches(wrong, known):
        return f"unknown key. A model's option is written model.{wrong}, or under [model]."
    if not known:
        return "unknown key. There are no options."
    return f"unknown key. {suggest(wrong, known)}"


def _nested_options(kind: type[Options], parents: list[Any]) -> type[Options]:
    """Returns the class of the inner table that these keys lead to."""
    for parent in parents:
        field = kind.model_fields.get(parent)
        if not field:
            continue
        for inner in (field.annotation, *get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, Options):
                kind = inner
    return kind
