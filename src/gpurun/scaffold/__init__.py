"""Writes an experiment or a plugin to start from. Never overwrites."""

import os
import re
from pathlib import Path
from string import Template
from typing import Any

from gpurun.components.registry import Registry
from gpurun.config import toml_file
from gpurun.contract.errors import InputError

PLUGIN_KINDS = ("model", "dataset", "backend")

_HERE = Path(__file__).parent
_DEFAULT_EXPERIMENT = "xor"
_EXPERIMENT_NAME = re.compile(r"\w[\w.-]{0,99}")
_PLUGIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_LONGEST_PLUGIN_NAME = 60
# Each template in plugin/, without its .tmpl, and the file that it becomes.
_PLUGIN_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "$kind.py": "$module/__init__.py",
    "test.py": "tests/test_$module.py",
    "$kind.toml": "$module/$name.toml",
}


def new_experiment_file(name: str) -> Path:
    """Returns NAME.toml in the current folder, unless that is no name or the file is there."""
    name = name.removesuffix(".toml")
    if not _EXPERIMENT_NAME.fullmatch(name):
        raise InputError(
            f"{name!r:.60} is no experiment name: use up to 100 letters, digits and hyphens. "
            "The file is written in the current folder."
        )
    file = Path(f"{name}.toml")
    if file.exists():
        raise _taken(file)
    return file


def copy_experiment(file: Path, original: str | None, registry: Registry) -> None:
    """Copies an installed experiment. Without an `original`, that is the file's namesake, or xor.

    A copy would not find the files that lie beside the original, so it then extends that instead.
    """
    if original is None:
        original = _DEFAULT_EXPERIMENT
        if registry.named(file.stem, "experiment"):
            original = file.stem
    entry = registry.find("experiment", original)
    text, _ = toml_file.read_text(entry.file)
    if _names_a_file_in(entry.file.parent, toml_file.parse(text, entry.file, notes=())):
        lines = [f'extends = "{entry.full_name}"', "", "# What you set here overrides that file:"]
        lines += [f"# {line}".rstrip() for line in text.splitlines()]
        text = "\n".join(lines) + "\n"
    write_new_file(file, text)


def _names_a_file_in(folder: Path, value: Any, key: str = "") -> bool:
    """Whether a document has a path, a "net.py:Net" or a base that leads into the folder."""
    if isinstance(value, dict):
        return any(_names_a_file_in(folder, item, name) for name, item in value.items())
    if isinstance(value, list):
        return any(_names_a_file_in(folder, item, key) for item in value)
    if not value or not isinstance(value, str):
        return False
    place, colon, _ = value.partition(":")
    names = [place]
    if colon:
        names.append(f"{place}.py")
    if key == "extends":
        names.append(f"{place}.toml")
    # Path.exists raises on some text that is no path.
    return any(os.path.exists(folder / name) for name in names)  # noqa: PTH110


def write_plugin(folder_name: str, kind: str, registry: Registry) -> list[Path]:
    """Writes a package with a component, an experiment and tests, into a new or empty folder.

    Returns the files, with the experiment last.
    """
    name = _plugin_name(folder_name)
    folder = Path(folder_name)
    if not _is_new_or_empty(folder):
        raise _taken(folder)
    if name in _taken_names(kind, registry):
        raise InputError(f"gpurun or a plugin already uses the name {name!r}. Choose another.")

    values = {"name": name, "kind": kind, "module": "gpurun_" + name.replace("-", "_")}
    files = []
    for template_name, target in _PLUGIN_FILES.items():
        template_file = _HERE / "plugin" / Template(f"{template_name}.tmpl").substitute(values)
        template = template_file.read_text(encoding="utf-8")
        file = folder / Template(target).substitute(values)
        write_new_file(file, Template(template).substitute(values))
        files.append(file)
    return files


def _plugin_name(folder_name: str) -> str:
    """Checks the folder's name, and returns the plugin's: gpurun_Wide_Net gives wide-net."""
    if len(folder_name) > _LONGEST_PLUGIN_NAME or not _PLUGIN_NAME.fullmatch(folder_name):
        raise InputError(
            f"{folder_name!r:.60} is no plugin name: use up to {_LONGEST_PLUGIN_NAME} ASCII "
            "letters, digits and hyphens, starting with a letter, as in wide-net."
        )
    return folder_name.lower().replace("_", "-").removeprefix("gpurun-")


def _is_new_or_empty(folder: Path) -> bool:
    if folder.is_symlink():
        return False
    if not folder.exists():
        return True
    return folder.is_dir() and not any(folder.iterdir())


def _taken_names(kind: str, registry: Registry) -> set[str]:
    """Returns the names that a new plugin, its component and its experiment cannot have."""
    # gpurun-torch and gpurun_builtin are gpurun's own.
    names = {"gpurun", "torch", "builtin"}
    if kind == "backend":
        # device.name reads these itself.
        names |= {"auto", "gpu"}
    names |= {entry.component.name for entry in registry.of_kind(kind)}
    names |= {entry.component.name for entry in registry.of_kind("experiment")}
    names |= {entry.plugin for entry in registry.entries}
    return names


def _taken(path: Path) -> InputError:
    return InputError(f"{path} already exists. Choose another name, or remove it.")


def write_new_file(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError as error:
        raise _taken(file) from error
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}") from error
