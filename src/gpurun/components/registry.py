"""Finds the installed components, and keeps failed plugins and clashing names as data.

The experiments and the commands that plugins ship are two more kinds of component.

Where a plugin and gpurun offer one name, gpurun's component has it, and the plugin's is written
DISTRIBUTION/NAME. Between two plugins, both must be written in full.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import click
import pluggy

from gpurun.components import core_parts, entry_points
from gpurun.contract.component import Component, Lazy, Options, load_callable
from gpurun.contract.errors import InputError, RunError, suggest
from gpurun.contract.hooks import Hooks

DISTRIBUTION = "gpurun-torch"

_KIND_BY_HOOK = {
    "gpurun_models": "model",
    "gpurun_datasets": "dataset",
    "gpurun_losses": "loss",
    "gpurun_metrics": "metric",
    "gpurun_optimizers": "optimizer",
    "gpurun_schedulers": "scheduler",
    "gpurun_callbacks": "callback",
    "gpurun_backends": "backend",
    "gpurun_trackers": "tracker",
    "gpurun_executors": "executor",
    "gpurun_experiments": "experiment",
}
_KINDS = [*_KIND_BY_HOOK.values(), "command"]


@dataclass(frozen=True, kw_only=True)
class ShippedFile(Component):
    """An experiment that a plugin ships. There is nothing to build."""

    file: Path
    build: Lazy = ""


@dataclass(frozen=True)
class Entry:
    """A component, with its kind and the distribution that offers it."""

    kind: str
    component: Component
    distribution: str
    version: str
    plugin: str = ""
    """The entry point's name."""
    is_core: bool = False
    """It is from core_parts.py. Only those have fast paths."""

    @property
    def full_name(self) -> str:
        return f"{self.distribution}/{self.component.name}"

    @property
    def file(self) -> Path:
        """An experiment's file."""
        assert isinstance(self.component, ShippedFile)
        return self.component.file


@dataclass(frozen=True)
class Failure:
    """A plugin that could not be loaded."""

    plugin: str
    distribution: str
    cause: str


@dataclass(frozen=True)
class Registry:
    """The installed components, to be looked up by kind and name."""

    entries: tuple[Entry, ...]
    failures: tuple[Failure, ...] = ()
    displaced: tuple[Entry, ...] = ()
    """Plugins' components whose name a built-in has. Only their full name finds them."""
    packages: frozenset[str] = frozenset()
    """The plugins' top-level packages, which are no part of the user's project."""

    @property
    def installed(self) -> list[Entry]:
        return sorted([*self.entries, *self.displaced], key=_listing_order)

    def of_kind(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]

    def named(self, name: str, kind: str | None = None) -> list[Entry]:
        """Returns every component that a short or a full name may mean."""
        found = [entry for entry in self.entries if name in (entry.component.name, entry.full_name)]
        found += [entry for entry in self.displaced if name == entry.full_name]
        return [entry for entry in found if kind in (None, entry.kind)]

    def find(self, kind: str, name: str) -> Entry:
        """Returns the one component of this name, or says what to write instead."""
        matches = self.named(name, kind)
        if len(matches) > 1:
            offers = " or ".join(repr(entry.full_name) for entry in matches)
            raise InputError(f"several distributions have the {kind} {name!r}. Write {offers}.")
        if not matches:
            names = {entry.component.name for entry in self.of_kind(kind)}
            raise InputError(
                f"there is no {kind} {name!r}. {suggest(name, names)}{self.load_failures}"
            )
        return matches[0]

    def displaced_by(self, entry: Entry) -> list[Entry]:
        """Returns the plugins' components against which this one has kept its name."""
        key = _kind_and_name(entry)
        return [other for other in self.displaced if _kind_and_name(other) == key]

    def with_short_names_for(self, namesakes: Collection[tuple[str, str]]) -> "Registry":
        """Returns a copy in which these displaced components win, by kind and full name."""
        winners = [each for each in self.displaced if (each.kind, each.full_name) in namesakes]
        names = set(map(_kind_and_name, winners))
        losers = [each for each in self.entries if _kind_and_name(each) in names]
        entries = [each for each in self.entries if each not in losers] + winners
        displaced = [each for each in self.displaced if each not in winners] + losers
        entries.sort(key=_listing_order)
        return replace(self, entries=tuple(entries), displaced=tuple(displaced))

    def clash_notes(self, entries: Iterable[Entry]) -> list[str]:
        """Returns a sentence for each of these that has kept its name against another."""
        notes = []
        for entry in entries:
            for other in self.displaced_by(entry):
                notes.append(
                    f"The {entry.kind} {entry.component.name!r} is {entry.distribution}'s. "
                    f"For the other of that name, write {other.full_name!r}."
                )
        return notes

    @property
    def load_failures(self) -> str:
        """Sentences to follow an unknown name, which a failed plugin may have offered."""
        return "".join(
            f" The plugin {failure.plugin!r} failed to load ({failure.cause})."
            for failure in self.failures
        )


def discover() -> Registry:
    """Finds the core's components and those of every installed plugin.

    Each entry point is loaded, checked and called on its own, so that one cannot spoil another.
    """
    installed = metadata.entry_points()
    commands = entry_points.enabled(installed.select(group=entry_points.COMMANDS))
    entries = [*_core_entries(), *map(_command_entry, commands)]
    failures = []
    points = installed.select(group=entry_points.PLUGINS)
    for point in entry_points.enabled(points):
        distribution, version = entry_points.distribution_of(point)
        try:
            offered = [
                Entry(kind, component, distribution, version, plugin=point.name)
                for kind, component in components(point.load())
            ]
            _refuse_repeats([*entries, *offered])
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
            failures.append(Failure(plugin=point.name, distribution=distribution, cause=cause))
        else:
            entries += offered
    kept, displaced = _separate_displaced(sorted(entries, key=_listing_order))
    return Registry(
        entries=tuple(kept),
        failures=tuple(failures),
        displaced=tuple(displaced),
        packages=frozenset(re.split(r"[.:]", point.value)[0].strip() for point in points),
    )


def _core_entries() -> list[Entry]:
    version = metadata.version(DISTRIBUTION)
    return [
        Entry(kind, component, DISTRIBUTION, version, is_core=True)
        for kind, component in components(core_parts)
    ]


def _command_entry(point: metadata.EntryPoint) -> Entry:
    """Describes a command without importing it. Its `build` does that."""
    distribution, version = entry_points.distribution_of(point)
    component = Component(name=point.name, summary="", build=point.load)
    return Entry("command", component, distribution, version, plugin=point.name)


def load_command(entry: Entry) -> click.Command:
    """Imports a plugin's command."""
    failed = f"the command {entry.component.name!r} failed to load"
    try:
        command = load_callable(entry.component.build)()
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise RunError(f"{failed} ({cause}).").at(entry.distribution) from error
    if not isinstance(command, click.Command):
        problem = f"{failed}: it is no click command. Does it lack @click.command()?"
        raise RunError(problem).at(entry.distribution)
    return command


def _refuse_repeats(entries: list[Entry]) -> None:
    counts = Counter((entry.kind, entry.full_name) for entry in entries)
    for (kind, full_name), count in counts.items():
        if count > 1:
            raise ValueError(f"it offers the {kind} {full_name!r} twice")


def _separate_displaced(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Returns the entries that keep their short name, and those that lose it to a built-in."""
    built_in = {_kind_and_name(entry) for entry in entries if entry.distribution == DISTRIBUTION}
    kept = []
    displaced = []
    for entry in entries:
        if entry.distribution != DISTRIBUTION and _kind_and_name(entry) in built_in:
            displaced.append(entry)
        else:
            kept.append(entry)
    return kept, displaced


def _kind_and_name(entry: Entry) -> tuple[str, str]:
    return entry.kind, entry.component.name


def _listing_order(entry: Entry) -> tuple[int, str]:
    return _KINDS.index(entry.kind), entry.component.name


def components(plugin: object) -> list[tuple[str, Component]]:
    """Returns every (kind, component) that a plugin offers. Raises if anything in it is wrong."""
    manager = pluggy.PluginManager("gpurun")
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    _check_hooks(manager, plugin)
    found = []
    for hook, kind in _KIND_BY_HOOK.items():
        for returned in getattr(manager.hook, hook)():
            found += [(kind, component) for component in _checked_components(hook, returned)]
    return found


def _check_hooks(manager: pluggy.PluginManager, plugin: object) -> None:
    """Refuses a hook that lacks its decorator or is misspelt, and a plugin that has none."""
    for name in dir(plugin):
        marks = manager.parse_hookimpl_opts(plugin, name)
        if marks is None:
            if name in _KIND_BY_HOOK:
                raise ValueError(f"{name} lacks the decorator @gpurun.hookimpl")
            continue
        hook = marks.get("specname") or name
        if hook not in _KIND_BY_HOOK and not marks.get("optionalhook"):
            raise ValueError(f"there is no hook {name!r}. {suggest(name, _KIND_BY_HOOK)}")
    if not manager.get_hookcallers(plugin):
        raise ValueError(f"it implements none of the hooks {', '.join(_KIND_BY_HOOK)}")


def _checked_components(hook: str, returned: object) -> list[Component]:
    if isinstance(returned, str | dict) or not hasattr(returned, "__iter__"):
        raise TypeError(f"{hook} returned {returned!r:.60}, not a list")
    found = list(returned)
    if _KIND_BY_HOOK[hook] == "experiment":
        return [_shipped_file(path) for path in found]
    for component in found:
        if not isinstance(component, Component):
            raise TypeError(f"{hook} returned {component!r:.60}, not a gpurun.Component")
        _check_component(component)
    return found


def _shipped_file(path: object) -> ShippedFile:
    """Describes an experiment by the first sentence of its opening comment.

    A missing file is an error only where it is used, as a missing `build` is.
    """
    if not isinstance(path, str | os.PathLike) or not Path(path).is_absolute():
        raise TypeError(f"gpurun_experiments returned {path!r:.60}, not an absolute path")
    file = Path(path).resolve()
    name = Path(path).stem
    _check_name(name)
    first_line = ""
    with suppress(OSError), file.open(encoding="utf-8-sig", errors="replace") as stream:
        first_line = stream.readline().strip()
    summary = ""
    if first_line.startswith("# "):
        summary = first_line[2:].partition(". ")[0].removesuffix(".")
    return ShippedFile(name=name, summary=summary, file=file)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
        raise ValueError(f"{name!r} is no component name: use letters, digits and hyphens")


def _check_component(component: Component) -> None:
    name = component.name
    _check_name(name)
    if not isinstance(component.summary, str):
        raise TypeError(f"the summary of {name!r} is not a string")
    options = component.options
    if not (isinstance(options, type) and issubclass(options, Options)):
        raise TypeError(f"the options of {name!r} are not a subclass of gpurun.Options")
    if "name" in options.model_fields:
        raise ValueError(f"{name!r} has an option called 'name', the key that picks it")
    if component.direction not in (None, "max", "min"):
        raise ValueError(f'the direction of {name!r} is neither "max" nor "min"')
    build = component.build
    is_lazy = isinstance(build, str) and ":" in build
    if not (callable(build) or is_lazy):
        raise TypeError(f"the build of {name!r} is neither callable nor 'module:attribute'")
