"""What the commands share: options, the two output streams, and exit statuses."""

import functools
import json
import os
import shlex
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click
from click.shell_completion import CompletionItem

from gpurun.cli import paths
from gpurun.contract import messages, secrets
from gpurun.contract.errors import InputError, Interrupted
from gpurun.process.ranks import Ranks
from gpurun.usercode.importing import modules_restored
from gpurun.views import text

if TYPE_CHECKING:
    from gpurun.config.source import Flag
    from gpurun.process.context import RunContext
    from gpurun.views.progress import Terminal

Decorator = Callable[[Callable[..., Any]], Any]

set_option = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a key. Repeatable."
)
script_args_argument = click.argument("script_args", nargs=-1, metavar="[-- ARGS]")
device_option = click.option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:1, mps, ...")
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print the result as CSV.")


@dataclass(kw_only=True)
class Call:
    """One invocation of a command: its shared options, and where its output goes."""

    stdout: TextIO
    """For the result alone."""
    as_json: bool
    quiet: bool
    given_runs_dir: str | None
    may_relaunch: bool

    @property
    def runs_dir(self) -> Path:
        from gpurun.store import catalog

        return catalog.runs_dir(self.given_runs_dir)

    @functools.cached_property
    def terminal(self) -> "Terminal":
        """Shows progress and messages. A command that has none is spared its imports."""
        from gpurun.views.progress import Terminal

        return Terminal(quiet=self.quiet or not _is_leading_rank())

    def show_message(self, message: messages.Message) -> None:
        self.terminal.show(message)

    def context(self) -> "RunContext":
        """Loads the plugins, and returns what a run needs from this process."""
        from gpurun.components.registry import discover
        from gpurun.process.context import RunContext

        return RunContext(
            registry=discover(),
            runs_dir=self.runs_dir,
            observer=self.terminal,
            owns_process=True,
            may_relaunch=self.may_relaunch,
        )

    def print_result(self, value: Any, as_text: Callable[[], str]) -> None:
        """Prints the value with --json, and otherwise the text. Only one rank does."""
        if not _is_leading_rank():
            return
        if self.as_json:
            print(json.dumps(value, indent=2, allow_nan=False), file=self.stdout, flush=True)
        else:
            print(as_text(), file=self.stdout, flush=True)


def _is_leading_rank() -> bool:
    return Ranks.from_environment().leads


def print_to_stderr(message: str) -> None:
    """Prints a message, folded to the terminal's width if there is a terminal."""
    if sys.stderr.isatty():
        print(text.wrapped(message), file=sys.stderr, flush=True)
    else:
        print(text.printable(message), file=sys.stderr, flush=True)


class _Command(click.Command):
    """Points to --set when an unknown flag, such as --epochs, is an experiment's key."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click takes the words out of the list.
        words = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            takes_keys = any("--set" in parameter.opts for parameter in self.params)
            assignment = takes_keys and _as_assignment(error.option_name, words)
            if not assignment:
                raise
            advice = f"Write --set {assignment}."
            if any(word.endswith(".py") for word in words):
                advice += " A script's own arguments go after `--`."
            raise click.UsageError(f"No such option: {error.option_name}. {advice}", ctx) from None


def _as_assignment(flag: str, words: list[str]) -> str | None:
    """Returns the KEY=VALUE that an unknown flag among the words seems to mean."""
    from gpurun.config.settings import key_called

    key = key_called(flag.removeprefix("--").replace("-", "_"))
    if not key:
        return None
    value = "VALUE"
    for word, next_word in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith(f"{flag}="):
            value = word.removeprefix(f"{flag}=")
        elif word == flag and not next_word.startswith("--"):
            value = next_word
    return shlex.quote(f"{key}={secrets.masked(value, key)}")


def command(function: Callable[..., None]) -> click.Command:
    """Makes a click command of a function whose first argument is a Call.

    The command gains --json, --runs-dir and --debug. These go into the Call and not to the
    function, and so does --quiet, where the command has it.
    """

    @functools.wraps(function)
    def invoke(
        as_json: bool, debug: bool, runs_dir: str | None, quiet: bool = False, **arguments: Any
    ) -> None:
        # --debug and --runs-dir may also come before the command's name.
        root = click.get_current_context().find_root()
        root_options = root.params
        debug = debug or root_options.get("debug", False)
        runs_dir = runs_dir or root_options.get("runs_dir")
        as_csv = arguments.get("as_csv", False)
        with exiting_on_error(debug), _reserved_stdout(as_json or as_csv) as stdout:
            if as_json and as_csv:
                raise InputError("give --json or --csv, not both")
            call = Call(
                stdout=stdout,
                as_json=as_json,
                quiet=quiet,
                given_runs_dir=runs_dir,
                may_relaunch=root.obj == "program",
            )
            with messages.sent_to(call.show_message), modules_restored():
                function(call, **arguments)

    click_command = click.command(cls=_Command)(invoke)
    click_command.params += [
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."),
        click.Option(["--runs-dir"], metavar="FOLDER", help="Where runs are kept."),
        click.Option(["--debug"], is_flag=True, help="Show an error's whole traceback."),
    ]
    return click_command


@contextmanager
def _reserved_stdout(is_for_a_program: bool) -> Iterator[TextIO]:
    """Yields standard output, and sends what plugins and the user's code print to standard error.

    When a program will read the result, what child processes and C libraries print goes there too.
    """
    stdout = sys.stdout
    is_real = stdout is sys.__stdout__
    with redirect_stdout(sys.stderr):
        if not (is_for_a_program and is_real and sys.stderr):
            yield stdout
            return
        with os.fdopen(os.dup(1), "w", encoding=stdout.encoding, errors=stdout.errors) as reserved:
            os.dup2(2, 1)
            try:
                yield reserved
            finally:
                os.dup2(reserved.fileno(), 1)


@contextmanager
def exiting_on_error(debug: bool) -> Iterator[None]:
    """Turns an exception or an interruption into a message and an exit status."""
    try:
        yield
    except KeyboardInterrupt as interruption:
        if _is_leading_rank():
            reason = str(interruption) or "Stopped."
            print_to_stderr(f"\n{reason}")
        if isinstance(interruption, Interrupted):
            sys.exit(128 + interruption.signal_number)
        sys.exit(130)
    except (BrokenPipeError, click.ClickException, click.Abort, click.exceptions.Exit):
        raise
    except Exception as error:
        from gpurun.process.explain import explain

        if debug:
            traceback.print_exception(error)
        explained = explain(error)
        print_to_stderr(f"Error: {explained}")
        sys.exit(explained.exit_status)


def refuse_script_args(file: Path | str | None, script_args: Sequence[str]) -> None:
    """Refuses a script's arguments beside an experiment's file, which has settings of its own."""
    from gpurun.config.files import is_script

    if script_args and not is_script(file):
        raise InputError(
            f"only a script takes arguments, such as {script_args[0]!r}. "
            "Change an experiment's keys with --set, as in --set train.epochs=3."
        )


def overrides(
    assignments: Iterable[str], script_args: Sequence[str] = (), **shorthands: object
) -> dict[str, "Flag"]:
    """Returns the overrides that --set and the flags that stand for keys give, by their keys."""
    from gpurun.config.literals import guess
    from gpurun.config.source import SHORTHANDS, Flag, clash, split_assignment

    given = []
    for assignment in assignments:
        key, typed = split_assignment(assignment, "--set")
        given.append((key, Flag(f"--set {key}={typed:.200}", typed)))
    for name, value in shorthands.items():
        if value not in (None, ""):
            given.append((SHORTHANDS[name], Flag(f"--{name} {value}", str(value))))
    if script_args:
        typed = json.dumps(script_args, ensure_ascii=False)
        given.append(("script_args", Flag("the arguments after --", typed)))
    flags: dict[str, Flag] = {}
    for key, flag in given:
        first = flags.setdefault(key, flag)
        if guess(first.text) != guess(flag.text):
            raise clash(first.shown, flag.shown, key)
    return flags


def run_argument(name: str = "run", **settings: Any) -> Decorator:
    """Declares an argument that names a stored run, which the shell can complete."""
    return click.argument(name, shell_complete=_complete_run, callback=paths.expand, **settings)


def _complete_run(context: click.Context, parameter: object, start: str) -> list[CompletionItem]:
    from gpurun.store import catalog

    runs_dir = catalog.runs_dir(context.params.get("runs_dir"))
    ids = [folder.name for folder in runs_dir.glob("*") if folder.is_dir()]
    return [CompletionItem(name) for name in ["last", *ids] if name.startswith(start)]
