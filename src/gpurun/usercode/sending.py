"""Sends a value to another process, with the state of the user's modules that its code reads.

That process imports those modules, as it would under plain PyTorch. They then hold other random
data, and lack whatever has changed here since. So it is sent their state, and sets that.
The state is their globals, their classes' attributes, and their functions' code and defaults.
"""

import importlib
import inspect
import io
import mmap
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from gpurun.usercode import by_value, running, syntax
from gpurun.usercode.libraries import function_behind, is_users
from gpurun.usercode.rules import Rules

Place = tuple[str, ...]
"""A module's name, and the attributes that lead from it to a value."""

_IMPORTS = ("IMPORT_NAME", "IMPORT_FROM")


def dumps(value: Any, to_a_new_child: bool = False) -> bytes:
    """Pickles the value for `loads`."""
    modules = _users_modules()
    finder = _StateFinder(modules)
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
        owner = _owner_at(path)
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


def _owner_at(place: Sequence[str]) -> Any:
    """Returns the module, class, object or undecorated function that is there."""
    module, *names = place
    owner = sys.modules[module]
    for name in names:
        owner = vars(owner)[name]
    return _undecorated(owner)


class _StateFinder(by_value.Pickler):
    """Walks through an object by pickling it to nowhere, and then through the state it finds."""

    def __init__(self, modules: dict[str, ModuleType]) -> None:
        super().__init__(_Nowhere())
        self.state: dict[Place, Any] = {}
        self.needed_modules: set[str] = set()
        self._modules = modules
        self._waiting: dict[Place, Any] = {}
        self._seen: set[Place] = set()
        self._taken_apart: set[int] = set()
        self._words: set[str] = set()
        """The names and strings in the code, any of which may pick an attribute of a module."""
        self._modules_at_hand: set[str] = set()
        """Those that the code imports, or holds as objects."""
        self._is_state = False

    def search(self, value: Any) -> None:
        """Fills `state` and `needed_modules`."""
        self.dump(value)
        self._is_state = True
        self._note_modules_attributes()
        while self._waiting:
            place, waiting = self._waiting.popitem()
            self._take(place, waiting)
            if not self._waiting:
                self._note_modules_attributes()

    def _take(self, place: Place, value: Any) -> None:
        """Keeps the value or, if it cannot be copied, those of its attributes that can."""
        try:
            self.dump(value)
        except Exception:
            # Such as an open file. The other process keeps the one that its import makes.
            self.clear_memo()
            if type(value).__module__ in self._modules and id(value) not in self._taken_apart:
                self._taken_apart.add(id(value))
                self._note_attributes(place, value)
        else:
            self.state[place] = value

    def reducer_override(self, value: Any) -> Any:
        """Notes the code that the pickler comes across."""
        if self._is_state and _is_open_file(value):
            raise TypeError("an open file is not copied")
        if _is_array(value):
            # It holds no code, and may be large.
            return tuple, ()
        if isinstance(value, ModuleType):
            self._modules_at_hand.add(value.__name__)
        elif isinstance(value, type):
            self._note_class(value)
        else:
            self._note_function(_undecorated(value))
        return super().reducer_override(value)

    def _note(self, place: Place, value: Any) -> None:
        """Puts a piece of state in line to be searched, once."""
        if place not in self._seen:
            self._seen.add(place)
            self._waiting[place] = value
            self.needed_modules.add(place[0])

    def _note_class(self, kind: type) -> None:
        for each in kind.__mro__:
            if not is_users(each.__module__):
                continue
            place = self._place_of(each)
            if place:
                self._note_attributes(place, each)
            elif each.__module__ == "__main__" and "." not in each.__qualname__:
                # It goes by value, but a batch of this class comes back by name.
                self._note(("__main__", each.__qualname__), each)
            for member in vars(each).values():
                self._note_function(_undecorated(member))

    def _note_attributes(self, place: Place, owner: Any) -> None:
        for name, value in getattr(owner, "__dict__", {}).items():
            is_method = hasattr(type(value), "__get__")
            is_plain = not is_method and not name.startswith("__")
            is_from_a_notebook = is_method and getattr(value, "__module__", "") == "__main__"
            if is_plain or is_from_a_notebook:
                self._note((*place, name), value)

    def _note_function(self, function: Any) -> None:
        """Notes a user's function, the globals that it reads, and the modules that it imports."""
        if not isinstance(function, FunctionType):
            return
        module = function.__globals__.get("__name__")
        if module != "__main__" and module not in self._modules:
            return
        place = self._place_of(function)
        if place:
            # The code too, since the file may have been edited.
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._note((*place, name), getattr(function, name))
        for operation, word in syntax.words_in(function.__code__):
            self._words.add(word)
            if operation in _IMPORTS:
                self._note_import(word)
            # A notebook's function takes its globals along by itself.
            is_global = operation in syntax.READS_A_GLOBAL and word in function.__globals__
            if is_global and module != "__main__":
                self._note((module, word), function.__globals__[word])

    def _note_import(self, name: str) -> None:
        """Notes each module that the name may mean, since an import may be relative."""
        for module in self._modules:
            if module == name or module.endswith(f".{name}"):
                self._modules_at_hand.add(module)

    def _note_modules_attributes(self) -> None:
        """Notes those attributes of the modules at hand that a word in the code may pick."""
        for module in self._modules_at_hand & self._modules.keys():
            self.needed_modules.add(module)
            names = vars(self._modules[module])
            for name in self._words & names.keys():
                self._note((module, name), names[name])

    def _place_of(self, defined: Any) -> Place | None:
        """Returns where an import puts this class or function, if anywhere."""
        place = (defined.__module__, *defined.__qualname__.split("."))
        with suppress(KeyError, TypeError):
            if defined.__module__ in self._modules and _owner_at(place) is defined:
                return place
        return None


class _Nowhere(io.BytesIO):
    """A file that forgets what is written to it."""

    def write(self, content: Any) -> int:
        return 0


def _undecorated(member: Any) -> Any:
    function = function_behind(member)
    if inspect.isroutine(function):
        return inspect.unwrap(function)
    return member


def _is_array(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("torch", "numpy") and hasattr(value, "ndim")


def _is_open_file(value: Any) -> bool:
    """Whether it is a text file or a mapped array, of which pickling would copy all the content."""
    while _is_array(value):
        value = getattr(value, "base", None)
    return isinstance(value, io.TextIOWrapper | mmap.mmap)
