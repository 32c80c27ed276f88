"""Writes the report's file."""

from collections.abc import Sequence
from pathlib import Path

from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.store import catalog, saving


def write(root: Path, references: Sequence[str], output: Path) -> list[Path]:
    """Returns the folders that the page is about."""
    if not references:
        raise InputError('a report needs a run or more, such as "last"')
    option = spelling.either(shell=f"-o {output}", python=f"output {output}")
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{option}: the name must end in .html or .htm")
    with saving.writing(output):
        if output.is_dir():
            raise InputError(f"{option}: that is a folder. Name a file.")
        if not output.parent.is_dir():
            raise InputError(f"{option}: there is no folder {output.parent}. Make it first.")
    folders = list(dict.fromkeys(catalog.find(root, each).resolve() for each in references))
    # Only now, as matplotlib is slow to import.
    from gpurun.views.report.page import render

    page, warnings = render(folders)
    for warning in warnings:
        warn(warning)
    saving.write_bytes(output, page.encode())
    return folders
