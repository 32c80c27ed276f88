"""The image files of a data set, with their classes and splits."""

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.labels import are_enough
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.images import layout
from gpurun_builtin.images.finding import Finder
from gpurun_builtin.images.layout import class_key


@dataclass
class Listing:
    """The images of all splits, one split after the other, "train" first."""

    root: Path
    reading: Reading
    names: list[str] = field(default_factory=list)
    """Relative to the root. Strings, as paths take several times the memory."""
    targets: list[Any] = field(default_factory=list)
    """Each image's class, or under multi-label a 0 or 1 for each of `classes`."""
    groups: list[str] = field(default_factory=list)
    """Each image's, where a table gives them."""
    counts: dict[str, int] = field(default_factory=dict)
    """How many images each split has."""
    classes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def by_folders(root: Path, reading: Reading, context: gpurun.Context) -> Listing:
    """Lists the images below a folder that has a subfolder for each class."""
    listing = Listing(root, reading)
    finder = Finder(reading)
    for split, folders in _layout(root, context, listing.notes).items():
        start = len(listing.names)
        for folder in folders:
            _add_class_folder(listing, folder, finder, may_add_class=split == "train")
        if len(listing.names) > start:
            listing.counts[split] = len(listing.names) - start
        if not are_enough(listing.classes, context):
            raise _too_few_classes(listing, folders, finder)
    listing.notes += finder.notes
    return listing


def _layout(root: Path, context: gpurun.Context, notes: list[str]) -> layout.Layout:
    # Only the stored runs of release 0.1.0 have no "resize" in their state.
    if context.restoring and "resize" not in (context.state or {}):
        return layout.layout_of_release_0_1(root, notes)
    return layout.find_layout(root, context.classes or (), notes)


def _too_few_classes(listing: Listing, folders: list[Path], finder: Finder) -> gpurun.InputError:
    parent = folders[0].parent if folders else listing.root
    classes = wording.some(listing.classes) or "none"
    sentences = [
        f"{parent} needs at least two folders of images, one a class, and has {classes}.",
        *listing.notes[:3],
        *finder.notes,
        "If a table gives the classes, name it in dataset.labels.",
    ]
    return gpurun.InputError(" ".join(sentences), key="dataset.path")


def _add_class_folder(
    listing: Listing, folder: Path, finder: Finder, *, may_add_class: bool
) -> None:
    prefix = folder.relative_to(listing.root).as_posix()
    start = len(listing.names)
    listing.names += [f"{prefix}/{name}" for name in finder.below(folder)]
    count = len(listing.names) - start
    if count == 0:
        listing.notes.append(f"Ignored {prefix}/, which holds no images.")
        return

    name = _class_name(folder)
    if may_add_class and name not in listing.classes:
        listing.classes.append(name)
    listing.targets += [_class_code(folder, listing.classes)] * count


def _class_name(folder: Path) -> str:
    """Returns the folder's name as valid text, spelled alike on every system."""
    name = os.fsencode(folder.name).decode(errors="replace")
    return unicodedata.normalize("NFC", name).strip()


def _class_code(folder: Path, classes: list[str]) -> int:
    """Finds the folder's class by its name, or else by its name in another case."""
    name = _class_name(folder)
    if name in classes:
        return classes.index(name)
    alike = [code for code, known in enumerate(classes) if class_key(known) == class_key(name)]
    if len(alike) != 1:
        raise gpurun.InputError(
            f"{folder} is not a class of the training images. {gpurun.suggest(name, classes)}"
        )
    return alike[0]
