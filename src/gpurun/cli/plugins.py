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


@common.command
@click.argument("name", required=False)
@click.option(
    "--check", is_flag=True, help="Build and test the components; exit with 1 on a fault."
)
def plugins(call: common.Call, name: str | None, check: bool) -> None:
    """List every component and failed plugin; with NAME, that component's options."""
    from gpurun.components.registry import discover

    registry = discover()
    if name and not check:
        described = _described(registry, name)
        call.result(described, lambda: "\n\n".join(map(_options_text, described)))
        return
    entries = _named(registry, name) if name else registry.installed
    failures = [asdict(failure) for failure in registry.failures]
    if check:
        from gpurun.conformance import faults

        failures += [
            {"plugin": entry.component.name, "distribution": entry.distribution, "cause": fault}
            for entry in entries
            for fault in faults(entry.kind, entry.component, None)
        ]
    components = [_about(entry) for entry in entries]

    def as_text() -> str:
        rows = [(c["kind"], c["name"], c["distribution"], c["summary"]) for c in components]
        lines = [f"Failed: {f['plugin']} ({f['distribution']}): {f['cause']}" for f in failures]
        table = text.table(rows, ("kind", "name", "distribution", "summary"), wrap_last=True)
        lines += registry.clash_notes(registry.entries)
        if check and not failures:
            lines.append("All checks passed.")
        return "\n\n".join([table, *(text.wrapped(line, "  ") for line in lines)])

    call.result({"components": components, "failures": failures}, as_text)
    if check and failures:
        sys.exit(1)


def _about(entry: "Entry") -> dict[str, Any]:
    return {
        "kind": entry.kind,
        "name": entry.component.name,
        "distribution": entry.distribution,
        "summary": entry.component.summary,
    }


def _named(registry: "Registry", name: str) -> list["Entry"]:
    entries = registry.named(name) or [e for e in registry.installed if e.distribution == name]
    if not entries:
        names = {entry.component.name for entry in registry.entries}
        raise InputError(
            f"there is no component {name!r}. {suggest(name, names)}{registry.load_failures}"
        )
    return entries


def _described(registry: "Registry", name: str) -> list[dict[str, Any]]:
    from gpurun.config.schema import describe_options

    entries = _named(registry, name)
    return [_about(e) | {"options": describe_options(e.component.options)} for e in entries]


def _default(option: dict[str, Any]) -> str:
    if option["required"]:
        return "required"
    return "-" if option["default"] is None else text.value(option["default"])


def _options_text(described: dict[str, Any]) -> str:
    title = f"{described['kind']} {described['name']} ({described['distribution']})"
    rows = [
        (
            o["name"],
            "choice" if " | " in o["type"] else o["type"],
            _default(o),
            f"{o['description']} {o['type'] if ' | ' in o['type'] else ''}",
        )
        for o in described["options"]
    ]
    headers = ("option", "type", "default", "meaning")
    table = text.table(rows, headers, wrap_last=True) if rows else "It has no options."
    heading = text.wrapped(": ".join(filter(None, (title, described["summary"]))), "  ")
    return f"{heading}\n\n{table}"


@common.command
def schema(call: common.Call) -> None:
    """Print the JSON Schema of experiment files, installed plugins included."""
    from gpurun.components.registry import discover
    from gpurun.config.schema import experiment_schema

    schema = experiment_schema(discover())
    call.result(schema, lambda: json.dumps(schema, indent=2))
