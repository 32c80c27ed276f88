"""Runs one of the user's files as a module, under the guard, and finds what it has defined."""

import ast
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from gpurun.contract.errors import InputError, suggest
from gpurun.contract.messages import note
from gpurun.usercode import syntax
from gpurun.usercode.rules import Rules, Stop, TrainingStarts

MAIN = "__main__"
"""Before a name, it stands for the variables of the file when that is run as a script."""


def run(module: ModuleType, tree: ast.Module, file: Path, rules: Rules | None) -> None:
    """Runs a file's code in the module. Without rules, it runs as under plain Python."""
    names = vars(module)
    names.update(__gpurun_file__=str(file), __gpurun_rules__=rules)
    if rules:
        names["__gpurun_training_starts__"] = TrainingStarts
        syntax.let_through(tree, "__gpurun_training_starts__")
    if rules and rules.as_script:
        syntax.pass_main_tests(tree)
    code = compile(tree, str(file), "exec", dont_inherit=True)
    if not rules:
        exec(code, names)
        return
    from gpurun.usercode.guard import Guard

    with Guard(names, tree, rules) as guard:
        exec(code, names)
    if guard.stop:
        later = {name: line for name, line in syntax.bindings(tree) if line >= guard.stop.top_line}
        names.update(__gpurun_stop__=guard.stop, __gpurun_bound_later__=later)
        note(f"The script's own training is skipped: its import stops at {guard.stop.place}.")


def stop_of(module: ModuleType) -> Stop | None:
    stop: Stop | None = vars(module).get("__gpurun_stop__")
    return stop


def bound_later(module: ModuleType) -> Mapping[str, int]:
    """Returns the globals that the file would have bound after its stop, each with a line."""
    names: Mapping[str, int] = vars(module).get("__gpurun_bound_later__", {})
    return names


def find(module: ModuleType, attribute: str, label: str) -> Any:
    """Returns what a dotted name stands for in a module. `label` is what errors call that."""
    first, *inner = attribute.split(".")
    stop = stop_of(module)
    found: Any = module
    if first == MAIN and inner:
        found = stop.variables if stop else vars(module)
    elif stop and first in bound_later(module):
        raise InputError(_describe_bound_later(module, stop, first, label))
    else:
        inner.insert(0, first)
    for name in inner:
        found = _member(found, name, label)
    return found


def _describe_bound_later(module: ModuleType, stop: Stop, name: str, label: str) -> str:
    line = bound_later(module)[name]
    stops = f"The import stops at {stop.place}, where training begins."
    if not hasattr(module, name):
        return f"{label} makes {name!r} only at line {line}. {stops} Move it above the training."
    return (
        f"{label} binds {name!r} again at line {line}. {stops} "
        f"For the value that it has there, write {MAIN}.{name} after the colon."
    )


def _member(owner: Any, name: str, label: str) -> Any:
    """Returns a key of a dict, an item of a list, or else an attribute."""
    choices = dir(owner)
    if isinstance(owner, dict):
        if name in owner:
            return owner[name]
        choices = list(map(str, owner))
    if isinstance(owner, list | tuple) and name.isdecimal() and int(name) < len(owner):
        return owner[int(name)]
    if hasattr(owner, name):
        return getattr(owner, name)
    public = [choice for choice in choices if not choice.startswith("_")]
    raise InputError(f"{label} has no {name!r}. {suggest(name, public)}")
