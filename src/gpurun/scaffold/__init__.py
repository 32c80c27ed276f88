"""Writes an experiment or a plugin to start from. Never overwrites."""

import re
from pathlib import Path
from string import Template

from gpurun.components.registry import Registry
from gpurun.contract.errors import InputError, suggest

_HERE = Path(__file__).parent
_PLUGIN_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "module.py": "$module.py",
    "test.py": "tests/test_$module.py",
    "experiment.toml": "$name.toml",
}


def bundled_experiments() -> dict[str, Path]:
    in_wheel = _HERE.parent / "_experiments"
    folder = in_wheel if in_wheel.is_dir() else _HERE.parents[2] / "experiments"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def write_experiment(name: str, original: str | None) -> Path:
    name, bundled = name.removesuffix(".toml"), bundled_experiments()
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InputError(
            f"{name!r:.60} is no experiment name: use up to 100 letters, digits and hyphens. "
            "The file is written in the current folder."
        )
    if original is None:
        original = name if name in bundled else "xor"
    if original not in bundled:
        raise InputError(
            f"--from: there is no bundled experiment {original!r}. {suggest(original, bundled)}"
        )
    file = Path(f"{name}.toml")
    _write(file, bundled[original].read_text(encoding="utf-8"))
    return file


def write_plugin(folder_name: str, registry: Registry) -> list[Path]:
    """Returns the files, with the experiment last."""
    if not re.fullmatch(r"(?=.{1,60}$)[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", folder_name):
        raise InputError(
            f"{folder_name!r:.60} is no plugin name: use up to 60 ASCII letters, digits and "
            "hyphens, starting with a letter, as in wide-net."
        )
    name = folder_name.lower().replace("_", "-").removeprefix("gpurun-")
    folder = Path(folder_name)
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise InputError(f"{folder} already exists. Choose another name, or remove it.")
    # gpurun-torch and gpurun_builtin are gpurun's own.
    taken = {"gpurun", "torch", "builtin"}
    taken |= {entry.component.name for entry in registry.of_kind("model")}
    taken |= {entry.plugin for entry in registry.entries}
    if name in taken:
        raise InputError(f"gpurun or a plugin already uses the name {name!r}. Choose another.")
    values = {"name": name, "module": f"gpurun_{name.replace('-', '_')}"}
    files = []
    for template, target in _PLUGIN_FILES.items():
        text = (_HERE / "plugin" / f"{template}.tmpl").read_text(encoding="utf-8")
        files.append(folder / Template(target).substitute(values))
        _write(files[-1], Template(text).substitute(values))
    return files


def _write(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError as error:
        raise InputError(f"{file} already exists. Choose another name, or remove it.") from error
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}") from error
