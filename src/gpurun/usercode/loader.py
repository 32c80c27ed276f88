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
    return filename in _files_in_use


@dataclass(frozen=True)
class CodeSnapshot:
    """The user's files as they were when read, laid out for a run folder."""

    folders: dict[Path, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)


def snapshot(named_files: Iterable[Path], objects: LiveObjects) -> CodeSnapshot:
    taken = CodeSnapshot(files=dict(objects.files))
    for file in named_files:
        count = sum(name.startswith("code") for name in taken.folders.values())
        name = f"code-{count + 1}" if count else "code"
        if file.match(DEFINITIONS) and DEFINITIONS not in taken.files:
            name = file.parent.name
        name = taken.folders.setdefault(file.parent, name)
        taken.files[f"{name}/{ORIGIN_FILE}"] = str(_origin(file.parent)).encode()
        for path in local_files(file):
            taken.files[f"{name}/{path.relative_to(file.parent).as_posix()}"] = path.read_bytes()
    return taken


def _origin(folder: Path) -> Path:
    marker = folder / ORIGIN_FILE
    return Path(marker.read_text(encoding="utf-8")) if marker.is_file() else folder


class Loader:
    """Loads each file afresh, so that an edit counts and two runs' `net.py` never mix."""

    def __init__(self, objects: LiveObjects) -> None:
        self.objects = objects
        self._modules: dict[Path | str, ModuleType] = {}
        self._imported: set[int] = set()

    def start_afresh(self) -> None:
        self.objects.renew()
        self._modules.clear()
        self._imported.clear()

    def module(self, place: Path | str) -> ModuleType:
        if place not in self._modules:
            self._modules[place] = (
                self._run(place) if isinstance(place, Path) else importlib.import_module(place)
            )
        return self._modules[place]

    def _run(self, file: Path) -> ModuleType:
        if not any(isinstance(place, Path) for place in self._modules):
            _forget_earlier_code()
        files = local_files(file)
        for path in files:
            refuse_work_on_import(path)
        _files_in_use.update(map(str, files))
        holder = sys.modules.get(file.stem)
        if holder and _loaded_from(holder) == str(file):
            return holder
        module = ModuleType(f"_gpurun_{file.stem}_{len(self._modules)}" if holder else file.stem)
        # A run's copy still finds data through `Path(__file__).parent`.
        module.__file__ = str(_origin(file.parent) / file.name)
        module.__dict__["__gpurun_file__"] = str(file)
        sys.modules[module.__name__] = module
        self._imported.add(id(module))
        with _importing_beside(str(file.parent)), self._namesakes_set_aside(files):
            exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), module.__dict__)
        return module

    @contextmanager
    def _namesakes_set_aside(self, files: list[Path]) -> Iterator[None]:
        """A notebook may have imported a newer `blocks.py`. This file gets the one beside it."""
        names = {
            path.relative_to(files[0].parent).parts[0].removesuffix(".py") for path in files[1:]
        }
        names -= {files[0].stem, *sys.stdlib_module_names}
        if not names:
            yield
            return
        aside = {
            name: module
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] in names
            and id(module) not in self._imported
            and "site-packages" not in (_loaded_from(module) or "")
        }
        for name in aside:
            del sys.modules[name]
        try:
            yield
        finally:
            self._imported |= {
                id(m) for n, m in list(sys.modules.items()) if n.partition(".")[0] in names
            }
            sys.modules.update(aside)


def _loaded_from(module: object) -> str | None:
    names = module.__dict__ if type(module) is ModuleType else {}
    filename: str | None = names.get("__gpurun_file__") or names.get("__file__")
    return filename


def _forget_earlier_code() -> None:
    if not _files_in_use:
        return
    earlier = {
        name.partition(".")[0]
        for name, module in list(sys.modules.items())
        if _loaded_from(module) in _files_in_use and name != "__main__"
    }
    inside = tuple(f"{name}." for name in earlier)
    for name in [name for name in list(sys.modules) if name in earlier or name.startswith(inside)]:
        del sys.modules[name]
    sys.path[:] = [folder for folder in sys.path if folder not in _folders_on_path]
    _folders_on_path.clear()
    importlib.invalidate_caches()


@contextmanager
def _importing_beside(folder: str) -> Iterator[None]:
    """First on the path while the file runs, as for a script; then last, to shadow nothing."""
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
            _folders_on_path.add(folder)
