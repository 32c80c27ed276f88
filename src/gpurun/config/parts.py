"""A part of an experiment: a component with its options. The user's code is wrapped as one."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from gpurun.components.registry import Entry, Registry
from gpurun.config.arguments import FlagArgument
from gpurun.config.layers import NAMED_SPLITS, Table
from gpurun.contract import secrets
from gpurun.contract.component import Component, Options, load_callable, takes_context
from gpurun.contract.data import Context, Data
from gpurun.contract.errors import InputError, suggest
from gpurun.usercode import running
from gpurun.usercode.live import LiveObjects, is_live
from gpurun.usercode.loader import Loader

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def dump(options: Options, only_given: bool = False) -> Table:
    """Returns the options as a table of an experiment file."""
    return options.model_dump(
        mode="json", exclude_none=True, exclude_unset=only_given, by_alias=True
    )


def is_code(name: str) -> bool:
    """Whether a name stands for Python code, and not for a component."""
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
        if isinstance(self.place, Path):
            return f"{self.place.name}:{self.attribute}"
        return f"{self.place}:{self.attribute}"

    @property
    def places(self) -> list[Path | str]:
        """The files and modules that it names."""
        if self.is_live:
            return []
        return [self.place]

    def table(self, code_places: Mapping[Path, str] | None = None) -> Table:
        """Returns it as in an experiment file. `code_places` names the copies of its code."""
        place = self.place
        if code_places and isinstance(place, Path):
            place = code_places.get(place) or f"{code_places[place.parent]}/{place.name}"
        return {"name": f"{place}:{self.attribute}", **self.arguments}

    @property
    def is_live(self) -> bool:
        """Whether it is an object that a Python caller gives, not one that is imported."""
        if isinstance(self.place, Path):
            return False
        return is_live(self.name) or self.name in self.loader.objects

    def module(self) -> ModuleType:
        """Imports the file or the module. A caller's object has an empty one."""
        if self.is_live:
            return ModuleType("live")
        if isinstance(self.place, Path) and self.attribute.startswith(f"{running.MAIN}."):
            return self.loader.script(self.place)
        try:
            return self.loader.module(self.place)
        except ModuleNotFoundError as error:
            if isinstance(self.place, Path):
                raise
            raise InputError(
                f"there is no module {error.name!r}. Install it, or to name a file "
                f"write {self.place}.py:{self.attribute}",
                key=self.key,
            ) from error

    def load(self) -> Any:
        """Returns the class, function or object that is named."""
        if self.is_live:
            return self.loader.objects.get(self.name, self.key)
        module = self.module()
        try:
            return running.find(module, self.attribute, label=str(self.place))
        except InputError as error:
            error.key = self.key
            raise

    def refuse_arguments(self) -> None:
        if self.arguments:
            raise InputError(f"{self.name} is already made, so it takes no options", key=self.key)

    def keywords(self, positional: int = 0, **offered: Any) -> dict[str, Any]:
        """Returns the arguments, checked against the signature, and what of `offered` it asks for.

        The caller fills the first `positional` parameters itself.
        """
        target = self.load()
        if not callable(target):
            problem = f"{self.name} is {target!r:.60}, not a class or a function"
            raise InputError(problem, key=self.key)
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):
            self._fit_arguments_to({})
            return self._arguments_with_objects()
        named = [each for each in parameters if each.kind not in _VARIADIC]
        self._fit_arguments_to({each.name: each for each in named})
        defaults = {each.name: each.default for each in named[positional:]}
        arguments = {name: value for name, value in offered.items() if name in defaults}
        arguments |= self._arguments_with_objects()
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._check_arguments(arguments, defaults=defaults, takes_any=takes_any)
        return arguments

    def _check_arguments(self, arguments: Table, *, defaults: Table, takes_any: bool) -> None:
        """Refuses missing and unknown arguments, with a line for each."""
        errors = []
        for name, default in defaults.items():
            if default is inspect.Parameter.empty and name not in arguments:
                errors.append(InputError(f"is required by {self.name}", key=f"{self.key}.{name}"))
        for name in arguments:
            if name not in defaults and not takes_any:
                problem = f"{self.name} takes no such argument. {suggest(name, defaults)}"
                errors.append(InputError(problem, key=f"{self.key}.{name}"))
        if errors:
            first, *others = errors
            for other in others:
                first.add_line(str(other))
            raise first

    def _arguments_with_objects(self) -> dict[str, Any]:
        arguments: dict[str, Any] = self.loader.objects.with_objects(self.arguments, self.key)
        return arguments

    def _fit_arguments_to(self, parameters: Mapping[str, inspect.Parameter]) -> None:
        """Drops another component's arguments, and reads the flags' again by the signature.

        That is done in place, so that the run stores the values that the code was given.
        """
        for name in self.if_taken:
            if name not in parameters:
                self.arguments.pop(name, None)
        for flag in self.from_flags:
            try:
                self.arguments[flag.name] = flag.value(parameters.get(flag.name))
            except InputError as error:
                raise InputError(str(error), key=f"{self.key}.{flag.name}") from None


@dataclass(frozen=True)
class NamedSplits(Code):
    """A data set whose splits are named one by one. Its own place is that of the training rows."""

    NAME: ClassVar[str] = NAMED_SPLITS
    KEYS: ClassVar[tuple[str, ...]] = ("train", "validation", "test")

    splits: Mapping[str, tuple[Code, ...]] = field(default_factory=dict)
    """For each split, its Dataset or DataLoader, or else its inputs and its targets."""

    @property
    def name(self) -> str:
        return self.splits["train"][0].name

    @property
    def places(self) -> list[Path | str]:
        codes = [code for codes in self.splits.values() for code in codes]
        return [place for code in codes for place in code.places]

    def table(self, code_places: Mapping[Path, str] | None = None) -> Table:
        table: Table = {"name": self.NAME}
        for split, codes in self.splits.items():
            names = [code.table(code_places)["name"] for code in codes]
            table[split] = names if len(names) > 1 else names[0]
        return table

    def load(self) -> Data:
        rows: Table = {}
        for split, codes in self.splits.items():
            values = tuple(code.load() for code in codes)
            rows[split] = values if len(values) > 1 else values[0]
        dataset = getattr(rows["train"], "dataset", rows["train"])
        return Data(**rows, classes=getattr(dataset, "classes", None))


@dataclass(frozen=True)
class Part:
    """A component, and the options that the experiment gives it."""

    name: str
    """As it was written."""
    entry: Entry
    options: Options | Code
    objects: LiveObjects | None = field(default=None, compare=False)
    """Where some of a component's options name objects, such as a DataFrame."""
    is_resumed: bool = field(default=False, compare=False)
    """Its table then leaves out the options that the component has gained since the run began."""

    @classmethod
    def with_defaults(cls, registry: Registry, kind: str, name: str) -> "Part":
        entry = registry.find(kind, name)
        return cls(name, entry, entry.component.options())

    @classmethod
    def of_code(cls, kind: str, code: Code, direction: Any = None) -> "Part":
        """Wraps the user's code as a component, whose options are that code."""
        build = f"gpurun.training.user_parts:{kind}"
        component = Component(name=code.name, summary="", build=build, direction=direction)
        return cls(code.name, Entry(kind, component, distribution="", version=""), code)

    @property
    def component(self) -> Component:
        return self.entry.component

    @property
    def code(self) -> Code | None:
        if isinstance(self.options, Code):
            return self.options
        return None

    @property
    def core_name(self) -> str | None:
        """The name of one of the core's components. None for a plugin's, whatever it is called."""
        if self.entry.is_core:
            return self.component.name
        return None

    @property
    def arguments(self) -> Table:
        if isinstance(self.options, Code):
            return self.options.arguments
        return dump(self.options)

    def build(self, *arguments: Any, **offered: Any) -> Any:
        """Calls the component's `build`. Of `offered`, that gets what it has parameters for."""
        self.require_secrets()
        build = load_callable(self.component.build)
        keywords = {}
        if offered:
            later_parameters = list(inspect.signature(build).parameters)[len(arguments) + 1 :]
            keywords = {name: offered[name] for name in later_parameters if name in offered}
        return build(self._options_with_objects(), *arguments, **keywords)

    def require_secrets(self) -> None:
        """Refuses a stored option whose secret has not been given again."""
        options = self.options.arguments if isinstance(self.options, Code) else vars(self.options)
        for name, value in options.items():
            secrets.require(value, key=f"{self.entry.kind}.{name}")

    def _options_with_objects(self) -> Options | Code:
        if self.objects is None or isinstance(self.options, Code):
            return self.options
        names = {option: value for option, value in self.options if is_live(value)}
        return self.options.model_copy(update=self.objects.with_objects(names, self.entry.kind))

    def asks_for(self, context: Context) -> dict[str, Context]:
        """Returns the keywords that give a model's build its context, if it takes one."""
        if takes_context(load_callable(self.component.build)):
            return {"context": context}
        return {}

    def table(self, code_places: Mapping[Path, str] | None = None) -> Table:
        """Returns the part as in an experiment file. `code_places` names the copies of its code."""
        if not isinstance(self.options, Code):
            return {"name": self.name, **dump(self.options, only_given=self.is_resumed)}
        table = self.options.table(code_places)
        if self.component.direction:
            table["direction"] = self.component.direction
        return table
