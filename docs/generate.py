"""Writes the reference pages that come from the source: keys.md, components.md and commands.md."""

import inspect
import json
from collections import defaultdict
from pathlib import Path

import click

from gpurun.cli import COMMANDS, cli
from gpurun.components.registry import DISTRIBUTION, discover
from gpurun.config import settings
from gpurun.config.schema import describe_options

FOLDER = Path(__file__).parent / "reference"
BANNER = "<!-- Written by `make docs`. -->"
DISTRIBUTIONS = (DISTRIBUTION, "gpurun-transformers")
KEY_TABLES = {
    "The top level": settings.Top,
    "`[train]`": settings.Train,
    "`[train.early_stop]`": settings.EarlyStop,
    "`[preprocess]`": settings.Preprocess,
    "`[device]`": settings.DeviceSettings,
    "`[scheduler]`": settings.Scheduling,
    "`[sweep]`": settings.Sweep,
}
ALIASES = ("csv",)
# These options keep stored runs as they were. The changelog has them.
FOR_STORED_RUNS = ("coding", "reading", "version")
COMMON_FLAGS = ("--json", "--runs-dir", "--debug")


def table(headers, rows):
    rule = ["---"] * len(headers)
    lines = []
    for cells in [headers, rule, *rows]:
        escaped = [cell.replace("|", r"\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines)


def grouped_rows(groups):
    """Yields a row for each (title, summary, rows), and then its rows.

    A row that an earlier group has is only named.
    """
    shown = set()
    for title, summary, rows in groups:
        repeated = [f"`{name}`" for name, *cells in rows if tuple(cells) in shown]
        if repeated:
            summary += f" As above: {', '.join(repeated)}."
        yield f"**{title}**", summary
        for _, usage, meaning in rows:
            if (usage, meaning) not in shown:
                shown.add((usage, meaning))
                yield f"`{usage}`", meaning


def option_rows(options):
    """Returns each option's name, its name with its default, and its meaning."""
    rows = []
    for option in describe_options(options):
        name = option["name"]
        meaning = option["description"]
        assert meaning, f"{options.__name__}.{name} has no docstring"
        usage = name
        if option["default"] is not None:
            usage += f"={json.dumps(option['default'], separators=(',', ':'))}"
        if option["required"]:
            meaning = f"Required. {meaning}"
        if name not in FOR_STORED_RUNS:
            rows.append((name, usage, meaning))
    return rows


def keys_page():
    yield "# Keys"
    yield "Each is shown with its default. [Components](components.md) have options of their own."
    for title, options in KEY_TABLES.items():
        rows = [(f"`{usage}`", meaning) for _, usage, meaning in option_rows(options)]
        yield f"## {title}"
        yield table(["key", "meaning"], rows)


def components_page():
    yield "# Components"
    yield "Each option is shown with its default. `gpurun plugins NAME` also gives its type."
    by_kind = defaultdict(list)
    for entry in discover().entries:
        component = entry.component
        if entry.distribution in DISTRIBUTIONS and component.name not in ALIASES:
            group = component.name, f"{component.summary}.", option_rows(component.options)
            by_kind[entry.kind].append(group)
    for kind, groups in by_kind.items():
        yield f"## {kind.capitalize()}"
        yield table([kind, "meaning"], grouped_rows(groups))


def commands_page():
    yield "# Commands"
    yield (
        "With `--json`, a command prints its result as JSON. `--runs-dir` says where runs are "
        "kept, and `--debug` shows an error's whole traceback."
    )
    context = click.Context(cli)
    groups = []
    for name in COMMANDS:
        groups += command_groups(cli.get_command(context, name), context)
    yield table(["command", "meaning"], grouped_rows(groups))


def command_groups(command, parent):
    """Yields the usage, the summary and the flags of a command, or of each of its subcommands."""
    context = click.Context(command, parent, info_name=command.name)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            yield from command_groups(subcommand, context)
        return
    rows = []
    for flag in command.params:
        name = flag.opts[-1]
        if isinstance(flag, click.Option) and name not in COMMON_FLAGS and not flag.hidden:
            usage, _ = flag.get_help_record(context)
            assert flag.help, f"{command.name} {name} has no help"
            rows.append((name, usage, flag.help))
    _, *arguments = command.collect_usage_pieces(context)
    summary, _, _ = inspect.cleandoc(command.help).partition("\n\n")
    yield " ".join([context.command_path, *arguments]).strip(), summary.replace("\n", " "), rows


def pages():
    """Returns the text of each page, by its file."""
    writers = {"keys": keys_page, "components": components_page, "commands": commands_page}
    return {
        FOLDER / f"{name}.md": "\n\n".join([BANNER, *write()]) + "\n"
        for name, write in writers.items()
    }


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, encoding="utf-8")
