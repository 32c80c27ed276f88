"""The command line. A command's module is loaded when it runs, so that --help stays quick."""

import importlib
import io
import sys

import click

COMMANDS = {
    "exp": "Run an experiment.",
    "resume": "Go on with a stopped run or sweep.",
    "bench": "Time devices side by side.",
    "sweep": "Run many trials and rank their settings.",
    "runs": "List the runs.",
    "show": "Inspect a run or a sweep.",
    "compare": "Put runs side by side.",
    "report": "Write one self-contained HTML page.",
    "predict": "Use a trained model on new inputs.",
    "export": "Write a trained model to a file.",
    "new": "Write an experiment or a plugin to start from.",
    "devices": "List the devices, and why one cannot be used.",
    "doctor": "Find out why the GPU is not used.",
    "plugins": "List the components, or show one's options.",
    "schema": "Print the JSON Schema of experiment files.",
}
_MODULES = {
    "exp": "training",
    "resume": "training",
    "sweep": "studies",
    "bench": "studies",
    "runs": "browsing",
    "show": "browsing",
    "compare": "browsing",
    "report": "browsing",
    "predict": "inference",
    "export": "inference",
    "devices": "devices",
    "doctor": "devices",
    "plugins": "plugins",
    "schema": "plugins",
    "new": "new",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"gpurun.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        command.name = cmd_name
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from gpurun.contract.errors import suggest

            is_file = args[0].endswith(".toml") or args[0] in ("run", "train")
            way_out = "Did you mean `gpurun exp FILE`?" if is_file else suggest(args[0], COMMANDS)
            ctx.fail(f"No such command {args[0]!r}. {way_out}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpurun-torch", message="gpurun %(version)s")
@click.option("--debug", is_flag=True, help="Show an error's whole traceback.")
@click.option("--runs-dir", metavar="FOLDER", help="Where runs are kept. Default: ./runs.")
def cli(debug: bool, runs_dir: str | None) -> None:
    """Run PyTorch experiments from a short TOML file, on CPU or CUDA.

    \b
    Start with:
      gpurun new experiment xor
      gpurun exp xor.toml
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file is TOML or CSV, which other programs read as UTF-8. A console that lacks a
        # character shows its code, as standard error does, where click.echo would raise.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    # cli/paths.py expands the arguments that are paths, and no others.
    cli(prog_name="gpurun", windows_expand_args=False)
