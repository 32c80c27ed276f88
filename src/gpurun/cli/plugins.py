import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from gpurun.cli import common
from gpurun.contract.errors import InputError, suggest
from gpurun.views import text

if TYPE_CHECKING:
    from gpurun.registry import Entry, Registry


@common.command
@click.argument("name", required=False)
@click.option(
    "--check", is_flag=True, help="Build and test the components; exit with 1 on a fault."
)
def command(call: common.Call, name: str | None, check: bool) -> None:
    """List every component and failed plugin; with NAME, that component's options."""
    from gpurun.registry import discover

    registry = discover()
    if name and not check:
        described = _described(registry, name)
        call.result(described, lambda: "\n\n".join(map(_options_text, described)))
        return
    entries = _named(registry, name) if name else list(registry.entries)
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
        lines += [
            f"A plugin has the name {e.component.name!r}; the built-in {e.kind} is {e.full_name!r}."
            for e in registry.displaced
        ]
        lines += ["All checks passed."] * (check and not failures)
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
    entries = registry.named(name) or [e for e in registry.entries if e.distribution == name]
    if not entries:
        names = {entry.component.name for entry in registry.entries}
        raise InputError(
            f"there is no component {name!r}. {suggest(name, names)}{registry.excuses}"
        )
    return entries


def _described(registry: "Registry", name: str) -> list[dict[str, Any]]:
    from gpurun.experiment.schema import describe_options
    from gpurun.experiment.settings import BUILT_IN

    core = [
        {
            "kind": kind,
            "name": name,
            "distribution": "gpurun-torch",
            "summary": "",
            "options": describe_options(choices[name]),
        }
        for kind, choices in BUILT_IN.items()
        if name in choices
    ]
    entries = registry.named(name) if core else _named(registry, name)
    return core + [_about(e) | {"options": describe_options(e.component.options)} for e in entries]


def _options_text(described: dict[str, Any]) -> str:
    title = f"{described['kind']} {described['name']} ({described['distribution']})"
    rows = [
        (
            o["name"],
            "choice" if " | " in o["type"] else o["type"],
            "required"
            if o["required"]
            else "-"
            if o["default"] is None
            else text.value(o["default"]),
            f"{o['description']} {o['type'] if ' | ' in o['type'] else ''}",
        )
        for o in described["options"]
    ]
    headers = ("option", "type", "default", "meaning")
    table = text.table(rows, headers, wrap_last=True) if rows else "It has no options."
    heading = text.wrapped(": ".join(filter(None, (title, described["summary"]))), "  ")
    return f"{heading}\n\n{table}"
