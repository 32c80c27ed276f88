"""The commands `new experiment` and `new plugin`."""

from pathlib import Path

import click

from gpurun import scaffold
from gpurun.cli import common
from gpurun.components.registry import discover
from gpurun.contract.errors import InputError
from gpurun.contract.messages import announce


@common.command
@click.argument("name")
@common.script_args_argument
@click.option(
    "--from",
    "original",
    metavar="SCRIPT.py|NAME",
    help="A script to draft it from, or an installed experiment. "
    "Default: the one called NAME, or else xor.",
)
def experiment(
    call: common.Call, name: str, script_args: tuple[str, ...], original: str | None
) -> None:
    """Write NAME.toml: a script's draft, or an installed experiment to edit.

    A script's own arguments go after `--`.
    """
    from gpurun.config.files import is_script

    common.refuse_script_args(original, script_args)
    file = scaffold.new_experiment_file(name)
    next_steps = [f"gpurun exp {file}"]
    if original and is_script(original):
        from gpurun.drafting.draft import draft_script

        call.context().fix_hash_seed()
        draft = draft_script(Path(original), script_args)
        scaffold.write_new_file(file, draft.as_toml())
        announce(draft.as_toml())
        if draft.left_to_write:
            next_steps.insert(0, f"write {' and '.join(draft.left_to_write)} in {file}")
    elif original and original.lower().endswith(".ipynb"):
        raise InputError("export the notebook as a .py file, and give that").at("--from")
    else:
        scaffold.copy_experiment(file, original, discover())
    _print_written(call, file, files=[file], next_steps=next_steps)


@common.command
@click.argument("name")
@click.option(
    "--kind",
    type=click.Choice(scaffold.PLUGIN_KINDS),
    default="model",
    help="What it offers. Default: model.",
)
def plugin(call: common.Call, name: str, kind: str) -> None:
    """Write the folder NAME: a package with a component, an experiment and tests."""
    files = scaffold.write_plugin(name, kind, discover())
    experiment_file = files[-1]
    next_steps = [
        f"cd {name}",
        "pip install -e . pytest",
        f"gpurun exp {experiment_file.stem}",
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
