"""The stored formats' numbers, the reading of stored JSON, and the errors for a bad file."""

import json
from pathlib import Path
from typing import Any, NoReturn, Self

from gpurun.contract.errors import InputError

FORMAT = 1
CHECKPOINT_FORMAT = 3
_MAX_JSON_BYTES = 256 << 20


class FileError(InputError):
    """A stored file cannot be used.

    The path and the problem are also kept apart, so that a report can name the file without saying
    where the runs are kept.
    """

    path: Path
    problem: str
    """The rest of a sentence that starts with the path."""

    @classmethod
    def about(cls, path: Path, problem: str) -> Self:
        error = cls(f"{path} {problem}")
        error.path = path
        error.problem = problem
        return error


class NewerFormat(FileError):
    """A later release wrote the file."""


def damaged(path: Path, reason: str) -> FileError:
    return FileError.about(path, f"is damaged: {reason}")


def unreadable(path: Path, reason: object) -> FileError:
    return FileError.about(path, f"cannot be read: {reason}")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def parse_json(raw: bytes) -> Any:
    """Parses strict JSON, after any byte order mark. Every fault raises ValueError."""
    try:
        return _DECODER.decode(raw.decode("utf-8-sig"))
    except RecursionError as error:
        raise ValueError("it is nested too deep") from error


def read_json(path: Path) -> dict[str, Any]:
    """Reads a stored JSON object, and checks its format number."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is missing, or is not a file of a usual size")
        value = parse_json(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error.strerror) from error
    except ValueError as error:
        raise unreadable(path, error) from error
    if not isinstance(value, dict):
        raise damaged(path, "it is not a JSON object")
    check_format(value.get("format"), path)
    return value


def check_format(number: object, path: Path, newest: int = FORMAT) -> None:
    """Refuses a format number that is missing, or is newer than this release reads."""
    if type(number) is not int or number < 1:
        raise FileError.about(path, "is damaged, or is not gpurun's: it has no format number")
    if number > newest:
        raise NewerFormat.about(
            path,
            f"has format {number}, and this gpurun reads up to format {newest}. Upgrade gpurun.",
        )
