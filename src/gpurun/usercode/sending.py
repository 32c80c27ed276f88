"""Sends a value to another process, with the state of the user's modules that its code reads.

That process imports those modules, as it would under plain PyTorch. They then hold other random
data, and lack whatever has changed here since. So it is sent their state, and sets that.
"""

import importlib
import inspect
import pickle
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from gpurun.usercode import by_value, running, syntax
from gpurun.usercode.libraries import is_users
from gpurun.usercode.module_state import Place, StateFinder, owner_at
from gpurun.usercode.rules import Rules


def dumps(value: Any, to_a_new_child: bool = False) -> bytes:
    """Pickles the value for `loads`."""
    modules = _users_modules()
    finder = StateFinder(modules)
    finder.search(value)
    sources = {name: _Source.of(module) for name, module in modules.items()}
    needed = [name for name in modules if name in finder.needed_modules]
    content = by_value.dumps((value, finder.state), to_a_new_child)
    return pickle.dumps((sources, needed, content))


def loads(sent: bytes) -> Any:
    """Imports the modules that the value needs, unpickles it, and sets their state."""
    sources, needed, content = pickle.loads(sent)
    importer = _Importer(sources)
    sys.meta_path.insert(0, importer)
    try:
        for module in needed:
            importlib.import_module(module)
        value, state = pickle.loads(content)
    finally:
        sys.meta_path.remove(importer)
    _set_state(state)
    return value


def _set_state(state: dict[Place, Any]) -> None:
    for (*path, name), value in state.items():
        owner = owner_at(path)
        # An enum refuses to be given the members that it has.
        if inspect.getattr_static(owner, name, inspect.Parameter.empty) is not value:
            setattr(owner, name, value)


def _users_modules() -> dict[str, ModuleType]:
    """Returns the modules that are not installed, except for plugins and compiled packages."""
    found = {}
    libraries = {"__main__", "__mp_main__"}
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or module.__name__ != name or not is_users(name):
            continue
        found[name] = module
        is_python = str(vars(module).get("__file__")).endswith(".py")
        if name.startswith("gpurun") or not is_python:
            libraries.add(name.partition(".")[0])
    return {name: each for name, each in found.items() if name.partition(".")[0] not in libraries}


@dataclass(frozen=True)
class _Source:
    """Where a module came from."""

    file: str
    shown_file: str
    """Its `__file__`, which for a run's copy is the original's."""
    package_folders: list[str] | None
    rules: Rules | None

    @classmethod
    def of(cls, module: ModuleType) -> "_Source":
        names = vars(module)
        file = names.get("__gpurun_file__", names["__file__"])
        return cls(
            file=file,
            shown_file=names["__file__"],
            package_folders=names.get("__path__"),
            rules=names.get("__gpurun_rules__"),
        )


class _Importer:
    """Imports modules from the sender's files, whatever their names and `sys.path` say."""

    def __init__(self, sources: dict[str, _Source]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        spec = ModuleSpec(name, self)  # type: ignore[arg-type]
        spec.submodule_search_locations = self._sources[name].package_folders
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source = self._sources[module.__name__]
        module.__file__ = source.shown_file
        file = Path(source.file)
        running.run(module, syntax.parse(file, file.read_bytes()), file, source.rules)
