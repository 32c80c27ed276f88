"""Imports the user's files, and copies them for a run."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from gpurun.usercode.live import DEFINITIONS, LiveObjects
from gpurun.usercode.screening import local_files, refuse_work_on_import

ORIGIN_FILE = ".origin"

# sys.modules belongs to the process, so what earlier runs put there is tracked here.
_files_in_use: set[str] = set()
_folders_on_path: set[str] = set()


def is_user_file(filename: str) -> bool:
    """Whether an experiment in this process has named the file, or imported it from beside one."""
    return filename in _files_in_use


@dataclass(frozen=True)
class CodeSnapshot:
    """The user's files as they were when read, laid out for a run folder."""

    folders: dict[Path, str] = field(default_factory=dict)
    """The user's folders, and the names of their copies."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The contents, by their paths in the run's folder."""


def snapshot(named_files: Iterable[Path], objects: LiveObjects) -> CodeSnapshot:
    """Reads the named files and the local ones that they import, and adds the objects' source."""
    code = CodeSnapshot(files=dict(objects.files))
    for file in named_files:
        folder = file.parent
        if folder not in code.folders:
            code.folders[folder] = _name_for_copy(file, code)
        copy = code.folders[folder]
        code.files[f"{copy}/{ORIGIN_FILE}"] = str(_origin(folder)).encode()
        for path in local_files(file):
            code.files[f"{copy}/{path.relative_to(folder).as_posix()}"] = path.read_bytes()
    return code


def _name_for_copy(file: Path, code: CodeSnapshot) -> str:
    """Returns the name for the copy of the file's folder: code, code-2, and so on.

    An earlier run's notebook definitions keep their folder's name, if that is free.
    """
    if file.match(DEFINITIONS) and DEFINITIONS not in code.files:
        return file.parent.name
    count = sum(name.startswith("code") for name in code.folders.values())
    if not count:
        return "code"
    return f"code-{count + 1}"


def _origin(folder: Path) -> Path:
    """Returns the folder that this one is a copy of, or else itself."""
    marker = folder / ORIGIN_FILE
    if marker.is_file():
        return Path(marker.read_text(encoding="utf-8"))
    return folder


class Loader:
    """Loads each file afresh, so that an edit counts and two runs' `net.py` never mix."""

    def __init__(self, objects: LiveObjects) -> None:
        self.objects = objects
        self._modules: dict[Path | str, ModuleType] = {}
        self._imported_ids: set[int] = set()
        """Of the modules that this loader has imported, directly or not."""

    def start_afresh(self) -> None:
        """Forgets what was loaded, so that the next trial gets none of this one's state."""
        self.objects.renew()
        self._modules.clear()
        self._imported_ids.clear()

    def module(self, place: Path | str) -> ModuleType:
        """Returns the module of a file or of an importable name, which is loaded once."""
        if place not in self._modules:
            if isinstance(place, Path):
                self._modules[place] = self._import_file(place)
            else:
                self._modules[place] = importlib.import_module(place)
        return self._modules[place]

    def _import_file(self, file: Path) -> ModuleType:
        is_first_file = not any(isinstance(place, Path) for place in self._modules)
        if is_first_file:
            _forget_earlier_code()
        files = local_files(file)
        for path in files:
            refuse_work_on_import(path)
        _files_in_use.update(map(str, files))
        name = file.stem
        namesake = sys.modules.get(name)
        if namesake:
            if _loaded_from(namesake) == str(file):
                return namesake
            name = f"_gpurun_{name}_{len(self._modules)}"
        module = ModuleType(name)
        # A run's copy still finds data through `Path(__file__).parent`.
        module.__file__ = str(_origin(file.parent) / file.name)
        module.__dict__["__gpurun_file__"] = str(file)
        sys.modules[name] = module
        self._imported_ids.add(id(module))
        with _importing_beside(str(file.parent)), self._namesakes_set_aside(files):
            code = compile(file.read_bytes(), str(file), "exec", dont_inherit=True)
            exec(code, module.__dict__)
        return module

    @contextmanager
    def _namesakes_set_aside(self, files: list[Path]) -> Iterator[None]:
        """Hides modules that have the names of the local files that the first file imports.

        A notebook may have imported a newer `blocks.py`. The file gets the one beside it.
        """
        packages = _local_packages(files)
        if not packages:
            yield
            return
        aside = {}
        for name, module in _modules_in(packages).items():
            is_installed = "site-packages" in (_loaded_from(module) or "")
            if id(module) not in self._imported_ids and not is_installed:
                aside[name] = sys.modules.pop(name)
        try:
            yield
        finally:
            self._imported_ids.update(map(id, _modules_in(packages).values()))
            sys.modules.update(aside)


def _local_packages(files: list[Path]) -> set[str]:
    """Returns the top-level names under which the first file imports the others."""
    named, *imported = files
    names = {path.relative_to(named.parent).parts[0].removesuffix(".py") for path in imported}
    return names - {named.stem, *sys.stdlib_module_names}


def _modules_in(packages: set[str]) -> dict[str, ModuleType]:
    """Returns the imported modules that have one of these top-level names."""
    modules = list(sys.modules.items())
    return {name: module for name, module in modules if name.partition(".")[0] in packages}


def _loaded_from(module: object) -> str | None:
    """Returns the file that was read for a module, which may be a run's copy."""
    if type(module) is not ModuleType:
        return None
    names = module.__dict__
    filename: str | None = names.get("__gpurun_file__") or names.get("__file__")
    return filename


def _forget_earlier_code() -> None:
    """Removes the modules and the folders that earlier runs' files added to this process."""
    if not _files_in_use:
        return
    packages = set()
    for name, module in list(sys.modules.items()):
        if _loaded_from(module) in _files_in_use and name != "__main__":
            packages.add(name.partition(".")[0])
    for name in _modules_in(packages):
        del sys.modules[name]
    sys.path[:] = [folder for folder in sys.path if folder not in _folders_on_path]
    _folders_on_path.clear()
    importlib.invalidate_caches()


@contextmanager
def _importing_beside(folder: str) -> Iterator[None]:
    """Puts the folder first on the path, as for a script; and then last, to shadow nothing."""
    skipped_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.dont_write_bytecode = skipped_bytecode
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
            _folders_on_path.add(folder)
