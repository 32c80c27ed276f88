"""Objects that a Python caller gives in place of names, and the names under which they are stored.

A class or a function whose source is complete is named live/definitions.py:Net, a file that the
run keeps. Anything else is named <live>:Net, which only the caller can supply again.
"""

import functools
import inspect
import os
import pkgutil
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpurun.contract import secrets
from gpurun.contract.errors import InputError
from gpurun.usercode import definitions, sending
from gpurun.usercode.libraries import installed_name, is_editable

DEFINITIONS = "live/definitions.py"
OTHERS = "live/others.txt"
_LIVE = "<live>"
NAMED_IN_TRAIN = ("loss", "objective", "metrics", "step_function", "sampler")
"""The keys of [train] that name a component or code."""
_NAMED_AT_THE_TOP = ("model", "dataset", "optimizer", "optimizers", "scheduler", "callbacks")
KEYWORDS = (*_NAMED_AT_THE_TOP, *NAMED_IN_TRAIN)
"""The keywords by which a caller passes objects again."""
ANSWERING = ("model", "loss", "objective")
"""Those whose objects decide what a stored run's check computes."""
MAX_DEPTH = 32
# An instance of these is bound to parameters already. Each has an example of what to give instead.
_MUST_BE_A_CLASS = {
    "torch.optim.optimizer.Optimizer": '{"name": torch.optim.Adam, "lr": 0.001}',
    "torch.optim.lr_scheduler.LRScheduler": '{"name": StepLR, "step_size": 10}',
}

# The data that this worker last unpacked, by its token. A worker gets the same with each job.
_received_data: dict[str, dict[str, Any]] = {}


def is_live(value: object) -> bool:
    """Whether the value is the name of an object that only the caller can supply."""
    return isinstance(value, str) and value.startswith(f"{_LIVE}:")


def keyword_of(key: str) -> str | None:
    """Returns the keyword for the part that a key lies in, such as `loss` for train.loss.weight."""
    table, _, inner = key.partition(".")
    if table in _NAMED_AT_THE_TOP:
        return table
    name = inner.partition(".")[0]
    if table == "train" and name in NAMED_IN_TRAIN:
        return name
    return None


def _names_a_part(key: str) -> bool:
    """Whether the key's value picks a part, and is not one of a part's options."""
    keyword = keyword_of(key)
    if keyword == "optimizers" and (key.count(".") == 1 or key.endswith(".name")):
        return True
    return key.removeprefix("train.").removesuffix(".name") == keyword


def _inner_key(key: str, name: object) -> str:
    return f"{key}.{name}".lstrip(".")


def names_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each key that names one of the caller's objects, with that name."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from names_in(item, _inner_key(key, name))
    elif isinstance(value, list):
        for item in value:
            yield from names_in(item, key)
    elif isinstance(value, str) and value.startswith((f"{_LIVE}:", f"{DEFINITIONS}:")):
        yield key, value


def unstored(document: Mapping[str, Any]) -> list[str]:
    """Returns the keywords of the objects that a run of this document has no copy of."""
    keywords = (keyword_of(key) for key, name in names_in(document) if is_live(name))
    return list(dict.fromkeys(filter(None, keywords)))


def notes_on(document: Mapping[str, Any]) -> list[str]:
    """Returns a note on what the caller will have to pass again, if there is any such thing."""
    keywords = unstored(document)
    if not keywords:
        return []
    arguments = ", ".join(f"{keyword}=" for keyword in keywords)
    note = (
        f"No copy can be kept of the {' and the '.join(keywords)}. Given only the run's id, "
        f"gpurun.resume will need {arguments}"
    )
    if "model" in keywords:
        note += ", and gpurun.load and predict will need model="
    return [f"{note}."]


@dataclass
class LiveObjects:
    """The objects that a Python caller has given for one experiment."""

    by_name: dict[str, Any] = field(default_factory=dict)
    in_place: bool = False
    """An instance is used itself, not a copy of it."""
    files: dict[str, bytes] = field(default_factory=dict)
    """What a run keeps of them."""
    _statements: definitions.Statements = field(default_factory=dict)
    _data_names: set[str] = field(default_factory=set)
    _packed: tuple[str, bytes, bytes] | None = None
    _to_renew: bytes | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def get(self, name: str, key: str) -> Any:
        self.require({key: name})
        return self.by_name[name]

    def put(self, name: str, value: Any, key: str) -> None:
        self.by_name[name] = value
        self._packed = None
        if keyword_of(key) == "dataset":
            self._data_names.add(name)

    def require(self, document: Mapping[str, Any]) -> None:
        """Refuses a document that names an object which the caller has not passed again."""
        missing = {}
        for key, name in names_in(document):
            if is_live(name) and name not in self:
                missing[keyword_of(key)] = name.partition(":")[2]
        if missing:
            what = " and ".join(f"the {keyword} ({label})" for keyword, label in missing.items())
            arguments = ", ".join(f"{keyword}=..." for keyword in missing)
            raise InputError(
                f"the run has no copy of {what}, which came from Python. From "
                f"Python, pass {arguments} again."
            )

    def with_objects(self, value: Any, key: str) -> Any:
        """Returns the value with the objects in the places of their names."""
        if isinstance(value, dict):
            return {name: self.with_objects(item, key) for name, item in value.items()}
        if isinstance(value, list):
            return [self.with_objects(item, key) for item in value]
        if is_live(value):
            return self.get(value, key)
        return value

    def with_names(self, value: Any, key: str, depth: int = 0) -> Any:
        """Takes in the value's objects, and returns it with their names in their places."""
        if depth > MAX_DEPTH or isinstance(value, str | int | float | os.PathLike | None):
            return value
        if key == "variants" and isinstance(value, Mapping):
            return {name: self.with_names(item, "", depth + 1) for name, item in value.items()}
        is_varied = key.startswith("sweep.")
        setting = key.removeprefix("sweep.")
        if isinstance(value, Mapping):
            _refuse_splits(value, setting)
            return {
                name: self.with_names(item, _inner_key(key, name), depth + 1)
                for name, item in value.items()
            }
        if setting in ("device", "device.name") and _is_a(value, "torch.device"):
            return str(value)
        keyword = keyword_of(setting)
        names_a_part = _names_a_part(setting)
        # A data set or a sampler may itself be a list. Under [sweep], a list holds the choices.
        may_be_rows = names_a_part and keyword in ("dataset", "sampler") and not is_varied
        if isinstance(value, list | tuple) and not may_be_rows:
            return [self.with_names(item, setting, depth + 1) for item in value]
        if names_a_part:
            return self._add_part(value, setting)
        if not keyword or hasattr(value, "tolist"):
            return value
        return self._add(value, setting, place=_LIVE)

    def with_main_objects(self, value: Any, key: str) -> Any:
        """Takes in what each name like "__main__:Net" stands for, as if it had been given itself.

        The value holds only what a file can. It comes back with the objects' new names.
        """
        if key == "variants" and isinstance(value, dict):
            return {name: self.with_main_objects(item, "") for name, item in value.items()}
        if isinstance(value, dict):
            return {
                name: self.with_main_objects(item, _inner_key(key, name))
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.with_main_objects(item, key) for item in value]
        setting = key.removeprefix("sweep.")
        found = self._find_in_main(value)
        if found is None or not _names_a_part(setting):
            return value
        return self._add_part(found, setting)

    def restore_from_main(self, name: str, key: str) -> None:
        """Takes in what a stored run's "__main__:Net" stands for today, under that same name."""
        found = self._find_in_main(name)
        if found is not None:
            self.put(name, found, key)

    def _find_in_main(self, name: Any) -> Any:
        """Returns None for any other name, one that is taken in already, or an undefined one.

        Loading the part reports the last of these.
        """
        if not isinstance(name, str) or not name.startswith("__main__:") or name in self:
            return None
        try:
            return pkgutil.resolve_name(name)
        except (AttributeError, ValueError):
            return None

    def _add_part(self, value: Any, key: str) -> Any:
        """Takes in an object that is given as a part. Returns its name, or a table for it."""
        for kind, example in _MUST_BE_A_CLASS.items():
            if _is_a(value, kind):
                raise InputError(f"give the class and its options, as in {example}", key=key)
        if _is_a(value, "pandas.DataFrame", "pandas.core.frame.DataFrame"):
            raise InputError(
                'give a DataFrame as {"name": "table", "frame": frame, "target": "..."}', key=key
            )
        if type(value).__module__ == "torch.nn.modules.loss" and not key.endswith(".name"):
            return self.with_names(_loss_as_table(value), key)
        name = installed_name(value)
        if name:
            return name
        if self._keep_source(value, may_be_layers=keyword_of(key) == "model"):
            return self._add(value, key, place=DEFINITIONS)
        return self._add(value, key, place=_LIVE)

    def _add(self, value: Any, key: str, *, place: str) -> str:
        """Takes in an object under a name that no other has, and returns that."""
        first_choice = f"{place}:{_label_of(value)}"
        name = first_choice
        number = 1
        while self.by_name.get(name, value) is not value:
            number += 1
            name = f"{first_choice}_{number}"
        self.put(name, value, key)
        return name

    def _keep_source(self, value: Any, may_be_layers: bool) -> bool:
        """Adds what source the object has to `files`. Returns whether that can define it again."""
        if inspect.isclass(value) or inspect.isfunction(value):
            return self._keep_definition(value)
        is_module = _is_a(value, "torch.nn.modules.module.Module")
        if is_module and may_be_layers:
            statements = definitions.statements_for_layers(value)
            if statements and self._keep_statements(value, statements):
                return True
        instances = [value]
        if is_module:
            instances = list(value.modules())
        for kind in dict.fromkeys(map(type, instances)):
            if is_editable(kind.__module__) and not installed_name(kind):
                self._keep_definition(kind)
        if is_module:
            self._keep_for_reading(repr(value))
        return False

    def _keep_definition(self, value: Any) -> bool:
        statements = definitions.statements_for(value)
        if statements and self._keep_statements(value, statements):
            return True
        self._keep_for_reading(definitions.source_of(value))
        return False

    def _keep_statements(self, value: Any, statements: definitions.Statements) -> bool:
        """Adds the statements that define the object, unless another has its name or theirs."""
        namesake = self.by_name.get(f"{DEFINITIONS}:{_label_of(value)}", value)
        if namesake is not value or self._conflicts_with(statements):
            return False
        self._statements |= statements
        self.files[DEFINITIONS] = definitions.as_file(self._statements).encode()
        return True

    def _conflicts_with(self, statements: definitions.Statements) -> bool:
        """Whether the kept file already defines one of these names in another way."""
        return any(self._statements.get(name, text) != text for name, text in statements.items())

    def _keep_for_reading(self, text: str | None) -> None:
        """Adds a text to the file that people may read, and that is never run."""
        if not text:
            return
        earlier = self.files.get(OTHERS, b"")
        added = f"{secrets.masked(text)}\n\n".encode(errors="replace")
        if added not in earlier:
            self.files[OTHERS] = earlier + added

    def pack(self) -> tuple[str, bytes, bytes]:
        """Pickles the objects for other processes, as they are at the first call.

        Returns a token, the data, and the other objects.
        """
        if self._packed:
            return self._packed
        data = {name: each for name, each in self.by_name.items() if name in self._data_names}
        others = {name: each for name, each in self.by_name.items() if name not in data}
        try:
            self._packed = (uuid.uuid4().hex, sending.dumps(data), sending.dumps(others))
        except Exception as error:
            raise InputError(
                f"{', '.join(self.by_name)}: one of these, or a global that it uses, cannot be "
                f"sent to a worker: {error}. Give a function that makes it instead."
            ) from error
        return self._packed

    def renew(self) -> None:
        """Unpacks a worker's objects again, but for the data.

        The last trial may have trained a module among the options or the globals.
        """
        if self._to_renew:
            self.by_name |= sending.loads(self._to_renew)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.by_name:
            return LiveObjects, ()
        return _unpack, (*self.pack(), self.files)


def _unpack(token: str, data: bytes, others: bytes, files: dict[str, bytes]) -> LiveObjects:
    if token not in _received_data:
        _received_data.clear()
        _received_data[token] = sending.loads(data)
    by_name = _received_data[token] | sending.loads(others)
    return LiveObjects(by_name, files=files, _to_renew=others)


def _label_of(value: Any) -> str:
    """Returns what an object is called after the colon of its name."""
    if type(value) in (tuple, list):
        return "data"
    function = value
    if isinstance(value, functools.partial):
        function = value.func
    label = None
    if callable(function):
        label = getattr(function, "__name__", None)
    if not isinstance(label, str):
        label = type(value).__name__
    return re.sub(r"\W", "", label)


def _is_a(value: Any, *kinds: str) -> bool:
    """Whether it is of a class with one of these names. This layer imports no torch or pandas."""
    return any(f"{each.__module__}.{each.__name__}" in kinds for each in type(value).__mro__)


def _loss_as_table(loss: Any) -> dict[str, Any]:
    """Returns one of torch's losses as its class and options, so that a run can store it."""
    table: dict[str, Any] = {"name": type(loss)}
    for parameter in inspect.signature(type(loss)).parameters.values():
        value = getattr(loss, parameter.name, parameter.default)
        if getattr(value, "ndim", 1) == 0:
            # A list is made a tensor again, and a lone number is not.
            value = value[None]
        if repr(value) != repr(parameter.default):
            table[parameter.name] = value
    return table


def _refuse_splits(table: Mapping[str, Any], key: str) -> None:
    train = table.get("train")
    first = train[0] if isinstance(train, list) and train else train
    if key == "dataset" and "name" not in table and not isinstance(first, str | None):
        raise InputError("give several splits as gpurun.Data(train=..., test=...)", key="dataset")
