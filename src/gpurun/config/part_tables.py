"""Turns a table with a `name` into a Part: a component with its options, or the user's code."""

from pathlib import Path
from typing import Any

from gpurun.components.registry import Registry
from gpurun.config.arguments import FlagArgument, located
from gpurun.config.flags import read_flags
from gpurun.config.parts import Code, Part, is_code
from gpurun.config.source import Source, Table, absolute, is_within, lookup
from gpurun.config.validation import Checker, keys_of
from gpurun.contract.component import Options
from gpurun.contract.errors import InputError, suggest
from gpurun.usercode.live import DEFINITIONS, is_live, names_in
from gpurun.usercode.loader import Loader

# The kinds that no plugin offers, and how one is named.
_ONLY_CODE = {
    "objective": 'Name a function: "vae.py:loss".',
    "step_function": 'Name a function: "gan.py:step".',
    "sampler": 'Write "balanced", or name a Sampler: "data.py:ByLength".',
}
MAY_BE_CODE = (
    *("model", "dataset", "loss", "metric", "optimizer", "scheduler", "callback"),
    *_ONLY_CODE,
)


class PartChecker(Checker):
    def __init__(self, source: Source, registry: Registry) -> None:
        super().__init__(*read_flags(source, registry))
        self.registry, self.notes = registry, list(source.notes)
        self.loader = Loader(source.objects)

    def listed(self, key: str, kind: str, value: Any) -> tuple[Part | None, ...]:
        if not isinstance(value, list | str | None):
            self.add(key, f"should be a list of names, not {value!r:.60}")
            return ()
        items = [value] if isinstance(value, str) else value or ()
        return tuple(self.named(key, kind, item) for item in items)

    def named(self, key: str, kind: str, value: Any, default: str | None = None) -> Part | None:
        """A table whose `name` picks something, and whose other keys are its options."""
        if value is None:
            return None
        if not isinstance(value, str | dict):
            self.add(key, f"should be a name or a table, not {value!r:.60}")
            return None
        table = {"name": value} if isinstance(value, str) else dict(value)
        name = table.pop("name", default)
        with self.at(key if isinstance(value, str) else f"{key}.name"):
            if not isinstance(name, str):
                raise InputError("is required" if name is None else f"{name!r:.60} is not a name")
            left = self.leave_behind(key, kind, name, table, default)
            if kind in MAY_BE_CODE and is_code(name):
                # PyTorch's names mean the same in any optimizer or loss that has them.
                offered = left if kind in ("optimizer", "loss") else {}
                self.notes += [
                    f"{key}.{option} is the file's {kind}'s, so {name} is not given it."
                    for option in sorted(left.keys() - offered.keys())
                ]
                return self.code(key, kind, name, table | offered, tuple(offered))
            if kind in _ONLY_CODE:
                raise InputError(f"there is no {kind} {name!r}. {_ONLY_CODE[kind]}")
            entry = self.registry.find(kind, name)
            if name != entry.full_name:
                self.notes += self.registry.clash_notes([entry])
            if self.refuses_objects(key, entry.component.options, table):
                return None
            options = self.options(key, entry.component.options, table, ("name",))
            objects = self.source.objects if any(map(is_live, table.values())) else None
            return None if options is None else Part(name, entry, options, objects)
        return None

    def refuses_objects(self, key: str, kind: type[Options], table: Table) -> bool:
        """Only an option of the type Any takes an object."""
        takers = [name for name, field in kind.model_fields.items() if field.annotation is Any]
        wrong = [(at, name) for at, name in names_in(table) if at not in takers]
        for option, name in wrong:
            way_out = f" {' or '.join(takers)} takes one." if takers else ""
            self.add(f"{key}.{option}", f"takes no object, such as {name}.{way_out}")
        return bool(wrong)

    def option_keys(self, kind: str, name: str) -> set[str]:
        found = self.registry.named(name, kind)
        return {key for entry in found for key in keys_of(entry.component.options).values()}

    def leave_behind(
        self, key: str, kind: str, name: str, table: Table, default: str | None = None
    ) -> Table:
        """Takes out the file's options of a component which an override has replaced."""
        written = lookup(self.source.document, key)
        if not isinstance(written, dict) or not isinstance(
            old := written.get("name", default), str
        ):
            return {}
        old = old.partition(":")[0] if kind == "backend" else old
        if old == name or (is_code(old) and is_code(name)):
            return {}
        had = written.keys() - {"name"} if is_code(old) else self.option_keys(kind, old)
        kept = {"lr", "weight_decay"} if is_code(name) else self.option_keys(kind, name)
        left = {}
        for option in sorted((had - kept) & table.keys()):
            place, asked = f"{key}.{option}", (each.key for each in self.source.overrides)
            if not any(is_within(place, each) or is_within(each, place) for each in asked):
                left[option] = table.pop(option)
        return left

    def code(
        self, key: str, kind: str, name: str, arguments: Table, if_taken: tuple[str, ...]
    ) -> Part:
        place, _, attribute = name.rpartition(":")
        if not place or not all(part.isidentifier() for part in attribute.split(".")):
            raise InputError(f"{name!r} should look like net.py:Net or torch.optim:Adadelta")
        for argument, value in arguments.items():
            with self.at(place_of := f"{key}.{argument}"):
                arguments[argument] = located(argument, value, self.source.folder_of(place_of))
        direction = arguments.pop("direction", None) if kind == "metric" else None
        if direction not in (None, "max", "min"):
            self.add(f"{key}.direction", f'should be "max" or "min", not {direction!r}')
        is_object = is_live(name) or name in self.source.objects
        is_file = place.lower().endswith(".py") and not is_object
        file = self.code_file(f"{key}.name", place) if is_file else None
        if not (file or is_object or all(part.isidentifier() for part in place.split("."))):
            raise InputError(f"{place!r} is neither a .py file nor the name of a module")
        from_flags = tuple(filter(None, (self.flag_argument(key, each) for each in arguments)))
        code = Code(key, file or place, attribute, arguments, self.loader, from_flags, if_taken)
        return Part.of_code(kind, code, direction)

    def flag_argument(self, key: str, argument: str) -> FlagArgument | None:
        key = f"{key}.{argument}"
        last = next((o for o in reversed(self.source.overrides) if is_within(o.key, key)), None)
        if not last or last.text is None or last is not self.source.override_of(key):
            return None
        return FlagArgument(
            argument, last.text, Path(last.folder), lookup(self.source.document, key)
        )

    def code_file(self, key: str, text: str) -> Path:
        is_definitions = text == DEFINITIONS
        file = absolute(text, Path(self.source.folder)) if is_definitions else self.path(key, text)
        file = Path(self.source.code_copies.get(str(file.parent), file.parent)) / file.name
        try:
            if file.is_file():
                return file
            beside = [other.name for other in file.parent.glob("*.py")]
        except OSError:
            beside = []
        raise InputError(f"there is no file {file}. {suggest(file.name, beside) if beside else ''}")
