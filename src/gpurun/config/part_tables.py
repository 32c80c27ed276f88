"""Turns a table with a `name` into a Part: a component with its options, or the user's code."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpurun.components.other_spellings import other_spellings
from gpurun.components.registry import DISTRIBUTION, Entry, Registry
from gpurun.config.arguments import FlagArgument, absolute_if_path
from gpurun.config.flags import read_flags
from gpurun.config.layers import Table, as_table, is_within, lookup
from gpurun.config.old_options import with_old_options
from gpurun.config.parts import Code, NamedSplits, Part, is_code
from gpurun.config.source import Source, absolute
from gpurun.config.validation import Checker, keys_of
from gpurun.contract.component import Options
from gpurun.contract.errors import InputError, suggest
from gpurun.usercode.live import DEFINITIONS, is_live, names_in
from gpurun.usercode.loader import Loader
from gpurun.usercode.moving import stored_record
from gpurun.usercode.rules import Rules

# The kinds that no plugin offers, and how one is named.
_ONLY_CODE = {
    "objective": 'Name a function: "vae.py:loss".',
    "step_function": 'Name a function: "gan.py:step".',
    "sampler": 'Write "balanced", or name a Sampler: "data.py:ByLength".',
}
_SPLITS_EXAMPLE = '{train = "a.py:train_loader", test = ["a.py:x_test", "a.py:y_test"]}'
MAY_BE_CODE = (
    "model",
    "dataset",
    "loss",
    "metric",
    "optimizer",
    "scheduler",
    "callback",
    *_ONLY_CODE,
)


class PartChecker(Checker):
    """Checks the tables that name a part, and collects notes on how they were read."""

    def __init__(self, source: Source, registry: Registry) -> None:
        typed_source, misread = read_flags(source, registry)
        super().__init__(typed_source, misread)
        self.registry = registry
        self.notes = list(source.notes)
        kept_in = Path(source.kept_in) if source.kept_in else None
        rules = None if source.has_old_rules else Rules()
        self.loader = Loader(source.objects, registry.packages, kept_in, rules)

    def parts(self, key: str, kind: str, value: Any) -> tuple[Part | None, ...]:
        """Checks a list of names or tables. One name alone is a list too."""
        if value is None:
            return ()
        if isinstance(value, str):
            value = [value]
        if not isinstance(value, list):
            self.add(key, f"should be a list of names, not {value!r:.60}")
            return ()
        return tuple(self.part(key, kind, item) for item in value)

    def part(self, key: str, kind: str, value: Any, default: str | None = None) -> Part | None:
        """Checks a table whose `name` picks something, and whose other keys are its options.

        Returns None if there is no value, or it has a problem.
        """
        if value is None:
            return None
        if kind == "dataset" and isinstance(value, list):
            self.add(key, f"is a list. Name each split: {_SPLITS_EXAMPLE}")
            return None
        if not isinstance(value, str | dict):
            self.add(key, f"should be a name or a table, not {value!r:.60}")
            return None
        table = dict(as_table(value))
        name = table.pop("name", default)
        if kind == "dataset" and "train" in table and name in (None, NamedSplits.NAME):
            return self._named_splits(key, table)
        name_key = key if isinstance(value, str) else f"{key}.name"
        with self.at(name_key):
            if name is None:
                raise InputError("is required")
            if not isinstance(name, str):
                raise InputError(f"{name!r:.60} is not a name")
            replaced = self.pop_replaced_options(key, kind, name, table, default)
            if kind in MAY_BE_CODE and is_code(name):
                return self._code_part(key, kind, name, arguments=table, replaced=replaced)
            return self._component_part(key, kind, name, table)
        return None

    def _named_splits(self, key: str, table: Table) -> Part | None:
        """Checks a data set whose keys name its splits."""
        splits = {}
        for split, value in table.items():
            split_key = f"{key}.{split}"
            with self.at(split_key):
                if split not in NamedSplits.KEYS:
                    raise InputError(f"unknown key. {suggest(split, NamedSplits.KEYS)}")
                names = value if isinstance(value, list) else [value]
                if not names or not all(isinstance(name, str) and is_code(name) for name in names):
                    raise InputError(f"should name an object, or a list of them: {_SPLITS_EXAMPLE}")
                splits[split] = tuple(self._code(split_key, split_key, name) for name in names)
        if splits.keys() != table.keys():
            return None
        first = splits["train"][0]
        code = NamedSplits(key, first.place, first.attribute, {}, self.loader, splits=splits)
        return Part.of_code("dataset", code)

    def option_keys(self, kind: str, name: str) -> set[str]:
        """Returns the keys of a component's options. An unknown name has none."""
        keys: set[str] = set()
        for entry in self.registry.named(name, kind):
            keys.update(keys_of(entry.component.options).values())
        return keys

    def pop_replaced_options(
        self, key: str, kind: str, name: str, table: Table, default: str | None = None
    ) -> Table:
        """Takes the file's options out of the table, if an override has named another component.

        Those stay that the new component has too, or that an override gives.
        """
        written = lookup(self.source.document, key)
        if not isinstance(written, dict):
            return {}
        old_name = written.get("name", default)
        if not isinstance(old_name, str):
            return {}
        if kind == "backend":
            old_name = old_name.partition(":")[0]
        if old_name == name or (is_code(old_name) and is_code(name)):
            return {}
        old_keys = self.option_keys(kind, old_name)
        if is_code(old_name):
            old_keys = written.keys() - {"name"}
        new_keys = self.option_keys(kind, name)
        if is_code(name):
            new_keys = {"lr", "weight_decay"}
        replaced = {}
        for option in sorted(old_keys - new_keys):
            if option in table and not self._is_overridden(f"{key}.{option}"):
                replaced[option] = table.pop(option)
        return replaced

    def _is_overridden(self, key: str) -> bool:
        """Whether an override gives this key, or a key inside it."""
        has_inner = any(is_within(each.key, key) for each in self.source.overrides)
        return has_inner or self.source.override_of(key) is not None

    def _component_part(self, key: str, kind: str, name: str, table: Table) -> Part | None:
        if kind in _ONLY_CODE:
            raise InputError(f"there is no {kind} {name!r}. {_ONLY_CODE[kind]}")
        entry = self._find_component(kind, name)
        if self.source.has_old_rules:
            table = with_old_options(entry, table)
        if self._refuses_objects(key, entry.component.options, table):
            return None
        options = self.options(key, entry.component.options, table, siblings=("name",))
        if options is None:
            return None
        objects = self.source.objects if any(map(is_live, table.values())) else None
        is_resumed = self.source.is_resumed and not self._is_named_anew(key)
        return Part(name, entry, options, objects, is_resumed)

    def _is_named_anew(self, key: str) -> bool:
        return self.source.override_of(f"{key}.name") is not None

    def _find_component(self, kind: str, name: str) -> Entry:
        """Returns the component of this name. A stored run gets the one that it had."""
        if not self.registry.named(name, kind):
            self._offer_other_spellings(kind, name)
        entry = self.registry.find(kind, name)
        if name == entry.full_name:
            return entry
        namesakes = self.registry.displaced_by(entry)
        if namesakes and self.source.is_stored and entry.distribution == DISTRIBUTION:
            record = stored_record(Path(self.source.folder))
            for namesake in namesakes:
                if had_the_name(namesake, built_in=entry, record=record):
                    return namesake
        self.notes += self.registry.clash_notes([entry])
        return entry

    def _offer_other_spellings(self, kind: str, name: str) -> None:
        """Raises with what to write, if an unknown name is on offer under another spelling."""
        spellings = " or ".join(other_spellings(self.registry, kind, name))
        if spellings:
            failures = self.registry.load_failures
            raise InputError(f"there is no {kind} {name!r}. Write {spellings}.{failures}")

    def _refuses_objects(self, key: str, kind: type[Options], table: Table) -> bool:
        """Reports each of the caller's objects at an option whose type is not Any."""
        takers = [name for name, field in kind.model_fields.items() if field.annotation is Any]
        misplaced = [(option, name) for option, name in names_in(table) if option not in takers]
        for option, name in misplaced:
            problem = f"takes no object, such as {name}."
            if takers:
                problem += f" {' or '.join(takers)} takes one."
            self.add(f"{key}.{option}", problem)
        return bool(misplaced)

    def _code_part(
        self, key: str, kind: str, name: str, *, arguments: Table, replaced: Table
    ) -> Part:
        """Returns the part for a name that points into the user's code.

        `replaced` are the file's options for the component whose place the code takes.
        """
        if kind in ("optimizer", "loss"):
            # PyTorch's names mean the same in any optimizer or loss that has them.
            if_taken = tuple(replaced)
            arguments |= replaced
        else:
            if_taken = ()
            self.notes += [
                f"{key}.{option} is the file's {kind}'s, so {name} is not given it."
                for option in replaced
            ]
        self._make_paths_absolute(key, arguments)
        direction = None
        if kind == "metric":
            direction = self._pop_direction(key, arguments)
        code = replace(
            self._code(key, f"{key}.name", name),
            arguments=arguments,
            from_flags=self._flag_arguments(key, arguments),
            if_taken=if_taken,
        )
        return Part.of_code(kind, code, direction)

    def _code(self, key: str, name_key: str, name: str) -> Code:
        """Returns the code that a name with a colon stands for. `name_key` holds that name."""
        place, _, attribute = name.rpartition(":")
        if not place or not re.fullmatch(r"\w+(\.\w+)*", attribute):
            raise InputError(f"{name!r} should look like net.py:Net or torch.optim:Adadelta")
        return Code(key, self._code_place(key, name_key, name, place), attribute, {}, self.loader)

    def _make_paths_absolute(self, key: str, arguments: Table) -> None:
        for name, value in arguments.items():
            argument_key = f"{key}.{name}"
            with self.at(argument_key):
                folder = self.source.folder_for_data(argument_key, str(value))
                arguments[name] = absolute_if_path(name, value, folder)

    def _pop_direction(self, key: str, arguments: Table) -> Any:
        direction = arguments.pop("direction", None)
        if direction not in (None, "max", "min"):
            self.add(f"{key}.direction", f'should be "max" or "min", not {direction!r}')
        return direction

    def _code_place(self, key: str, name_key: str, name: str, place: str) -> Path | str:
        """Checks what comes before the colon. Returns a file's path, or else that text."""
        objects = self.source.objects
        objects.restore_from_main(name, key)
        if is_live(name) or name in objects:
            return place
        if place.lower().endswith(".py"):
            return self._code_file(name_key, place)
        if not _is_dotted_name(place):
            raise InputError(f"{place!r} is neither a .py file nor the name of a module")
        self.loader.look_in(self.source.folder_of(name_key), place)
        return place

    def _code_file(self, key: str, text: str) -> Path:
        """Returns the named file, or the copy of it that is to be read instead."""
        if text == DEFINITIONS:
            file = absolute(text, Path(self.source.folder))
        else:
            file = absolute(text, self.source.folder_of(key))
        copies = self.source.code_copies
        folder = Path(copies.get(str(file.parent), file.parent))
        file = Path(copies.get(str(file), folder / file.name))
        if text == DEFINITIONS and self.source.kept_in and not file.is_file():
            file = Path(self.source.kept_in, DEFINITIONS)
        try:
            if file.is_file():
                return file
            beside = [other.name for other in file.parent.glob("*.py")]
        except OSError:
            beside = []
        problem = f"there is no file {file}. "
        if beside:
            problem += suggest(file.name, beside)
        raise InputError(problem)

    def _flag_arguments(self, key: str, arguments: Table) -> tuple[FlagArgument, ...]:
        """Returns the arguments whose whole value a flag has given."""
        found = []
        for name in arguments:
            argument_key = f"{key}.{name}"
            inside = [each for each in self.source.overrides if is_within(each.key, argument_key)]
            override = self.source.override_of(argument_key)
            if inside and inside[-1] is override and override.text is not None:
                value_in_file = lookup(self.source.document, argument_key)
                found.append(
                    FlagArgument(name, override.text, Path(override.folder), value_in_file)
                )
        return tuple(found)


def _is_dotted_name(text: str) -> bool:
    return all(name.isidentifier() for name in text.split("."))


def had_the_name(plugin: Entry, *, built_in: Entry, record: Table) -> bool:
    """Whether a stored run meant the plugin's component by a name that a built-in has too.

    The record lists its components. Those of release 0.2.0 and earlier do not: if both were
    installed then, the notes give the full name of the one that was passed over. Otherwise the
    versions show whether the plugin was used.
    """
    if "components" in record:
        return plugin.full_name in record["components"].get(plugin.kind, ())
    notes = " ".join(record.get("notes", ()))
    if repr(plugin.full_name) in notes:
        return False
    return repr(built_in.full_name) in notes or plugin.distribution in record.get("versions", ())
