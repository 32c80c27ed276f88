"""Objects that a Python caller gives in place of names, and the names under which they are stored.

A class or a function whose source is complete is named live/definitions.py:Net, a file that the
run keeps. Anything else is named <live>:Net, which only the caller can supply again.
"""

import functools
import inspect
import itertools
import os
import pkgutil
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpurun.contract.errors import InputError
from gpurun.usercode import definitions, imported
from gpurun.usercode.code_digests import installed_name, is_editable

DEFINITIONS = "live/definitions.py"
_OTHERS = "live/others.txt"
_LIVE = "<live>"
NAMED_IN_TRAIN = ("loss", "objective", "metrics", "step_function", "sampler")
"""The keys of [train] that name a component or code."""
KEYWORDS = (
    "model",
    "dataset",
    "optimizer",
    "optimizers",
    "scheduler",
    "callbacks",
    *NAMED_IN_TRAIN,
)
"""Those by which a caller passes objects again."""
MAX_DEPTH = 32
_MUST_BE_A_CLASS = {
    "torch.optim.optimizer.Optimizer": '{"name": torch.optim.Adam, "lr": 0.001}',
    "torch.optim.lr_scheduler.LRScheduler": '{"name": StepLR, "step_size": 10}',
}

# A worker gets the same data with each job.
_received: dict[str, dict[str, Any]] = {}


def is_live(value: object) -> bool:
    return isinstance(value, str) and value.startswith(f"{_LIVE}:")


def keyword_of(key: str) -> str | None:
    first, second, *_ = *key.split("."), ""
    if first == "train":
        return second if second in NAMED_IN_TRAIN else None
    return first if first in KEYWORDS and first not in NAMED_IN_TRAIN else None


def names_in(
    value: Any, key: str = "", places: tuple[str, ...] = (_LIVE, DEFINITIONS)
) -> Iterator[tuple[str, str]]:
    """The keys that name a caller's object, and those names. `places` come before the colon."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from names_in(item, f"{key}.{name}".lstrip("."), places)
    elif isinstance(value, list):
        for item in value:
            yield from names_in(item, key, places)
    elif isinstance(value, str) and any(value.startswith(f"{place}:") for place in places):
        yield key, value


def unstored(document: Mapping[str, Any]) -> list[str]:
    """The keywords of the objects that a run of this has no copy of."""
    found = (keyword_of(key) for key, name in names_in(document) if is_live(name))
    return list(dict.fromkeys(filter(None, found)))


def notes_on(document: Mapping[str, Any]) -> list[str]:
    if not (keywords := unstored(document)):
        return []
    using = ", and gpurun.load and predict will need model=" if "model" in keywords else ""
    return [
        f"No copy can be kept of the {' and the '.join(keywords)}. Given only the run's id, "
        f"gpurun.resume will need {', '.join(f'{each}=' for each in keywords)}{using}."
    ]


@dataclass
class LiveObjects:
    by_name: dict[str, Any] = field(default_factory=dict)
    in_place: bool = False
    """An instance is used itself, not a copy of it."""
    files: dict[str, bytes] = field(default_factory=dict)
    """What a run keeps of them."""
    _statements: definitions.Statements = field(default_factory=dict)
    _data: set[str] = field(default_factory=set)
    _packed: tuple[str, bytes, bytes] | None = None
    _to_renew: bytes | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def get(self, name: str, key: str) -> Any:
        self.require({key: name})
        return self.by_name[name]

    def require(self, document: Mapping[str, Any]) -> None:
        named = [(key, name) for key, name in names_in(document) if is_live(name)]
        if missing := {keyword_of(key): name for key, name in named if name not in self}:
            what = (f"the {key} ({name.partition(':')[2]})" for key, name in missing.items())
            raise InputError(
                f"the run has no copy of {' and '.join(what)}, which came from Python. From "
                f"Python, pass {', '.join(f'{keyword}=...' for keyword in missing)} again."
            )

    def with_objects(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: self.with_objects(item, key) for name, item in value.items()}
        if isinstance(value, list):
            return [self.with_objects(item, key) for item in value]
        return self.get(value, key) if is_live(value) else value

    def with_names(self, value: Any, key: str, depth: int = 0) -> Any:
        """Takes in the value's objects, and gives it with their names in their places."""
        own = key.removeprefix("sweep.")
        is_choices = own != key and isinstance(value, list | tuple)
        if depth > MAX_DEPTH or isinstance(value, str | int | float | os.PathLike | None):
            return value
        if isinstance(value, Mapping):
            _refuse_splits(value, own)
            inner = {name: f"{key}.{name}".lstrip(".") for name in value}
            return {name: self.with_names(value[name], at, depth + 1) for name, at in inner.items()}
        if own in ("device", "device.name") and _is_a(value, "torch.device"):
            return str(value)
        keyword = keyword_of(own)
        is_name = own.removeprefix("train.").removesuffix(".name") == keyword or (
            keyword == "optimizers" and (own.count(".") == 1 or own.endswith(".name"))
        )
        is_rows = is_name and keyword in ("dataset", "sampler") and not is_choices
        if isinstance(value, list | tuple) and not is_rows:
            return [self.with_names(item, own, depth + 1) for item in value]
        if not keyword or (hasattr(value, "tolist") and not is_name):
            return value
        return self._part(value, own) if is_name else self._add(value, own, is_kept=False)

    def _part(self, value: Any, key: str) -> Any:
        for kind, example in _MUST_BE_A_CLASS.items():
            if _is_a(value, kind):
                raise InputError(f"{key}: give the class and its options, as in {example}")
        if _is_a(value, "pandas.DataFrame", "pandas.core.frame.DataFrame"):
            raise InputError(
                f'{key}: give a DataFrame as {{"name": "table", "frame": frame, "target": "..."}}'
            )
        if type(value).__module__ == "torch.nn.modules.loss" and not key.endswith(".name"):
            return self.with_names(_as_table(value), key)
        return installed_name(value) or self._add(value, key, is_kept=self._keep(value))

    def _add(self, value: Any, key: str, is_kept: bool) -> str:
        place = DEFINITIONS if is_kept else _LIVE
        inner = value.func if isinstance(value, functools.partial) else value
        own = getattr(inner, "__name__", None) if callable(inner) else None
        own = re.sub(r"\W", "", own if isinstance(own, str) else type(value).__name__)
        first = f"{place}:{'data' if type(value) in (tuple, list) else own}"
        names = itertools.chain([first], (f"{first}_{number}" for number in itertools.count(2)))
        name = next(each for each in names if self.by_name.get(each, value) is value)
        self.put(name, value, key)
        return name

    def put(self, name: str, value: Any, key: str) -> None:
        self.by_name[name], self._packed = value, None
        if keyword_of(key) == "dataset":
            self._data.add(name)

    def _keep(self, value: Any) -> bool:
        """Files what source it has. Returns whether that is all that it takes."""
        if inspect.isclass(value) or inspect.isfunction(value):
            found = definitions.statements_for(value)
            if found and all(self._statements.get(n, text) == text for n, text in found.items()):
                rival = self.by_name.get(f"{DEFINITIONS}:{value.__name__}", value)
                self._statements |= found
                self.files[DEFINITIONS] = definitions.as_file(self._statements).encode()
                return rival is value
            self._remark(definitions.source_of(value))
            return False
        is_module = _is_a(value, "torch.nn.modules.module.Module")
        for kind in dict.fromkeys(map(type, value.modules() if is_module else [value])):
            if is_editable(kind.__module__) and not installed_name(kind):
                self._keep(kind)
        self._remark(repr(value) if is_module else None)
        return False

    def take_from_main(self, name: str, key: str) -> None:
        """What a name such as __main__:Net stands for now. Loading it says if there is none."""
        with suppress(AttributeError, ValueError):
            self.put(name, pkgutil.resolve_name(name), key)

    def _remark(self, text: str | None) -> None:
        earlier = self.files.get(_OTHERS, b"")
        if text and (added := f"{text}\n\n".encode(errors="replace")) not in earlier:
            self.files[_OTHERS] = earlier + added

    def pack(self) -> tuple[str, bytes, bytes]:
        """For other processes: a key, the data and the rest, as they are at the first call."""
        data = {name: each for name, each in self.by_name.items() if name in self._data}
        rest = {name: each for name, each in self.by_name.items() if name not in data}
        try:
            if not self._packed:
                self._packed = secrets.token_hex(), imported.dumps(data), imported.dumps(rest)
        except Exception as error:
            raise InputError(
                f"{', '.join(self.by_name)}: one of these, or a global that it uses, cannot be "
                f"sent to a worker: {error}. Give a function that makes it instead."
            ) from error
        return self._packed

    def renew(self) -> None:
        """In a worker. The last trial may have trained a module among the options or globals."""
        if self._to_renew:
            self.by_name |= imported.loads(self._to_renew)

    def __reduce__(self) -> tuple[Any, ...]:
        return (_unpack, (*self.pack(), self.files)) if self.by_name else (LiveObjects, ())


def _unpack(key: str, data: bytes, rest: bytes, files: dict[str, bytes]) -> LiveObjects:
    if key not in _received:
        _received.clear()
        _received[key] = imported.loads(data)
    return LiveObjects(_received[key] | imported.loads(rest), files=files, _to_renew=rest)


def _is_a(value: Any, *kinds: str) -> bool:
    """By name, since this layer imports neither torch nor pandas."""
    return any(f"{each.__module__}.{each.__name__}" in kinds for each in type(value).__mro__)


def _as_table(loss: Any) -> dict[str, Any]:
    """One of torch's losses by its class and options, so that a run can store it."""
    parameters = inspect.signature(type(loss)).parameters.values()
    given = {each.name: getattr(loss, each.name, each.default) for each in parameters}
    # A list is made a tensor again, and a lone number is not.
    given = {n: v[None] if getattr(v, "ndim", 1) == 0 else v for n, v in given.items()}
    changed = (each.name for each in parameters if repr(given[each.name]) != repr(each.default))
    return {"name": type(loss), **{name: given[name] for name in changed}}


def _refuse_splits(table: Mapping[str, Any], key: str) -> None:
    if key == "dataset" and "name" not in table and not isinstance(table.get("train"), str | None):
        raise InputError("dataset: give several splits as gpurun.Data(train=..., test=...)")
