"""The command line. A command's module is loaded when it runs, so that --help stays quick."""

import importlib
import io
import sys
from typing import NamedTuple

import click

from gpurun.cli import plugin_commands
from gpurun.process import hash_seed


class _Listed(NamedTuple):
    module: str
    """The module of this package that defines the command, under the command's name."""
    summary: str


COMMANDS = {
    "exp": _Listed("training", "Run an experiment."),
    "resume": _Listed("training", "Go on with a stopped run or sweep."),
    "bench": _Listed("studies", "Time devices side by side."),
    "sweep": _Listed("studies", "Run many trials and rank their settings."),
    "runs": _Listed("browsing", "List the runs."),
    "show": _Listed("browsing", "Inspect a run or a sweep."),
    "watch": _Listed("browsing", "Follow running runs and sweeps."),
    "tag": _Listed("browsing", "Give a run tags or a note."),
    "rm": _Listed("browsing", "Remove runs, or their checkpoints."),
    "compare": _Listed("browsing", "Put runs side by side."),
    "table": _Listed("browsing", "Print means and deviations over seeds, for a paper."),
    "report": _Listed("browsing", "Write one self-contained HTML page."),
    "predict": _Listed("inference", "Use a trained model on new inputs."),
    "export": _Listed("inference", "Write a trained model to a file."),
    "new": _Listed("new", "Write an experiment or a plugin to start from."),
    "devices": _Listed("devices", "List the devices, and why one cannot be used."),
    "doctor": _Listed("devices", "Find out why the GPU is not used."),
    "plugins": _Listed("plugins", "List the components and experiments, or describe one."),
    "schema": _Listed("plugins", "Print the JSON Schema of experiment files."),
}


class _LazyGroup(click.Group):
    """Lists the commands without importing them, and suggests one for a misspelt name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS, *plugin_commands.summaries(COMMANDS)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return plugin_commands.find(cmd_name)
        module = importlib.import_module(f"gpurun.cli.{COMMANDS[cmd_name].module}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        is_unknown = name not in COMMANDS and not name.startswith("-")
        if is_unknown and not ctx.resilient_parsing and not plugin_commands.find(name):
            ctx.fail(f"No such command {name!r}. {_suggest_command(name, self.list_commands(ctx))}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(name, listed.summary) for name, listed in COMMANDS.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)
        added = plugin_commands.summaries(COMMANDS)
        if added:
            with formatter.section("Commands from plugins"):
                formatter.write_dl(list(added.items()))


def _suggest_command(unknown: str, names: list[str]) -> str:
    from gpurun.contract.errors import suggest

    if unknown.endswith(".toml") or unknown in ("run", "train"):
        return "Did you mean `gpurun exp FILE`?"
    return suggest(unknown, names)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpurun-torch", message="gpurun %(version)s")
@click.option("--debug", is_flag=True, help="Show an error's whole traceback.")
@click.option("--runs-dir", metavar="FOLDER", help="Where runs are kept. Default: ./runs.")
def cli(debug: bool, runs_dir: str | None) -> None:
    """Run PyTorch experiments from a short TOML file, on CPU or CUDA.

    \b
    Start with:
      gpurun exp xor
      gpurun new experiment mine
    """


def main() -> None:
    """Runs the `gpurun` program."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file is TOML or CSV, which other programs read as UTF-8. A console that lacks a
        # character shows its code, as standard error does, where click.echo would raise.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    hash_seed.end_with_the_launcher()
    try:
        # cli/paths.py expands the arguments that are paths, and no others.
        cli(prog_name="gpurun", windows_expand_args=False, obj="program")
    except hash_seed.Relaunch as request:
        hash_seed.relaunch(request.seed)
