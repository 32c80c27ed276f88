"""Loads the code that an experiment names, and gathers the project's files for the run to keep."""

import ast
import builtins
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from gpurun.contract.errors import InputError
from gpurun.usercode import definitions
from gpurun.usercode.copies import SourceFile, copies_in, is_copy
from gpurun.usercode.importing import (
    Importer,
    file_or_folder,
    is_of_a_project,
    relative_path,
    top_level,
)
from gpurun.usercode.libraries import is_compiled, is_installed
from gpurun.usercode.live import DEFINITIONS, LiveObjects
from gpurun.usercode.rules import Rules
from gpurun.usercode.running import MAIN

Place = Path | str
"""A file, or the name of a module."""


class Loader:
    """Loads each file afresh, so that an edit counts and two runs' `net.py` never mix."""

    def __init__(
        self,
        objects: LiveObjects,
        plugins: Collection[str] = (),
        kept_in: Path | None = None,
        rules: Rules | None = None,
    ) -> None:
        """Starts with nothing loaded.

        `plugins` are top-level packages. `kept_in` is a run or a sweep whose copies to use.
        Without `rules`, the files are imported as under plain Python.
        """
        self.objects = objects
        self._plugins = {"gpurun", "__main__", *plugins}
        self._copies = copies_in(kept_in) if kept_in else []
        self._folders: list[Path] = []
        """Where a module that is not installed may lie, besides Python's path."""
        self._sources: dict[tuple[Path, str], SourceFile] = {}
        """Each file is read once, so an edit during the run does not reach it."""
        self._modules: dict[Place, ModuleType] = {}
        self._scripts: dict[Path, ModuleType] = {}
        self._seed: Callable[[], None] = lambda: None
        self._importer = Importer(self._read, self._copies, self._plugins, rules)

    def change_rules(self, **changes: Any) -> None:
        """Changes how the files are imported from now on."""
        if self._importer.rules:
            self._importer.rules = replace(self._importer.rules, **changes)

    def look_in(self, folder: Path, module_name: str) -> None:
        """Lets a module be named that lies in this folder, beside the experiment's file."""
        if file_or_folder(folder / top_level(module_name)) and folder not in self._folders:
            self._folders.append(folder)

    def start_afresh(
        self, device: str, seed: Callable[[], None], outlives_the_call: bool = False
    ) -> None:
        """Forgets what was loaded, so that the next trial gets none of this one's state.

        `device` is what a notebook's or a script's global device then stands for. `seed` sets the
        random generators, now and before each script, which so draws what its import did.
        """
        self._seed = seed
        seed()
        self.objects.renew()
        self._modules.clear()
        self._scripts.clear()
        self._importer = Importer(self._read, self._copies, self._plugins, self._importer.rules)
        self.change_rules(device=device)
        self._importer.given_globals[definitions.DEVICE] = device
        if outlives_the_call:
            own_import = {"__import__": self._importer.import_from_now_on}
            self._importer.given_globals["__builtins__"] = vars(builtins) | own_import

    def module(self, place: Place) -> ModuleType:
        """Returns the module of a file or of an importable name, which is loaded once."""
        if place in self._modules:
            return self._modules[place]
        if isinstance(place, Path):
            module = self._import_file(place)
        else:
            if self._find(place):
                self._use_importer()
            module = importlib.import_module(place)
        self._modules[place] = module
        return module

    def script(self, file: Path) -> ModuleType:
        """Returns the module of a file that has been run as `python FILE` would, up to its stop."""
        if not self.has_main_test(file):
            return self.module(file)
        if file not in self._scripts:
            self._seed()
            self._scripts[file] = self._import_file(file, as_script=True)
        return self._scripts[file]

    def has_main_test(self, file: Path) -> bool:
        """Whether the file may do more as a script than when it is imported."""
        return MAIN.encode() in self._named(file).content

    def _use_importer(self) -> None:
        self._importer.use()
        for folder in self._folders:
            self._importer.search_last(folder)

    def _import_file(self, file: Path, as_script: bool = False) -> ModuleType:
        """Runs a named file, under another module name where its own is taken."""
        source = self._named(file)
        beside = [each for each in self._with_named_imports([source]) if each.root == source.root]
        self._use_importer()
        # A notebook may have imported another `blocks.py`. The file gets the one beside it.
        self._importer.claim({top_level(each.module_name) for each in beside})
        name = source.module_name
        with self._importer.searching_first(source.root):
            if as_script:
                if source.package:
                    importlib.import_module(source.package)
                name = f"{source.package}._gpurun_script_{len(self._scripts)}".lstrip(".")
                return self._run(self._importer.spec_for(name, source, as_script=True))
            if source.package:
                return importlib.import_module(name)
            namesake = sys.modules.get(name)
            if namesake and vars(namesake).get("__gpurun_file__") == str(file):
                return namesake
            if namesake or name in sys.stdlib_module_names or not name.isidentifier():
                name = f"_gpurun_{name.replace('.', '_')}_{len(self._modules)}"
            return self._run(self._importer.spec_for(name, source))

    def _run(self, spec: ModuleSpec) -> ModuleType:
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        assert spec.loader
        spec.loader.exec_module(module)
        return module

    def _named(self, file: Path) -> SourceFile:
        """Reads a named file: as a script, or as a package's module if it imports like one."""
        script = self._read(file, file.name)
        outer = file.parent
        while (outer / "__init__.py").is_file() and outer.name.isidentifier():
            outer = outer.parent
        depth = max((node.level for node in _import_statements(script.content)), default=0)
        # A package needs no __init__.py, so the dots of a relative import may lead further out.
        levels_up = min(max(depth, 1), len(file.parents) - 1)
        root = min(outer, file.parents[levels_up], key=lambda folder: len(folder.parts))
        in_a_package = file.relative_to(root)
        source = script
        other_folder = outer
        is_importable = "." not in in_a_package.with_suffix("").as_posix()
        if depth and is_importable and not is_copy(file.parent):
            source = self._read(file, in_a_package.as_posix())
            other_folder = file.parent
        # Either kind of file may also import as the other does.
        if other_folder not in (source.root, *self._folders) and not is_copy(source.root):
            self._folders.append(other_folder)
        if is_copy(source.root) and source.root not in self._copies:
            self._copies += copies_in(source.root.parent)
            self._importer.add_copies(self._copies)
        return source

    def _read(self, path: Path, relative: str) -> SourceFile:
        if (path, relative) not in self._sources:
            try:
                self._sources[path, relative] = SourceFile(path, relative, path.read_bytes())
            except OSError as error:
                raise InputError(f"cannot be read as Python: {error}").at(str(path)) from error
        return self._sources[path, relative]

    # What the run keeps

    def project_files(self, places: Iterable[Place]) -> list[SourceFile]:
        """Returns the named modules of the project, and all of it that has been imported.

        To those come the modules that their import statements name, since such a statement may
        not have run yet, or may have found its module imported already.
        """
        sources = []
        for place in places:
            if isinstance(place, Path):
                sources.append(self._named(place))
            else:
                sources += self._find(place)
        sources += self._importer.imported.values()
        notebooks_code = self.objects.files.get(DEFINITIONS, b"")
        for name in _imported_names(notebooks_code, package=""):
            sources += self._find(name)
        return self._with_named_imports(sources)

    def as_in_this_process(self, source: SourceFile) -> SourceFile:
        """Returns a file with the constants that a notebook has set in a shared module."""
        module = sys.modules.get(source.module_name)
        names = vars(module) if module else {}
        if not module or "__gpurun_file__" in names or names.get("__file__") != str(source.path):
            return source
        return replace(source, content=definitions.with_constants_as_set(source.content, module))

    def _with_named_imports(self, sources: list[SourceFile]) -> list[SourceFile]:
        """Adds the project's files that these import, and those that they import in turn."""
        found = list(dict.fromkeys(sources))
        known = {source.module_name for source in found}
        # The list grows as modules are found.
        for source in found:
            for name in _imported_names(source.content, source.package):
                if name in known:
                    continue
                new = [each for each in self._find(name, source) if each.module_name not in known]
                if new and is_compiled(top_level(name)):
                    continue
                found += new
                known.update([name], (each.module_name for each in new))
        return [source for source in found if not _is_in_a_compiled_package(source)]

    def _find(self, name: str, importer: SourceFile | None = None) -> list[SourceFile]:
        """Returns the project's files that importing this name would run, and runs none."""
        module_name, *inner_names = name.split(".")
        place = self._find_top_level(module_name, importer)
        sources = []
        while place:
            if place.is_file():
                sources.append(self._read(place, relative_path(module_name, place)))
            if not inner_names:
                break
            folder = place.parent if place.name == "__init__.py" else place
            place = file_or_folder(folder / inner_names[0])
            module_name += f".{inner_names.pop(0)}"
        return sources

    def _find_top_level(self, name: str, importer: SourceFile | None) -> Path | None:
        """Returns a project's module, or the folder of a package that has no __init__.py."""
        is_a_library = name in sys.modules and not is_of_a_project(sys.modules[name])
        if is_a_library or name in self._plugins or name in sys.stdlib_module_names:
            return None
        first_roots = [importer.root, *self._copies] if importer else self._copies
        places = [file_or_folder(root / name) for root in first_roots]
        places.append(_where_python_finds(name))
        places += [file_or_folder(folder / name) for folder in self._folders]
        # As in Python, any file comes before a bare folder.
        found = min(filter(None, places), key=Path.is_dir, default=None)
        if not found or is_installed(str(found)) or not (found.is_dir() or found.suffix == ".py"):
            return None
        return found


def _is_in_a_compiled_package(source: SourceFile) -> bool:
    return bool(source.package) and is_compiled(top_level(source.package))


def _where_python_finds(name: str) -> Path | None:
    """Returns the file or the bare folder of a top-level module on Python's path."""
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        return next((Path(place) for place in places if place and Path(place).exists()), None)
    return None


# By content, since a sweep reads the same files several times for each trial.
@functools.lru_cache(maxsize=1024)
def _import_statements(content: bytes) -> list[ast.ImportFrom]:
    """Returns a file's imports, with `import a.b` as if it were `from a.b import`."""
    try:
        nodes = list(ast.walk(ast.parse(content)))
    except (SyntaxError, ValueError):
        # Importing the file reports that.
        return []
    statements = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    for node in nodes:
        if isinstance(node, ast.Import):
            statements += [ast.ImportFrom(alias.name, names=[], level=0) for alias in node.names]
    return statements


def _imported_names(content: bytes, package: str) -> Iterator[str]:
    """Yields each name in a file's import statements that may be a module's."""
    for node in _import_statements(content):
        try:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        except ImportError:
            continue
        yield module
        yield from (f"{module}.{alias.name}" for alias in node.names if alias.name != "*")
