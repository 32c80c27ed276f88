"""Checks tables against Options classes, and collects every problem in the user's words."""

import dataclasses
import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, get_args

import pydantic

from gpurun.components import core_parts
from gpurun.config import settings
from gpurun.config.source import Source, Table, absolute
from gpurun.contract.component import Options
from gpurun.contract.errors import InputError, suggest

SomeOptions = TypeVar("SomeOptions", bound=Options)

_HOMES = {
    **dict.fromkeys(core_parts.CrossEntropy.model_fields, 'train.loss = {name = "...", ...}'),
    **dict.fromkeys(("lr", "learning_rate", "momentum"), "[optimizer]"),
    **dict.fromkeys((*settings.Train.model_fields, "step_function", "sampler"), "[train]"),
    "warmup_steps": '[scheduler], whose name may be "constant"',
    **dict.fromkeys(settings.Preprocess.model_fields, "[preprocess]"),
    **dict.fromkeys(
        ("seed", "deterministic", "start_from", "trackers", "callbacks"), "the file's first lines"
    ),
}


class Checker:
    def __init__(self, source: Source, misread: Mapping[str, str] | None = None) -> None:
        """`misread` says, by key, why a flag's text is not of the key's type."""
        self.source, self._misread = source, misread or {}
        self._found: dict[tuple[str, str], None] = {}

    @property
    def problems(self) -> list[str]:
        return [f"{key}: {problem}" for key, problem in self._found]

    def add(self, key: str, problem: str) -> None:
        if (override := self.source.override_of(key)) and override.key in self._misread:
            key, problem = override.key, self._misread[override.key]
        self._found[key, problem] = None

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(key, str(error))

    def finish(self) -> None:
        label = self.source.label
        lines = [f"{self.source.blame(key)}: {problem}" for key, problem in self._found]
        if len(lines) == 1:
            raise InputError(lines[0])
        if lines and all(line.startswith(f"{label}: ") for line in lines):
            raise InputError("\n  ".join([f"{label} has {len(lines)} problems:", *self.problems]))
        if lines:
            raise InputError("\n  ".join([f"there are {len(lines)} problems:", *lines]))

    def table(self, key: str, value: Any) -> Table:
        if isinstance(value, dict):
            return dict(value)
        self.add(key, f"should be a table, such as [{key}], not {value!r:.60}")
        return {}

    def options(
        self, key: str, kind: type[SomeOptions], table: Table, siblings: Iterable[str] = ()
    ) -> SomeOptions | None:
        """`siblings` are keys of the same table that are checked elsewhere."""
        try:
            # JSON mode is strict about numbers and text, yet takes a list for a tuple.
            options = kind.model_validate_json(json.dumps(table), strict=True)
        except pydantic.ValidationError as error:
            for detail in error.errors():
                place = ".".join(filter(None, (key, *map(str, detail["loc"]))))
                self.add(place, _describe(detail, kind, siblings))
            return None
        located: SomeOptions = self._absolute(key, options)
        return located

    def path(self, key: str, text: str) -> Path:
        with self.at(key):
            return absolute(text, self.source.folder_of(key))
        return Path("?")

    def _absolute(self, key: str, value: Any) -> Any:
        """With every path in it made absolute, however deep."""

        def inner(name: object, item: Any) -> Any:
            return self._absolute(f"{key}.{name}", item)

        if isinstance(value, Path):
            return self.path(key, str(value))
        if isinstance(value, pydantic.BaseModel):
            keys = keys_of(type(value))
            return value.model_copy(update={n: inner(keys.get(n, n), item) for n, item in value})
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [each.name for each in dataclasses.fields(value) if each.init]
            return dataclasses.replace(value, **{n: inner(n, getattr(value, n)) for n in names})
        if type(value) is dict:
            return {inner(name, name): inner(name, item) for name, item in value.items()}
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(self._absolute(key, item) for item in value)
        return value


def keys_of(kind: type[pydantic.BaseModel]) -> dict[str, str]:
    """Each field's key in the file."""
    return {name: field.alias or name for name, field in kind.model_fields.items()}


def _describe(detail: Any, kind: type[Options], siblings: Iterable[str]) -> str:
    given, message = detail["input"], detail["msg"]
    if detail["type"] == "extra_forbidden":
        *parents, wrong = detail["loc"]
        known = [*_nested(kind, parents).model_fields, *(() if parents else siblings)]
        if wrong in _HOMES:
            return f"unknown key here. It belongs in {_HOMES[wrong]}."
        if kind is settings.Top and not difflib.get_close_matches(wrong, known):
            return f"unknown key. A model's option is written model.{wrong}, or under [model]."
        return f"unknown key. {suggest(wrong, known) if known else 'There are no options.'}"
    if detail["type"] == "missing":
        return "is required"
    if detail["type"] in ("value_error", "assertion_error"):
        return str(message.partition(", ")[2])
    message = message.removeprefix("Input ").replace("an object", "a table")
    hint = ""
    if detail["type"] == "string_type" and isinstance(given, int | float):
        hint = ". Put it in quotes."
    elif detail["type"] in ("list_type", "tuple_type"):
        is_one_item = not isinstance(given, str) or not re.search(r"^\W*\d|[,\[]", given)
        listed = f"[{json.dumps(given, ensure_ascii=False):.60}]"
        hint = (
            f". Write {listed if is_one_item else 'a list in brackets, with no quotes around it'}."
        )
    return (
        f"{message[0].lower()}{message[1:]}, not {json.dumps(given, ensure_ascii=False):.60}{hint}"
    )


def _nested(kind: type[Options], parents: list[Any]) -> type[Options]:
    for parent in parents:
        if field := kind.model_fields.get(parent):
            for inner in (field.annotation, *get_args(field.annotation)):
                if isinstance(inner, type) and issubclass(inner, Options):
                    kind = inner
    return kind
