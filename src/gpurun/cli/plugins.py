"""The commands `plugins` and `schema`, which describe the installed components."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from gpurun.cli import common
from gpurun.contract.errors import InputError, suggest
from gpurun.views import text

if TYPE_CHECKING:
    from gpurun.components.registry import Entry, Registry

Json = dict[str, Any]

_COMPONENT_COLUMNS = ("kind", "name", "distribution", "summary")
_OPTION_COLUMNS = ("option", "type", "default", "meaning")


@common.command
@click.argument("name", required=False)
@click.option("--check", is_flag=True, help="Try what is listed; exit with 1 on a fault.")
def plugins(call: common.Call, name: str | None, check: bool) -> None:
    """List the components, experiments and failed plugins; with NAME, describe that one."""
    from gpurun.components.registry import discover

    registry = discover()
    if not name:
        _print_components(call, registry, list(registry.installed), check)
    elif check:
        _print_components(call, registry, _find_entries(registry, name), check)
    else:
        _print_options(call, _find_entries(registry, name))


@common.command
def schema(call: common.Call) -> None:
    """Print the JSON Schema of experiment files, installed plugins included."""
    from gpurun.components.registry import discover
    from gpurun.config.schema import experiment_schema

    result = experiment_schema(discover())
    call.print_result(result, lambda: json.dumps(result, indent=2))


def _find_entries(registry: "Registry", name: str) -> list["Entry"]:
    """Returns the components with this name, or else those of the distribution with it."""
    entries = registry.named(name)
    if not entries:
        entries = [entry for entry in registry.installed if entry.distribution == name]
    if not entries:
        names = {entry.component.name for entry in registry.entries}
        raise InputError(
            f"there is no component {name!r}. {suggest(name, names)}{registry.load_failures}"
        )
    return entries


def _describe(entry: "Entry") -> Json:
    return {
        "kind": entry.kind,
        "name": entry.component.name,
        "distribution": entry.distribution,
        "summary": entry.component.summary,
    }


def _print_components(
    call: common.Call, registry: "Registry", entries: list["Entry"], check: bool
) -> None:
    """Prints a table of the components, and the failures. With `check`, it tests them first."""
    components = [_describe(entry) for entry in entries]
    failures = [asdict(failure) for failure in registry.failures]
    if check:
        failures += _check(entries)
    footnotes = [
        f"Failed: {failure['plugin']} ({failure['distribution']}): {failure['cause']}"
        for failure in failures
    ]
    footnotes += registry.clash_notes(registry.entries)
    if check and not failures:
        footnotes.append("All checks passed.")
    result = {"components": components, "failures": failures}
    call.print_result(result, lambda: _components_text(components, footnotes))
    if check and failures:
        sys.exit(1)


def _check(entries: list["Entry"]) -> list[Json]:
    """Builds and tests the components, and returns each fault in the form of a load failure."""
    from gpurun.conformance import faults

    failures = []
    for entry in entries:
        for fault in faults(entry.kind, entry.component, None):
            failures.append(
                {"plugin": entry.component.name, "distribution": entry.distribution, "cause": fault}
            )
    return failures


def _components_text(components: list[Json], footnotes: list[str]) -> str:
    rows = []
    for component in components:
        rows.append([component[column] for column in _COMPONENT_COLUMNS])
    table = text.table(rows, _COMPONENT_COLUMNS, wrap_last=True)
    paragraphs = [text.wrapped(footnote, "  ") for footnote in footnotes]
    return "\n\n".join([table, *paragraphs])


def _print_options(call: common.Call, entries: list["Entry"]) -> None:
    from gpurun.config import toml_file
    from gpurun.config.schema import describe_options

    components = []
    for entry in entries:
        component = _describe(entry)
        component["options"] = describe_options(entry.component.options)
        if entry.kind == "experiment":
            component["path"] = str(entry.file)
            component["text"], _ = toml_file.read_text(entry.file)
        components.append(component)
    call.print_result(components, lambda: "\n\n".join(map(_options_text, components)))


def _options_text(component: Json) -> str:
    title = f"{component['kind']} {component['name']} ({component['distribution']})"
    if component["summary"]:
        title += f": {component['summary']}"
    heading = text.wrapped(title, "  ")
    name = component["name"]
    if component["kind"] == "experiment":
        usage = f"`gpurun exp {name}` runs it, and `gpurun new experiment {name}` starts from it."
        return f"{heading}\n\n{usage}\nIts file is {component['path']}:\n\n{component['text']}"
    if component["kind"] == "command":
        return f"{heading}\n\n`gpurun {name} --help` describes it."
    if not component["options"]:
        return f"{heading}\n\nIt has no options."
    rows = [_option_row(option) for option in component["options"]]
    table = text.table(rows, _OPTION_COLUMNS, wrap_last=True)
    return f"{heading}\n\n{table}"


def _option_row(option: Json) -> tuple[str, str, str, str]:
    """Returns an option's cells. A list of choices goes in the last, which can be folded."""
    type_name = option["type"]
    choices = ""
    if " | " in type_name:
        choices = type_name
        type_name = "choice"
    return option["name"], type_name, _default_text(option), f"{option['description']} {choices}"


def _default_text(option: Json) -> str:
    if option["required"]:
        return "required"
    if option["default"] is None:
        return "-"
    return text.value(option["default"])
