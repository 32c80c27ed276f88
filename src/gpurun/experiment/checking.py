"""Checks tables against Options classes, and collects every problem in the user's words."""

import difflib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, get_args

import pydantic

from gpurun.contract.component import Options
from gpurun.contract.errors import InputError, suggest
from gpurun.experiment import core_parts, settings
from gpurun.experiment.source import Source, Table, check_path

SomeOptions = TypeVar("SomeOptions", bound=Options)

_HOMES = {
    **dict.fromkeys(core_parts.CrossEntropy.model_fields, 'train.loss = {name = "...", ...}'),
    **dict.fromkeys(("lr", "learning_rate", "momentum"), "[optimizer]"),
    **dict.fromkeys(settings.Train.model_fields, "[train]"),
    **dict.fromkeys(settings.Preprocess.model_fields, "[preprocess]"),
    **dict.fromkeys(
        ("seed", "deterministic", "start_from", "trackers", "callbacks"), "the file's first lines"
    ),
}


class Checker:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.problems: list[str] = []

    def add(self, key: str, problem: str) -> None:
        self.problems.append(f"{key}: {problem}")

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(key, str(error))

    def finish(self) -> None:
        if len(self.problems) == 1:
            raise InputError(f"{self.source.label}: {self.problems[0]}")
        if self.problems:
            listed = "".join(f"\n  {problem}" for problem in self.problems)
            raise InputError(f"{self.source.label} has {len(self.problems)} problems:{listed}")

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
        paths = {name: self._absolute(f"{key}.{name}", value) for name, value in options}
        return options.model_copy(update=paths)

    def path(self, key: str, text: str) -> Path:
        with self.at(key):
            check_path(text)
            try:
                return (self.source.folder_of(key) / Path(text).expanduser()).resolve()
            except (OSError, RuntimeError) as error:
                raise InputError(f"{text!r:.80} is not a usable path: {error}") from error
        return Path("?")

    def _absolute(self, key: str, value: Any) -> Any:
        if isinstance(value, Path):
            return self.path(key, str(value))
        if type(value) in (list, tuple):
            return type(value)(self._absolute(key, item) for item in value)
        return value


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
        hint = f". Write [{json.dumps(given, ensure_ascii=False):.60}]."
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
