"""Finds the state of the user's modules that an object's code reads.

That is their globals, their classes' attributes, and their functions' code and default arguments.
"""

import inspect
import io
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from gpurun.usercode import by_value, syntax
from gpurun.usercode.libraries import function_behind, is_users

Place = tuple[str, ...]
"""A module's name, and the attributes that lead from it to a value."""

_IMPORTS = ("IMPORT_NAME", "IMPORT_FROM")


def owner_at(place: Sequence[str]) -> Any:
    """Returns the module, class, object or undecorated function that is there."""
    module, *names = place
    owner = sys.modules[module]
    for name in names:
        owner = vars(owner)[name]
    return _undecorated(owner)


class StateFinder(by_value.Pickler):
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
            if defined.__module__ in self._modules and owner_at(place) is defined:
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
