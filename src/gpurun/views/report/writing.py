"""Checks a report's arguments, and writes its file. Importing this imports no matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.store import catalog, saving


def write(root: Path, references: Sequence[str], output: Path) -> list[Path]:
    """Writes a page about the runs and sweeps, and returns their folders."""
    if not references:
        raise InputError('a report needs a run or more, such as "last"')
    _check_output(output)
    found = [catalog.find(root, reference).resolve() for reference in references]
    folders = list(dict.fromkeys(found))
    # Only now, as matplotlib is slow to import.
    from gpurun.views.report.page import render

    saving.write_bytes(output, render(folders).encode())
    return folders


def _check_output(output: Path) -> None:
    option = spelling.either(shell=f"-o {output}", python=f"output {output}")
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{option}: the name must end in .html or .htm")
    with saving.writing(output):
        if output.is_dir():
            raise InputError(f"{option}: that is a folder. Name a file.")
        if not output.parent.is_dir():
            raise InputError(f"{option}: there is no folder {output.parent}. Make it first.")
