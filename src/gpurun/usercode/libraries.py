"""Tells the user's code from the installed libraries'."""

import functools
import sys
import sysconfig
from pathlib import Path
from typing import Any

_INTERPRETERS_FOLDERS = {
    Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib")
}


@functools.lru_cache(maxsize=4096)
def is_installed(path: str) -> bool:
    """Whether a module's file or folder lies among the interpreter's libraries."""
    for folder in Path(path).parents:
        if folder in _INTERPRETERS_FOLDERS or folder.name in ("site-packages", "dist-packages"):
            return True
    return False


def is_editable(module: str | None) -> bool:
    """Whether the module is a notebook, a script, or a file outside the installed libraries."""
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module == "__main__" or (isinstance(file, str) and not is_installed(file))


def is_users(module: str | None) -> bool:
    """Whether the module is editable, and no part of gpurun."""
    return is_editable(module) and str(module).partition(".")[0] != "gpurun"


def is_compiled(package: str) -> bool:
    """Whether a top-level package has imported an extension module, and so cannot be copied."""
    top = getattr(sys.modules.get(package), "__dict__", {})
    names = [package]
    if "__path__" in top:
        prefix = f"{package}."
        names += [name for name in list(sys.modules) if name.startswith(prefix)]
    files = [getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in names]
    return any(isinstance(file, str) and file.endswith((".so", ".pyd")) for file in files)


def installed_name(value: Any) -> str | None:
    """Returns the shortest name, such as torch.optim:SGD, of what an installed library defines."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    if is_users(module):
        return None
    parts = module.split(".")
    for end in range(1, len(parts) + 1):
        package = ".".join(parts[:end])
        if getattr(sys.modules.get(package), name, None) is value:
            return f"{package}:{name}"
    return None


def function_behind(member: Any) -> Any:
    """Returns the function of a static method, a class method or a property; else the member."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    return member
