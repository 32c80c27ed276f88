"""What the commands share: options, the two output streams, and exit statuses."""

import functools
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click
from click.shell_completion import CompletionItem

from gpurun.cli import paths
from gpurun.contract import messages
from gpurun.contract.errors import InputError, Interrupted
from gpurun.process.ranks import Ranks
from gpurun.views import text

if TYPE_CHECKING:
    from gpurun.config.source import Flag, Source
    from gpurun.process.context import RunContext

Decorator = Callable[[Callable[..., Any]], Any]

set_option = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a key. Repeatable."
)
device_option = click.option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:1, mps, ...")
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print the result as CSV.")


@dataclass(frozen=True)
class Call:
    """One invocation."""

    stdout: TextIO
    as_json: bool
    given_runs_dir: str | None
    cleanup: ExitStack

    @property
    def runs_dir(self) -> Path:
        from gpurun.store import catalog

        return catalog.runs_dir(self.given_runs_dir)

    def context(self, quiet: bool = False) -> "RunContext":
        from gpurun.components.registry import discover
        from gpurun.process.context import RunContext
        from gpurun.views.progress import Terminal

        observer = Terminal(quiet or not Ranks.from_environment().leads)
        self.cleanup.enter_context(messages.sent_to(observer.show))
        return RunContext(
            registry=discover(), runs_dir=self.runs_dir, observer=observer, owns_process=True
        )

    def result(self, value: Any, as_text: Callable[[], str]) -> None:
        if Ranks.from_environment().leads:
            shown = json.dumps(value, indent=2, allow_nan=False) if self.as_json else as_text()
            print(shown, file=self.stdout, flush=True)


def say(message: str) -> None:
    shown = text.wrapped(message) if sys.stderr.isatty() else text.printable(message)
    print(shown, file=sys.stderr, flush=True)


def _show(message: messages.Message) -> None:
    """Shows a message of a command that starts no run."""
    if message.level == "warning":
        say(f"Warning: {message.text}")


def command(function: Callable[..., None]) -> click.Command:
    """Makes a click command of a function whose first argument is a Call."""

    @functools.wraps(function)
    def run(as_json: bool, debug: bool, runs_dir: str | None, **arguments: Any) -> None:
        root = click.get_current_context().find_root().params
        as_csv = arguments.get("as_csv", False)
        with (
            _exit_status(debug or root.get("debug", False)),
            _reserved(as_json or as_csv) as stdout,
            messages.sent_to(_show),
            ExitStack() as cleanup,
        ):
            if as_json and as_csv:
                raise InputError("give --json or --csv, not both")
            function(Call(stdout, as_json, runs_dir or root.get("runs_dir"), cleanup), **arguments)

    made = click.command()(run)
    made.params += [
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."),
        click.Option(["--runs-dir"], metavar="FOLDER", help="Where runs are kept."),
        click.Option(["--debug"], is_flag=True, help="Show an error's whole traceback."),
    ]
    return made


@contextmanager
def _reserved(for_a_program: bool) -> Iterator[TextIO]:
    """Standard output, for the result alone. What plugins and the user's code print goes to stderr.

    When a program will read the result, so does what child processes and C libraries print.
    """
    stdout, is_real = sys.stdout, sys.stdout is sys.__stdout__
    with redirect_stdout(sys.stderr):
        if not (for_a_program and is_real and sys.stderr):
            yield stdout
            return
        with os.fdopen(os.dup(1), "w", encoding=stdout.encoding, errors=stdout.errors) as own:
            os.dup2(2, 1)
            try:
                yield own
            finally:
                os.dup2(own.fileno(), 1)


@contextmanager
def _exit_status(debug: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stop:
        if Ranks.from_environment().leads:
            say(f"\n{str(stop) or 'Stopped.'}")
        sys.exit(128 + stop.signal_number if isinstance(stop, Interrupted) else 130)
    except (BrokenPipeError, click.ClickException):
        raise
    except Exception as error:
        from gpurun.process.explain import explain

        if debug:
            traceback.print_exception(error)
        explained = explain(error)
        say(f"Error: {explained}")
        sys.exit(explained.exit_status)


def overrides(assignments: Iterable[str], device: str | None = None) -> dict[str, "Flag"]:
    from gpurun.config.source import Flag, split_assignment

    pairs = (split_assignment(assignment, "--set") for assignment in assignments)
    flags = {key: Flag(f"--set {key}={value:.200}", value) for key, value in pairs}
    return flags | shorthand("--device", "device.name", device or None)


def shorthand(flag: str, key: str, value: object) -> dict[str, "Flag"]:
    """The override for a flag that stands for a key, if it was given."""
    from gpurun.config.source import Flag

    return {} if value is None else {key: Flag(f"{flag} {value}", str(value))}


@contextmanager
def blaming_flags(source: "Source") -> Iterator[None]:
    """Makes an error name the flag that set its key, where it would name the file."""
    try:
        yield
    except InputError as error:
        if source.label not in error.places:
            raise
        places = list(error.places)
        if error.key and places[-1] == source.label:
            places[-1] = source.blame(error.key)
            error.key = None
        else:
            places[places.index(source.label)] = source.label_with_flags()
        error.places = tuple(places)
        raise


def complete_run(context: click.Context, parameter: object, start: str) -> list[CompletionItem]:
    from gpurun.store import catalog

    root = catalog.runs_dir(context.params.get("runs_dir"))
    names = ["last", *(folder.name for folder in root.glob("*") if folder.is_dir())]
    return [CompletionItem(name) for name in names if name.startswith(start)]


def run_argument(name: str = "run", **settings: Any) -> Decorator:
    return click.argument(name, shell_complete=complete_run, callback=paths.expand, **settings)
