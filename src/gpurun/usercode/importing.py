"""Imports the project's modules for one run, apart from those of the process and of other runs."""

import ast
import builtins
import functools
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from gpurun.contract import secrets
from gpurun.contract.messages import warn
from gpurun.usercode import running, syntax
from gpurun.usercode.copies import SourceFile, original_of
from gpurun.usercode.libraries import is_compiled, is_installed
from gpurun.usercode.live import DEFINITIONS
from gpurun.usercode.rules import Rules

Reader = Callable[[Path, str], SourceFile]
"""Reads a file, given also the path that its module's name stands for."""

_files_in_use: set[str] = set()
_current: "Importer | None" = None


def is_user_file(filename: str) -> bool:
    """Whether a run in this process has imported the file as a part of its project."""
    return filename in _files_in_use


def _switch_to(importer: "Importer | None") -> None:
    global _current
    if importer is _current:
        return
    if _current:
        _current.step_aside()
    _current = importer
    if importer:
        importer.step_in()


@contextmanager
def modules_restored() -> Iterator[None]:
    """Afterwards, `sys.modules` and `sys.path` hold nothing of a run that began inside."""
    before = _current
    try:
        yield
    finally:
        _switch_to(before)


def top_level(module_name: str) -> str:
    return module_name.partition(".")[0]


def is_of_a_project(module: object) -> bool:
    """Whether an imported module or package lies outside the interpreter's libraries."""
    names = getattr(module, "__dict__", {})
    place = names.get("__file__") or next(iter(names.get("__path__", ())), None)
    return isinstance(place, str) and not is_installed(place)


class Importer:
    """Finds modules while it is in use: first in a run's copies, and then as Python would.

    It notes each module of the project that is imported, and takes those away when it steps aside.
    """

    def __init__(
        self, read: Reader, copies: Sequence[Path], plugins: Collection[str], rules: Rules | None
    ) -> None:
        self.rules = rules
        self._copies = list(copies)
        self.imported: dict[Path, SourceFile] = {}
        self.given_globals: dict[str, Any] = {}
        """What each module has before its first line."""
        self._read = read
        self._plugins = plugins
        self._names: set[str] = set()
        self._modules: dict[str, ModuleType] = {}
        """Its own, while it is not in use."""
        self._claimed: set[str] = set()
        """Top-level names under which the process's own modules are hidden."""
        self._hidden: dict[str, ModuleType] = {}
        self._own_folders: list[str] = []
        self._process_path: list[str] = []
        self._first_root: Path | None = None

    # Taking turns with the process

    def use(self) -> None:
        """Puts its modules in the place of any other run's."""
        _switch_to(self)

    def step_in(self) -> None:
        self._process_path = list(sys.path)
        sys.path += self._own_folders
        sys.meta_path.insert(0, self)
        self._hide(self._claimed)
        sys.modules.update(self._modules)
        self._put_copies_first()

    def step_aside(self) -> None:
        sys.meta_path.remove(self)
        # An extension module cannot be imported twice.
        packages = {top_level(name) for name in self._names}
        staying = {package for package in packages if is_compiled(package)}
        names = [name for name in self._names if top_level(name) not in staying]
        self._modules = {name: sys.modules.pop(name) for name in names if name in sys.modules}
        sys.modules.update(self._hidden)
        self._hidden = {}
        added = [entry for entry in sys.path if entry not in self._process_path]
        # A library may have added a folder of its own.
        self._own_folders = [entry for entry in added if not is_installed(str(entry))]
        sys.path[:] = [entry for entry in sys.path if entry not in self._own_folders]

    def claim(self, top_level_names: Collection[str]) -> None:
        """Hides the process's own modules of these names, so that they are imported anew."""
        new_names = set(top_level_names) - self._claimed - {"__main__", *self._plugins}
        self._claimed |= new_names
        self._hide(new_names)

    def _hide(self, top_level_names: Collection[str]) -> None:
        hidden = {name for name in top_level_names if is_of_a_project(sys.modules.get(name))}
        hidden -= self._names - self._modules.keys()
        hidden = {name for name in hidden if not is_compiled(name)}
        if not hidden:
            return
        for name in list(sys.modules):
            if top_level(name) in hidden:
                self._hidden[name] = sys.modules.pop(name)

    def add_copies(self, copies: Sequence[Path]) -> None:
        self._copies += [copy for copy in copies if copy not in self._copies]
        if self is _current:
            self._put_copies_first()

    def _put_copies_first(self) -> None:
        for copy in self._copies:
            self.claim([path.stem for path in copy.iterdir() if path.stem.isidentifier()])
            # For a spawned worker, and for a module that the run has never imported.
            self.search_last(copy)
            self.search_last(original_of(copy, copy))

    def search_last(self, folder: Path) -> None:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
            sys.path_importer_cache.pop(str(folder), None)

    @contextmanager
    def searching_first(self, folder: Path) -> Iterator[None]:
        """Puts the folder first on the path, as for a script; and then last, to shadow nothing."""
        sys.path_importer_cache.pop(str(folder), None)
        sys.path.insert(0, str(folder))
        self._first_root = folder
        try:
            yield
        finally:
            self._first_root = None
            if str(folder) in sys.path:
                sys.path.remove(str(folder))
            self.search_last(folder)

    def import_from_now_on(self, name: str, *arguments: Any, **keywords: Any) -> ModuleType:
        """Stands in for `__import__`, in modules whose functions are called after the run."""
        level = keywords.get("level", arguments[3] if len(arguments) > 3 else 0)
        if level or top_level(name) in self._claimed:
            return self._in_use(builtins.__import__, name, *arguments, **keywords)
        module = builtins.__import__(name, *arguments, **keywords)
        if module is not importlib:
            return module
        # Its import_module does not go through `__import__`.
        stand_in = ModuleType("importlib")
        vars(stand_in).update(
            __getattr__=functools.partial(getattr, importlib),
            import_module=functools.partial(self._in_use, importlib.import_module),
        )
        return stand_in

    def _in_use(
        self, load: Callable[..., ModuleType], *arguments: Any, **keywords: Any
    ) -> ModuleType:
        with modules_restored():
            self.use()
            return load(*arguments, **keywords)

    # Python's protocol for finders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Finds a module in the copies, or else has Python find it and takes over its loading."""
        is_in_a_library = path and all(is_installed(str(folder)) for folder in path)
        if is_in_a_library or top_level(name) in self._plugins:
            return None
        if path:
            path = [*path, *self._originals_of(path)]
        spec = self._find_in_copies(name, path)
        if spec:
            return spec
        spec = _find_as_python_does(name, path, target)
        if spec is None or any(map(is_installed, spec.submodule_search_locations or ())):
            return spec
        if spec.origin is None:
            # A folder without __init__.py.
            self._note_name(name)
        elif type(spec.loader) is SourceFileLoader and not is_installed(spec.origin):
            source = self._read(Path(spec.origin), relative_path(name, Path(spec.origin)))
            spec.loader = _SourceLoader(name, source, self)
        return spec

    def _originals_of(self, package_folders: Iterable[str]) -> Iterator[str]:
        """Yields where a copied package has the modules that the run has not kept."""
        for folder in map(Path, package_folders):
            for copy in self._copies:
                if folder.is_relative_to(copy):
                    yield str(original_of(folder, copy))

    def _place_in_copies(self, name: str, path: Any) -> Path | None:
        """Returns a module's file, or a package's bare folder, in the likeliest of the copies."""
        copy_by_place = {}
        for copy in self._copies:
            place = file_or_folder(copy.joinpath(*name.split(".")))
            if place:
                copy_by_place[place] = copy
        if len(copy_by_place) < 2:
            return next(iter(copy_by_place), None)
        # A sweep's settings may have modules of one name in several folders.
        searched = [Path(entry).resolve() for entry in path or sys.path]

        def rank(place: Path) -> tuple[bool, bool, int]:
            copy = copy_by_place[place]
            parent = original_of(copy.joinpath(*name.split(".")[:-1]), copy).resolve()
            return place.is_dir(), copy != self._first_root, [*searched, parent].index(parent)

        return min(copy_by_place, key=rank)

    def _find_in_copies(self, name: str, path: Any) -> ModuleSpec | None:
        place = self._place_in_copies(name, path)
        if not place:
            return None
        if place.is_file():
            return self.spec_for(name, self._read(place, relative_path(name, place)))
        self._note_name(name)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(place)]
        return spec

    def spec_for(self, name: str, source: SourceFile, as_script: bool = False) -> ModuleSpec:
        """Describes a module whose `__file__` is the original's, so that it finds its data."""
        loader = _SourceLoader(name, source, self, as_script)
        spec = ModuleSpec(name, loader, origin=str(source.original))
        spec.has_location = True
        if source.path.name == "__init__.py":
            # The copy's, so that a package which lists its modules finds the run's.
            spec.submodule_search_locations = [str(source.path.parent)]
        return spec

    def note_import(self, name: str, source: SourceFile) -> None:
        self.imported[source.path] = source
        _files_in_use.add(str(source.path))
        self._note_name(name)

    def _note_name(self, name: str) -> None:
        """Makes a module its own, unless that belongs to a package of the process's."""
        if "." not in name or top_level(name) in self._names:
            self._names.add(name)
            self._claimed.add(top_level(name))


def _find_as_python_does(name: str, path: Any, target: Any) -> ModuleSpec | None:
    for finder in list(sys.meta_path):
        if hasattr(finder, "find_spec") and not isinstance(finder, Importer):
            spec = finder.find_spec(name, path, target)
            if spec:
                return spec
    return None


def file_or_folder(stem: Path) -> Path | None:
    """Returns what Python would import for this path without its ending."""
    for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
        if file.is_file():
            return file
    return stem if stem.is_dir() else None


def relative_path(module_name: str, file: Path) -> str:
    """Returns the path that a module's name stands for."""
    ending = "/__init__.py" if file.name == "__init__.py" else ".py"
    return module_name.replace(".", "/") + ending


class _SourceLoader(SourceFileLoader):
    """Runs a file as it was when it was read, and keeps no bytecode that an edit could outdate."""

    def __init__(
        self, name: str, source: SourceFile, importer: Importer, as_script: bool = False
    ) -> None:
        super().__init__(name, str(source.original))
        self._source = source
        self._importer = importer
        self._rules = importer.rules
        if as_script:
            self._rules = replace(importer.rules or Rules(), as_script=True)

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._source.content)

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._tree(), str(self._source.path), "exec", dont_inherit=True)

    def _tree(self) -> ast.Module:
        path = self._source.path
        tree = syntax.parse(path, self._source.content)
        if path.match(DEFINITIONS):
            unset = secrets.missing(self._source.content)
            if unset:
                warn(f"The run's code has a placeholder for a secret, since {unset} is not set.")
            for node in ast.walk(tree):
                if isinstance(node, ast.Constant):
                    node.value = secrets.restored(node.value)
        return tree

    def exec_module(self, module: ModuleType) -> None:
        self._importer.note_import(module.__name__, self._source)
        vars(module).update(self._importer.given_globals)
        running.run(module, self._tree(), self._source.path, self._rules)
