"""The stored formats' numbers, and reading that survives a damaged file."""

import json
from pathlib import Path
from typing import Any, NoReturn

from gpurun.contract.errors import InputError

FORMAT = 1
CHECKPOINT_FORMAT = 2
_MAX_JSON_BYTES = 256 << 20


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def parse_json(raw: bytes) -> Any:
    try:
        return _DECODER.decode(raw.decode("utf-8-sig"))
    except RecursionError as error:
        raise ValueError("it is nested too deep") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is missing, or is not a file of a usual size")
        value = parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} is damaged: it is not a JSON object")
    check_format(value.get("format"), path)
    return value


class NewerFormat(InputError):
    pass


def check_format(number: object, path: Path, newest: int = FORMAT) -> None:
    if type(number) is not int or number < 1:
        raise InputError(f"{path} is damaged, or is not gpurun's: it has no format number")
    if number > newest:
        raise NewerFormat(
            f"{path} has format {number}, and this gpurun reads up to format {newest}. "
            "Upgrade gpurun."
        )
