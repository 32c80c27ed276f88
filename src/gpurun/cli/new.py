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
    _report(call, file, [file], [f"gpurun exp {file}"])


@common.command
@click.argument("name")
def plugin(call: common.Call, name: str) -> None:
    """Write the folder NAME, a package with a model and its test."""
    files = scaffold.write_plugin(name, discover())
    steps = [f"cd {name}", "pip install -e . pytest", f"gpurun exp {files[-1].name}", "pytest"]
    _report(call, Path(name), files, steps)


def _report(call: common.Call, path: Path, files: list[Path], steps: list[str]) -> None:
    call.result(
        {"path": str(path.absolute()), "files": [str(f.absolute()) for f in files], "next": steps},
        lambda: "\n  ".join([f"Wrote {path}. Next:", *steps]),
    )


new = click.Group(
    commands={"experiment": experiment, "plugin": plugin},
    help="Write an experiment or a plugin to start from.",
)
