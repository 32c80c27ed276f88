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
    option = spelling.either(shell=f"-o {output}", python=f"output {output}")
    saving.check_output(output, (".html", ".htm"), option)
    found = [catalog.find(root, reference).resolve() for reference in references]
    folders = list(dict.fromkeys(found))
    # Only now, as matplotlib is slow to import.
    from gpurun.views.report.page import render

    saving.write_bytes(output, render(folders).encode())
    return folders
