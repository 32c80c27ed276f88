"""Finds the installed components. Failures and clashes are kept as data."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata

import pluggy

from gpurun.components import core_parts
from gpurun.contract.component import Component, Options
from gpurun.contract.errors import InputError, suggest
from gpurun.contract.hooks import Hooks

_HOOKS = {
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
}
DISTRIBUTION = "gpurun-torch"
_LATER_BUILT_INS = {
    "model": ("table-net", "timm"),
    "dataset": ("table",),
    "backend": ("mps",),
    "tracker": ("mlflow", "wandb"),
    "metric": ("auc", "perplexity", "top-5-accuracy"),
    "scheduler": ("constant", "linear"),
    "callback": ("best-members", "ema", "unfreeze"),
}


@dataclass(frozen=True)
class Entry:
    kind: str
    component: Component
    distribution: str
    version: str
    plugin: str = ""
    """The entry point's name."""
    is_core: bool = False
    """Only these have fast paths."""

    @property
    def full_name(self) -> str:
        return f"{self.distribution}/{self.component.name}"


@dataclass(frozen=True)
class Failure:
    plugin: str
    distribution: str
    cause: str


@dataclass(frozen=True)
class Registry:
    entries: tuple[Entry, ...]
    failures: tuple[Failure, ...] = ()
    displaced: tuple[Entry, ...] = ()
    """Those whose name an older component has. Only their full name finds them."""

    @property
    def installed(self) -> list[Entry]:
        return sorted([*self.entries, *self.displaced], key=_place)

    def of_kind(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]

    def named(self, name: str, kind: str | None = None) -> list[Entry]:
        found = [entry for entry in self.entries if name in (entry.component.name, entry.full_name)]
        found += [entry for entry in self.displaced if name == entry.full_name]
        return [entry for entry in found if kind in (None, entry.kind)]

    @property
    def load_failures(self) -> str:
        """For an unknown name, which a failed plugin may have offered."""
        return "".join(
            f" The plugin {failure.plugin!r} failed to load ({failure.cause})."
            for failure in self.failures
        )

    def clash_notes(self, entries: Iterable[Entry]) -> list[str]:
        """A sentence for each of these components that has kept its name against another."""
        return [
            f"The {entry.kind} {entry.component.name!r} is {entry.distribution}'s. "
            f"For the other of that name, write {other.full_name!r}."
            for entry in entries
            for other in self.displaced
            if _are_namesakes(entry, other)
        ]

    def find(self, kind: str, name: str) -> Entry:
        matches = self.named(name, kind)
        if len(matches) > 1:
            offers = " or ".join(repr(entry.full_name) for entry in matches)
            raise InputError(f"several distributions have a {kind} {name!r}. Write {offers}.")
        if not matches:
            names = {entry.component.name for entry in self.of_kind(kind)}
            raise InputError(
                f"there is no {kind} {name!r}. {suggest(name, names)}{self.load_failures}"
            )
        return matches[0]


def discover() -> Registry:
    """Load, check and call each entry point on its own, so that one cannot spoil another."""
    disabled = {name.strip() for name in os.environ.get("GPURUN_DISABLE_PLUGINS", "").split(",")}
    version = metadata.version(DISTRIBUTION)
    entries = [Entry(*each, DISTRIBUTION, version, is_core=True) for each in components(core_parts)]
    failures: list[Failure] = []
    for point in sorted(metadata.entry_points(group="gpurun"), key=lambda point: point.name):
        about = point.dist.metadata if point.dist else None
        distribution, version = (about["Name"], about["Version"]) if about else ("unknown", "")
        if disabled & {point.name, distribution}:
            continue
        try:
            found = components(point.load())
            offered = [Entry(*each, distribution, version, point.name) for each in found]
            names = [(entry.kind, entry.full_name) for entry in (*entries, *offered)]
            if repeated := next((name for name in names if names.count(name) > 1), None):
                raise ValueError(f"it offers the {repeated[0]} {repeated[1]!r} twice")
        except (Exception, SystemExit) as error:
            failures.append(Failure(point.name, distribution, f"{type(error).__name__}: {error}"))
        else:
            entries += offered
    entries.sort(key=_place)
    displaced = tuple(entry for entry in entries if _gives_way(entry, entries))
    return Registry(tuple(e for e in entries if e not in displaced), tuple(failures), displaced)


def _place(entry: Entry) -> tuple[int, str]:
    return list(_HOOKS.values()).index(entry.kind), entry.component.name


def _are_namesakes(one: Entry, other: Entry) -> bool:
    same_name = one.component.name == other.component.name
    return same_name and one.kind == other.kind and one is not other


def _gives_way(entry: Entry, entries: list[Entry]) -> bool:
    """A name stays with the component that files and stored runs already mean by it."""
    namesakes = [other for other in entries if _are_namesakes(entry, other)]
    if entry.component.name in _LATER_BUILT_INS.get(entry.kind, ()):
        return bool(namesakes) and entry.distribution == DISTRIBUTION
    return any(other.is_core for other in namesakes)


def components(plugin: object) -> list[tuple[str, Component]]:
    """Every (kind, component) that one plugin offers. Raises if anything about it is wrong."""
    manager = pluggy.PluginManager("gpurun")
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    for name in dir(plugin):
        marked = manager.parse_hookimpl_opts(plugin, name)
        if marked is None:
            if name in _HOOKS:
                raise ValueError(f"{name} lacks the decorator @gpurun.hookimpl")
        elif (marked.get("specname") or name) not in _HOOKS and not marked.get("optionalhook"):
            raise ValueError(f"there is no hook {name!r}. {suggest(name, _HOOKS)}")
    if not manager.get_hookcallers(plugin):
        raise ValueError(f"it implements none of the hooks {', '.join(_HOOKS)}")
    return [
        (kind, component)
        for hook, kind in _HOOKS.items()
        for returned in getattr(manager.hook, hook)()
        for component in _checked(hook, returned)
    ]


def _checked(hook: str, returned: object) -> list[Component]:
    if isinstance(returned, str | dict) or not hasattr(returned, "__iter__"):
        raise TypeError(f"{hook} returned {returned!r:.60}, not a list of gpurun.Component")
    found = list(returned)
    for component in found:
        if not isinstance(component, Component):
            raise TypeError(f"{hook} returned {component!r:.60}, not a gpurun.Component")
        name, options = component.name, component.options
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
            raise ValueError(f"{name!r} is no component name: use letters, digits and hyphens")
        if not isinstance(component.summary, str):
            raise TypeError(f"the summary of {name!r} is not a string")
        if not (isinstance(options, type) and issubclass(options, Options)):
            raise TypeError(f"the options of {name!r} are not a subclass of gpurun.Options")
        if "name" in options.model_fields:
            raise ValueError(f"{name!r} has an option called 'name', the key that picks it")
        if component.direction not in (None, "max", "min"):
            raise ValueError(f'the direction of {name!r} is neither "max" nor "min"')
        build = component.build
        if not (callable(build) or (isinstance(build, str) and ":" in build)):
            raise TypeError(f"the build of {name!r} is neither callable nor 'module:attribute'")
    return found
