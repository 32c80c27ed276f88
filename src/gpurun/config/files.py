"""Opens an experiment: its file, the files that it extends, and its variants.

A name that is no file's may be that of an experiment that a plugin ships.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpurun.components.registry import Registry, discover
from gpurun.config import toml_file
from gpurun.config.layers import Layer, Table, stack
from gpurun.config.source import STORED_MARK, Source, absolute, plain
from gpurun.contract import secrets, spelling
from gpurun.contract.errors import InputError, suggest
from gpurun.usercode.live import LiveObjects
from gpurun.usercode.moving import relocated

Given = str | os.PathLike[str] | Mapping[str, Any]

_MOST_FILES = 50


def is_script(experiment: object) -> bool:
    return isinstance(experiment, str | os.PathLike) and Path(experiment).suffix.lower() == ".py"


def open_source(experiment: Given, objects: LiveObjects | None = None) -> Source:
    """Reads an experiment by its file or its name, or takes a dict, with all that it extends.

    A Python caller's objects are added to `objects`.
    """
    objects = objects or LiveObjects()
    if isinstance(experiment, Mapping):
        source = Source(label="experiment", folder=str(Path.cwd()), document={}, objects=objects)
        source = replace(source, document={"name": "experiment", **source.as_written(experiment)})
        return _with_bases(source, path=None)
    if not isinstance(experiment, str | os.PathLike):
        raise InputError(
            f"the experiment is a {type(experiment).__name__}. Give a file's name, or a dict such "
            'as {"model": net, "dataset": (x, y), "train": {}}.'
        )
    path = Path(experiment)
    file, source = _open_named(path.as_posix(), path, str(Path.cwd()), objects)
    return _with_bases(source, file)


def open_variants(experiments: Sequence[Given], wanted: Sequence[str] = ()) -> list[Source]:
    """Returns a source for each variant of each experiment, or for each of the wanted ones."""
    if not experiments:
        raise InputError("give at least one experiment")
    objects = LiveObjects()
    sources = [open_source(experiment, objects) for experiment in experiments]
    if len(sources) > 1:
        sources = _told_apart(sources)
    for name in wanted:
        if not any(name in source.variants for source in sources):
            sources[0].refuse_variant(name)
    chosen = []
    for source in sources:
        names = [name for name in source.variants if name in wanted or not wanted]
        if wanted and not names:
            option = spelling.option("variant")
            raise InputError(f"it has no variant that {option} names").at(source.label)
        chosen += [source.with_variant(name) for name in names] or [source]
    return chosen


def _told_apart(sources: Sequence[Source]) -> list[Source]:
    """Gives each source the name that it goes by in a sweep: its own, or else its file's path."""
    names = [str(source.document["name"]) for source in sources]
    if len(set(names)) < len(names):
        names = [source.label for source in sources]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{name} is given twice. Give each once, with a `name` of its own.")
    return [
        replace(source, names={"experiment": name})
        for source, name in zip(sources, names, strict=True)
    ]


def _open_named(
    name: str, path: Path, users_folder: str, objects: LiveObjects, taken: Collection[Path] = ()
) -> tuple[Path, Source]:
    """Opens the file at `path`, or else NAME.toml beside it, or else a plugin's experiment.

    `taken` are the files that extend this one, so that a user's xor.toml can extend "xor".
    """
    with_ending = Path(f"{path}.toml")
    if _is_file(path):
        return path, _open_file(path, objects)
    if _is_file(with_ending) and with_ending.resolve() not in taken:
        return with_ending, _open_file(with_ending, objects)
    registry = discover()
    if not registry.named(name, "experiment"):
        if path.suffix and not registry.named(name.removesuffix(".toml"), "experiment"):
            # This says what is wrong with the file's name.
            return path, _open_file(path, objects)
        raise _unknown(name, path, registry)
    entry = registry.find("experiment", name)
    source = _open_file(entry.file, objects)
    notes = list(source.notes)
    if name != entry.full_name:
        notes += registry.clash_notes([entry])
    folders = {source.folder: users_folder}
    return entry.file, replace(source, label=name, notes=tuple(notes), users_folders=folders)


def _is_file(path: Path) -> bool:
    """Whether there is a file or a pipe. Path's own methods raise on some text that is no path."""
    return os.path.exists(path) and not os.path.isdir(path)  # noqa: PTH110, PTH112


def _unknown(name: str, path: Path, registry: Registry) -> InputError:
    if os.path.isdir(path):  # noqa: PTH112
        return InputError(f"{path} is a folder. Give an experiment's .toml file.")
    names = {entry.component.name for entry in registry.of_kind("experiment")}
    if name.endswith(".toml"):
        advice = f"Did you mean the installed experiment {name.removesuffix('.toml')!r}?"
        return InputError(f"{path}: there is no such file. {advice}")
    with suppress(OSError):
        names.update(str(file.with_suffix("")) for file in path.parent.glob("*.toml"))
    advice = suggest(name, names) + registry.load_failures
    return InputError(f"{path}: there is no such file or installed experiment. {advice}")


def _open_file(path: Path, objects: LiveObjects) -> Source:
    if is_script(path):
        advice = f"`gpurun new experiment NAME --from {path}` drafts one."
        raise InputError(f"give an experiment file. {advice}").at(str(path))
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".ipynb"):
        raise InputError(
            "give an experiment file, which names this one. "
            "`gpurun new experiment NAME` writes one to start from."
        ).at(str(path))
    text, encoding = toml_file.read_text(path)
    notes: tuple[str, ...] = ()
    if encoding != "utf_8":
        notes = (f"{path.name} is not UTF-8: read as {encoding}.",)
    parsed = toml_file.parse(text, path, notes)
    source = Source(
        label=str(path),
        folder=str(path.absolute().parent),
        document={},
        notes=notes,
        is_stored=text.startswith(STORED_MARK),
        objects=objects,
    )
    try:
        document = secrets.restored(plain(parsed))
        if source.is_stored:
            source = replace(source, kept_in=source.folder)
            document = relocated(document, Path(source.folder))
        else:
            document = source.with_main_objects(document)
    except InputError as error:
        error.at(str(path))
        raise
    return replace(source, document={"name": path.stem, **document})


def _with_bases(source: Source, path: Path | None) -> Source:
    """Lays a source over the files that it extends, and sets their variants apart."""
    chain = {}
    if path:
        chain[path.resolve()] = source.label
    files = [*_bases(source, chain, seen=set()), source]
    layers = []
    variants: dict[str, list[Layer]] = {}
    users_folders: dict[str, str] = {}
    for file in files:
        users_folders |= file.users_folders
        table = dict(file.document)
        table.pop("extends", None)
        for name, layer in _variant_layers(file, table.pop("variants", {})).items():
            variants.setdefault(name, []).append(layer)
        layers.append(Layer(file.label, file.folder, table))
    document, origins = stack({}, {}, layers)
    own = layers[-1].origin
    return replace(
        source,
        document=document,
        origins={key: origin for key, origin in origins.items() if origin != own},
        variants=variants,
        users_folders=users_folders,
        notes=tuple(note for file in files for note in file.notes),
    )


def _bases(source: Source, chain: Mapping[Path, str], seen: set[Path]) -> Iterator[Source]:
    """Yields the files that a source extends, each before those that extend it.

    `chain` has the files that have led here. A file that two others extend comes once, so that it
    does not undo the first one's changes.
    """
    users_folder = source.users_folder
    try:
        for name in _base_names(source):
            written = Path(_shown(absolute(name, Path(source.folder))))
            file, base = _open_named(name, written, users_folder, source.objects, taken=chain)
            if source.users_folders:
                # What a shipped file extends is shipped too.
                base = replace(base, users_folders={base.folder: users_folder})
            path = file.resolve()
            if path in chain:
                circle = " extends ".join([*chain.values(), chain[path]])
                raise InputError(f"the files extend each other in a circle: {circle}")
            if path in seen:
                continue
            seen.add(path)
            if len(seen) > _MOST_FILES:
                raise InputError(f"an experiment extends at most {_MOST_FILES} files in all")
            yield from _bases(base, {**chain, path: base.label}, seen)
            yield base
    except InputError as error:
        if not any(place.endswith(": extends") for place in error.places):
            error.at(f"{source.label}: extends")
        raise


def _base_names(source: Source) -> list[str]:
    names = source.document.get("extends", [])
    if not isinstance(names, list):
        names = [names]
    if not all(name and isinstance(name, str) for name in names):
        raise InputError('should be a file\'s name, such as "base.toml", or a list of them')
    return names


def _shown(path: Path) -> str:
    """Returns a path as short as it can be typed here."""
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return str(path)


def _variant_layers(file: Source, tables: Any) -> dict[str, Layer]:
    """Checks the form of a file's [variants], and returns a layer for each."""
    example = "should be a table, such as [variants.no-dropout]"
    if not isinstance(tables, dict):
        raise InputError(example, key="variants").at(file.label)
    layers = {}
    for name, table in tables.items():
        key = f"variants.{name}"
        if not name.strip() or not isinstance(table, dict):
            raise InputError(example, key=key).at(file.label)
        _refuse_cut_name(name, table, file.label)
        layers[name] = Layer(file.label, file.folder, table, prefix=f"{key}.")
    return layers


def _refuse_cut_name(name: str, table: Table, label: str) -> None:
    """Refuses [variants.lr-0.01], which TOML reads as a variant lr-0 with a table 01."""
    for inner in table:
        if inner[:1].isdigit():
            problem = f'put a name with a dot in quotes: [variants."{name}.{inner}"]'
            raise InputError(problem, key=f"variants.{name}").at(label)
