"""Spells the options that a message names: as flags for a command, as keywords for Python.

The command line's spelling holds unless a function of the Python API is running.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_python: ContextVar[bool] = ContextVar("is_python", default=False)


def is_python() -> bool:
    return _is_python.get()


@contextmanager
def for_python(is_wanted: bool = True) -> Iterator[None]:
    token = _is_python.set(is_wanted)
    try:
        yield
    finally:
        _is_python.reset(token)


def either(*, shell: str, python: str) -> str:
    return python if is_python() else shell


def name(keyword: str) -> str:
    """Spells an option's bare name: `--runs-dir` or `runs_dir`."""
    return either(shell="--" + keyword.replace("_", "-"), python=keyword)


def option(keyword: str, value: object = "") -> str:
    """Spells an option that takes a value: `--seeds 5` or `seeds=5`."""
    return either(shell=f"{name(keyword)} {value}".rstrip(), python=f"{keyword}={value}")


def switch(keyword: str) -> str:
    """Spells an option that is turned on: `--profile` or `profile=True`."""
    return either(shell=name(keyword), python=f"{keyword}=True")


def device(device_name: str) -> str:
    """Spells the choice of a device: `--device cpu` or `device="cpu"`."""
    return either(shell=f"--device {device_name}", python=f"device={json.dumps(device_name)}")


def override(key: str, value: object) -> str:
    """Spells an override: `--set train.epochs=3` or `overrides={"train.epochs": 3}`."""
    return either(shell=f"--set {key}={value}", python=f'overrides={{"{key}": {value}}}')


def command(command_name: str) -> str:
    """Spells a command's name: `gpurun sweep` in backticks, or gpurun.sweep."""
    return either(shell=f"`gpurun {command_name}`", python=f"gpurun.{command_name}")


def call(function_name: str, argument: str, *keywords: str) -> str:
    """Spells a call to paste into Python: `gpurun.resume("1a-xor", jobs=2)`."""
    literal = json.dumps(argument, ensure_ascii=False)
    return f"gpurun.{function_name}({', '.join([literal, *keywords])})"
