"""Writes an experiment or a plugin to start from. Never overwrites."""

import re
from pathlib import Path
from string import Template

from gpurun.components.registry import Registry
from gpurun.contract.errors import InputError, suggest

_HERE = Path(__file__).parent
_DEFAULT_EXPERIMENT = "xor"
_EXPERIMENT_NAME = re.compile(r"\w[\w.-]{0,99}")
_PLUGIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_LONGEST_PLUGIN_NAME = 60
# Each template in plugin/, without its .tmpl, and the file that it becomes.
_PLUGIN_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "module.py": "$module.py",
    "test.py": "tests/test_$module.py",
    "experiment.toml": "$name.toml",
}


def bundled_experiments() -> dict[str, Path]:
    """Returns the files of the experiments that come with gpurun, by name."""
    folder = _HERE.parent / "_experiments"
    if not folder.is_dir():  # Only a wheel has that. A checkout keeps them at its root.
        folder = _HERE.parents[2] / "experiments"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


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


def copy_experiment(file: Path, original: str | None) -> None:
    """Copies a bundled experiment. Without an `original`, that is the file's namesake, or xor."""
    bundled = bundled_experiments()
    if original is None:
        original = file.stem if file.stem in bundled else _DEFAULT_EXPERIMENT
    if original not in bundled:
        hint = suggest(original, bundled)
        raise InputError(f"there is no bundled experiment {original!r}. {hint}").at("--from")
    write_new_file(file, bundled[original].read_text(encoding="utf-8"))


def write_plugin(folder_name: str, registry: Registry) -> list[Path]:
    """Writes a package with one model, its test and an experiment, into a new or empty folder.

    Returns the files, with the experiment last.
    """
    name = _plugin_name(folder_name)
    folder = Path(folder_name)
    if not _is_new_or_empty(folder):
        raise _taken(folder)
    if name in _taken_names(registry):
        raise InputError(f"gpurun or a plugin already uses the name {name!r}. Choose another.")

    values = {"name": name, "module": "gpurun_" + name.replace("-", "_")}
    files = []
    for template_name, target in _PLUGIN_FILES.items():
        template = (_HERE / "plugin" / f"{template_name}.tmpl").read_text(encoding="utf-8")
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


def _taken_names(registry: Registry) -> set[str]:
    """Returns the names that a new plugin and its model cannot have."""
    # gpurun-torch and gpurun_builtin are gpurun's own.
    names = {"gpurun", "torch", "builtin"}
    names |= {entry.component.name for entry in registry.of_kind("model")}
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
