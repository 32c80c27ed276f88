"""The commands that plugins add, in the entry-point group `gpurun.commands`."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import metadata

import click

from gpurun.components import entry_points

_RUNS_DIR = "GPURUN_RUNS_DIR"


def summaries(built_in: Collection[str]) -> dict[str, str]:
    """Returns a line of help for each plugin's command, by the name that calls it.

    That is DISTRIBUTION/NAME where a built-in command or another plugin's has the name too.
    """
    points = _points()
    counts = Counter([*built_in, *(point.name for point in points)])
    listed = {}
    for point in points:
        distribution, _ = entry_points.distribution_of(point)
        name = point.name
        if counts[name] > 1:
            name = f"{distribution}/{name}"
        listed[name] = f"From {distribution}."
    return listed


def find(name: str) -> click.Command | None:
    """Returns a stand-in for the command, if a plugin has one of this short or full name."""
    for point in _points():
        distribution, _ = entry_points.distribution_of(point)
        if name in (point.name, f"{distribution}/{point.name}"):
            return _StandIn(name, add_help_option=False)
    return None


def _points() -> list[metadata.EntryPoint]:
    return entry_points.enabled(metadata.entry_points(group=entry_points.COMMANDS))


class _StandIn(click.Command):
    """Imports a plugin's command when it is called, and shows its errors as the built-ins' are."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.args = args
        return args

    def invoke(self, ctx: click.Context) -> None:
        from gpurun.cli.common import exiting_on_error
        from gpurun.components.registry import discover, load_command

        assert self.name
        root = ctx.find_root()
        with exiting_on_error(root.params["debug"]), _runs_kept_in(root.params["runs_dir"]):
            command = load_command(discover().find("command", self.name))
            with command.make_context(self.name, ctx.args, parent=root) as context:
                command.invoke(context)


@contextmanager
def _runs_kept_in(folder: str | None) -> Iterator[None]:
    """Makes --runs-dir hold for the functions of gpurun that the command calls."""
    before = os.environ.get(_RUNS_DIR)
    if folder:
        os.environ[_RUNS_DIR] = folder
    try:
        yield
    finally:
        os.environ.pop(_RUNS_DIR, None)
        if before is not None:
            os.environ[_RUNS_DIR] = before
