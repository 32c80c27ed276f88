"""A table's file as lines of text, whatever its encoding and line ends."""

import codecs
import re
from pathlib import Path

import gpurun
from gpurun_builtin.datasets import files
from gpurun_builtin.datasets.table.errors import TableError

MAX_BYTES = 2 * files.GIB
MAX_LINES = 20_000_000
MAX_CELLS = 1_000_000_000
DELIMITERS = ",;\t|"
SEPARATOR = "\x1f"
"""Never in the lines, so it can stand between cells without quoting."""

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}


def read_lines(path: Path, encoding: str | None, notes: list[str]) -> list[str]:
    text = _decode(path, _read_bytes(path), encoding, notes)
    for old, new in (("\r\n", "\n"), ("\r", "\n"), (SEPARATOR, " ")):
        text = text.replace(old, new)
    for invisible in "\0\x1a\ufeff\u200b":  # Padding, DOS's end mark, and zero-width spaces.
        text = text.replace(invisible, "")
    text = re.sub(r"\x1b\[[\d;]*m", "", text)  # Colours, in text copied from a terminal.
    if text.count("\n") > MAX_LINES:
        raise gpurun.InputError(f"{path} is over the limit of {MAX_LINES:,} lines.")
    return text.split("\n")


def _read_bytes(path: Path) -> bytes:
    # Measured before it is kept, so that what is over a limit takes no memory.
    size = 0
    for chunk in files.chunks(path):
        size += len(chunk)
        if max(size, path.stat().st_size) > MAX_BYTES:
            raise gpurun.InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes of text.")
    if size > MAX_CELLS:
        lines = cells = 0
        for chunk in files.chunks(path):
            lines += chunk.count(b"\n")
            cells += max(map(chunk.count, DELIMITERS.encode()))
        if lines > MAX_LINES:
            raise gpurun.InputError(f"{path} is over the limit of {MAX_LINES:,} lines.")
        if lines + cells > MAX_CELLS:
            raise gpurun.InputError(f"{path} is over the limit of {MAX_CELLS:,} cells.")
    return b"".join(files.chunks(path))


def _decode(path: Path, content: bytes, encoding: str | None, notes: list[str]) -> str:
    for magic, kind in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise gpurun.InputError(f"{path} is {kind}, not text. Save the table as CSV.")
    known = _marked_encoding(content) or encoding
    try:
        return content.decode(known or "utf-8")
    except UnicodeDecodeError as error:
        # Some valid UTF-8 beside the invalid bytes means a mixture, or a multi-byte encoding.
        if not known and content.decode("utf-8", "ignore").isascii():
            text = content.decode("cp1252", "replace")
            if "\ufffd" not in text:
                notes.append(f"{path.name} is not UTF-8: read as Windows-1252 (dataset.encoding).")
                return text
        line = content.count(b"\n", 0, error.start) + 1
        raise TableError(
            f"{path}, line {line}: the text is not valid {known or 'UTF-8'}. Save it as UTF-8.",
            "Or set dataset.encoding.",
        ) from error
    except (LookupError, ValueError) as error:
        raise gpurun.InputError(f"dataset.encoding: {error}.") from error


def _marked_encoding(content: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = content[0:2000:2], content[1:2000:2]
    for encoding, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > len(high) / 2 and low.count(0) < len(low) / 10:
            return encoding
    return None
