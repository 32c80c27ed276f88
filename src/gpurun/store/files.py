"""The stored format's number, and reading that survives a damaged file."""

import json
from pathlib import Path
from typing import Any, NoReturn

from gpurun.contract.errors import InputError

FORMAT = 1
_MAX_JSON_BYTES = 256 << 20
_ABSENT = object()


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


def check_format(number: object, path: Path) -> None:
    if type(number) is not int or number < 1:
        raise InputError(f"{path} is damaged, or is not gpurun's: it has no format number")
    if number > FORMAT:
        raise NewerFormat(
            f"{path} has format {number}, and this gpurun reads up to format {FORMAT}. "
            "Upgrade gpurun."
        )


def check_shape(value: Any, shape: Any, path: Path, key: str = "") -> None:
    """`shape` is a type or a union, [shape of each item], or {key or ...: shape}.

    A key that ends in "?" may be absent, and ... stands for every key.
    """
    if isinstance(shape, dict) and isinstance(value, dict):
        for name, inner in shape.items():
            if name is ...:
                for item in value.values():
                    check_shape(item, inner, path, key)
            elif (field := name.rstrip("?")) in value or field == name:
                check_shape(value.get(field, _ABSENT), inner, path, f"{key}.{field}".lstrip("."))
    elif isinstance(shape, list) and isinstance(value, list):
        for item in value:
            check_shape(item, shape[0], path, key)
    elif isinstance(shape, dict | list) or not isinstance(value, shape) or _absurd(value):
        raise InputError(f"{path} is damaged: {key} is missing or of the wrong kind")


def _absurd(value: Any) -> bool:
    return value is _ABSENT or (isinstance(value, int | float) and not -1.7e308 < value < 1.7e308)
