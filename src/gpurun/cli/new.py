"""The commands `new experiment` and `new plugin`."""

from pathlib import Path

import click

from gpurun import scaffold
from gpurun.cli import common
from gpurun.components.registry import discover


@common.command
@click.argument("name")
@click.option(
    "--from",
    "original",
    metavar="NAME",
    help=f"The one to copy: {', '.join(scaffold.bundled_experiments())}. "
    "Default: the one called NAME, or else xor.",
)
def experiment(call: common.Call, name: str, original: str | None) -> None:
    """Write NAME.toml, a copy of a bundled experiment."""
    file = scaffold.write_experiment(name, original)
    _print_written(call, file, files=[file], next_steps=[f"gpurun exp {file}"])


@common.command
@click.argument("name")
def plugin(call: common.Call, name: str) -> None:
    """Write the folder NAME, a package with a model and its test."""
    files = scaffold.write_plugin(name, discover())
    experiment_file = files[-1]
    next_steps = [
        f"cd {name}",
        "pip install -e . pytest",
        f"gpurun exp {experiment_file.name}",
        "pytest",
    ]
    _print_written(call, Path(name), files=files, next_steps=next_steps)


def _print_written(call: common.Call, path: Path, files: list[Path], next_steps: list[str]) -> None:
    result = {
        "path": str(path.absolute()),
        "files": [str(file.absolute()) for file in files],
        "next": next_steps,
    }
    call.print_result(result, lambda: "\n  ".join([f"Wrote {path}. Next:", *next_steps]))


new = click.Group(
    "new",
    commands=[experiment, plugin],
    help="Write an experiment or a plugin to start from.",
)
