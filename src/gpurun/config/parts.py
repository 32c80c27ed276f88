"""A part of an experiment: a component with its options. The user's code is wrapped as one."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from gpurun.components.registry import Entry, Registry
from gpurun.config.arguments import FlagArgument
from gpurun.config.source import Table
from gpurun.contract.component import Component, Options, load_callable, takes_context
from gpurun.contract.data import Context
from gpurun.contract.errors import InputError, suggest
from gpurun.usercode.live import LiveObjects, is_live
from gpurun.usercode.loader import Loader


def dump(options: Options) -> Table:
    return options.model_dump(mode="json", exclude_none=True, by_alias=True)


def is_code(name: str) -> bool:
    return ":" in name or name.endswith(".py")


@dataclass(frozen=True)
class Code:
    """A name with a colon, such as `net.py:Net` or `torch.optim:Adadelta`, and its arguments."""

    key: str
    place: Path | str
    """A file, or an importable module."""
    attribute: str
    arguments: Table
    loader: Loader = field(compare=False)
    from_flags: tuple[FlagArgument, ...] = field(default=(), compare=False)
    if_taken: tuple[str, ...] = field(default=(), compare=False)
    """Arguments that were written for another component, and are dropped unless it has them."""

    @property
    def name(self) -> str:
        place = self.place
        return f"{place.name if isinstance(place, Path) else place}:{self.attribute}"

    @property
    def is_live(self) -> bool:
        """It is an object that a Python caller gives, not one that is imported."""
        return isinstance(self.place, str) and (
            is_live(self.name) or self.name in self.loader.objects
        )

    def module(self) -> ModuleType:
        if self.is_live:
            return ModuleType("live")
        try:
            return self.loader.module(self.place)
        except ModuleNotFoundError as error:
            if isinstance(self.place, Path):
                raise
            raise InputError(
                f"{self.key}: there is no module {error.name!r}. Install it, or to name a file "
                f"write {self.place}.py:{self.attribute}"
            ) from error

    def load(self) -> Any:
        if self.is_live:
            return self.loader.objects.get(self.name, self.key)
        found: Any = self.module()
        for name in self.attribute.split("."):
            if not hasattr(found, name):
                public = [other for other in dir(found) if not other.startswith("_")]
                raise InputError(
                    f"{self.key}: {self.place} has no {name!r}. {suggest(name, public)}"
                )
            found = getattr(found, name)
        return found

    def refuse_arguments(self) -> None:
        if self.arguments:
            raise InputError(f"{self.key}: {self.name} is already made, so it takes no options")

    def keywords(self, positional: int = 0, **offered: Any) -> dict[str, Any]:
        """The arguments, checked against the signature, plus what of `offered` it asks for."""
        if not callable(target := self.load()):
            raise InputError(
                f"{self.key}: {self.name} is {target!r:.60}, not a class or a function"
            )
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):
            self._settle({})
            return self._given()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._settle({parameter.name: parameter for parameter in named})
        defaults = {parameter.name: parameter.default for parameter in named[positional:]}
        arguments = {name: offered[name] for name in offered if name in defaults} | self._given()
        problems = [
            f"{self.key}.{name}: is required by {self.name}"
            for name, default in defaults.items()
            if default is inspect.Parameter.empty and name not in arguments
        ]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            problems += [
                f"{self.key}.{name}: {self.name} takes no such argument. {suggest(name, defaults)}"
                for name in arguments
                if name not in defaults
            ]
        if problems:
            raise InputError("\n".join(problems))
        return arguments

    def _given(self) -> dict[str, Any]:
        given: dict[str, Any] = self.loader.objects.with_objects(self.arguments, self.key)
        return given

    def _settle(self, parameters: Mapping[str, inspect.Parameter]) -> None:
        """In place, so that the run stores the values that the code was given."""
        for name in set(self.if_taken) - parameters.keys():
            self.arguments.pop(name, None)
        for given in self.from_flags:
            try:
                self.arguments[given.name] = given.value(parameters.get(given.name))
            except InputError as error:
                raise InputError(f"{self.key}.{given.name}: {error}") from None


@dataclass(frozen=True)
class Part:
    name: str
    """As it was written."""
    entry: Entry
    options: Options | Code
    objects: LiveObjects | None = field(default=None, compare=False)
    """Where some of a component's options name objects, such as a DataFrame."""

    @classmethod
    def with_defaults(cls, registry: Registry, kind: str, name: str) -> "Part":
        entry = registry.find(kind, name)
        return cls(name, entry, entry.component.options())

    @classmethod
    def of_code(cls, kind: str, code: Code, direction: Any = None) -> "Part":
        build = f"gpurun.training.user_parts:{kind}"
        component = Component(name=code.name, summary="", build=build, direction=direction)
        return cls(code.name, Entry(kind, component, distribution="", version=""), code)

    @property
    def component(self) -> Component:
        return self.entry.component

    @property
    def code(self) -> Code | None:
        return self.options if isinstance(self.options, Code) else None

    @property
    def core_name(self) -> str | None:
        """None for a plugin's component, whatever it is called."""
        return self.component.name if self.entry.is_core else None

    @property
    def arguments(self) -> Table:
        options = self.options
        return options.arguments if isinstance(options, Code) else dump(options)

    def build(self, *arguments: Any, **offered: Any) -> Any:
        """Of `offered`, the component's build gets what it has parameters for."""
        build = load_callable(self.component.build)
        wanted = list(inspect.signature(build).parameters)[len(arguments) + 1 :] if offered else []
        options = self.options
        if self.objects is not None and isinstance(options, Options):
            named = {key: name for key, name in options if is_live(name)}
            options = options.model_copy(update=self.objects.with_objects(named, self.entry.kind))
        return build(options, *arguments, **{k: offered[k] for k in wanted if k in offered})

    def asks_for(self, context: Context) -> dict[str, Context]:
        """The keywords that give a model's build its context, if it takes one."""
        return {"context": context} if takes_context(load_callable(self.component.build)) else {}

    def table(self, code_folders: Mapping[Path, str] | None = None) -> Table:
        """As in an experiment file. `code_folders` renames the code's folders."""
        if not self.code:
            return {"name": self.name, **self.arguments}
        place, direction = self.code.place, self.component.direction
        if code_folders and isinstance(place, Path):
            place = f"{code_folders[place.parent]}/{place.name}"
        table = {"name": f"{place}:{self.code.attribute}", **self.arguments}
        return table | {"direction": direction} if direction else table
