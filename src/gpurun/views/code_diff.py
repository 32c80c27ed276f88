"""Formats the differences between runs' stored code as a unified diff, in git's form."""

import difflib
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from gpurun.contract import secrets
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note, warn
from gpurun.store import catalog, files
from gpurun.store.records import Json
from gpurun.usercode import copies, live
from gpurun.views import runs, text

_UNUSUAL_IN_A_NAME = re.compile(r'[\x00-\x20"\\\x7f]')
_NO_FILE = "/dev/null"


def compare(root: Path, references: Sequence[str]) -> Json:
    """Returns the runs' ids, and the diff from the first one's code to each other one's."""
    runs.require_several(references)
    folders = [catalog.find(root, reference) for reference in references]
    kept = [_code_of(folder) for folder in folders]
    lines: list[str] = []
    for folder, code in zip(folders[1:], kept[1:], strict=True):
        for name in sorted(kept[0].keys() | code.keys()):
            labels = (f"{folders[0].name}/{name}", f"{folder.name}/{name}")
            lines += _file_diff(kept[0].get(name), code.get(name), *map(_quoted, labels))
    if not any(kept):
        note("These runs have no code of yours.")
    elif not lines:
        note("These runs have the same code.")
    diff = "".join(lines)
    masked = _masked(diff, [content for code in kept for content in code.values()])
    if masked != diff:
        warn("A secret in the code is masked, so `patch` may refuse the lines around it.")
    return {"runs": [folder.name for folder in folders], "diff": masked}


def _masked(diff: str, contents: Sequence[str]) -> str:
    """Masks the secrets that the code spells out. Mere code, as `token=args.token`, is none."""
    constants = []
    for content in contents:
        constants += [each for _, each in copies.secrets_in(content.encode(errors="replace"))]
    comments = re.findall(r"#.*", diff)
    if not constants and secrets.masked(comments) == comments:
        return diff
    # Beside the constants, whose names tell which values to seek.
    masked: str = secrets.masked([constants, diff])[1]
    return masked


def _code_of(folder: Path) -> dict[str, str]:
    """Reads a run's code. Bytes that are no UTF-8 are kept, as surrogates."""
    catalog.read(folder)
    try:
        contents = copies.read_kept(folder)
        for path in folder.glob(live.OTHERS):
            contents[live.OTHERS] = path.read_bytes()
    except OSError as error:
        raise files.unreadable(Path(error.filename), error.strerror) from error
    if any(not (folder / name).resolve().is_relative_to(folder.resolve()) for name in contents):
        raise InputError(f"the code in {folder} has a link that leads out of the run")
    contents = copies.renumbered(contents)
    return {name: each.decode(errors="surrogateescape") for name, each in contents.items()}


def _quoted(name: str) -> str:
    """Quotes a file's name as git does, where `patch` would not find its end."""
    escaped = _UNUSUAL_IN_A_NAME.sub(lambda found: f"\\{ord(found[0]):03o}", name)
    if escaped == name:
        return name
    return f'"{escaped}"'


def _file_diff(old: str | None, new: str | None, old_label: str, new_label: str) -> Iterator[str]:
    """Yields the lines for one file. None stands for a file that the run lacks."""
    if old == new:
        return
    yield f"diff --git {old_label} {new_label}\n"
    if old is None:
        yield "new file mode 100644\n"
        old_label = _NO_FILE
    if new is None:
        yield "deleted file mode 100644\n"
        new_label = _NO_FILE
    if new is None and not old:
        # git's digest of an empty file, without which `patch` would keep that.
        yield "index e69de29..0000000\n"
    for line in difflib.unified_diff(_lines(old), _lines(new), old_label, new_label):
        yield line
        if not line.endswith("\n"):
            yield "\n\\ No newline at end of file\n"


def _lines(content: str | None) -> list[str]:
    """Splits at line feeds alone, as `patch` does."""
    return io.StringIO(content or "", newline="\n").readlines()


def write(diff: str, stream: TextIO) -> None:
    """Writes a diff byte for byte, or to a terminal without its control characters."""
    if stream.isatty():
        stream.write(text.printable(diff.replace("\r\n", "\n").expandtabs()))
    else:
        stream.buffer.write(diff.encode(errors="surrogateescape"))
    stream.flush()
