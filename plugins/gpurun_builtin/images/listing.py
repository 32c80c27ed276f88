"""The image files of a data set, with their classes and splits."""

import os
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.labels import are_enough
from gpurun_builtin.images import pictures, splits
from gpurun_builtin.images.splits import class_key

MAX_IMAGES = 20_000_000


@dataclass
class Listing:
    """The images of all splits, one split after the other, "train" first."""

    root: Path
    names: list[str] = field(default_factory=list)
    """Relative to the root. Strings, as paths take several times the memory."""
    targets: list[int] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    """Each image's, where a table gives them."""
    counts: dict[str, int] = field(default_factory=dict)
    """How many images each split has."""
    classes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_count(count: int, root: Path) -> None:
    if count > MAX_IMAGES:
        raise gpurun.InputError(f"{root} is over the limit of {MAX_IMAGES:,} images.")


def by_folders(root: Path, context: gpurun.Context) -> Listing:
    """Lists the images below a folder that has a subfolder for each class."""
    listing = Listing(root)
    other_files: Counter[str] = Counter()
    for split, folders in _layout(root, context, listing.notes).items():
        start = len(listing.names)
        for folder in folders:
            _add_class_folder(listing, folder, other_files, may_add_class=split == "train")
        if len(listing.names) > start:
            listing.counts[split] = len(listing.names) - start
        if not are_enough(listing.classes, context):
            raise _too_few_classes(listing, folders)
    if other_files:
        listing.notes.append(
            f"Ignored {wording.counted(other_files.total(), 'file')} of other types: "
            f"{wording.some(sorted(other_files))}."
        )
    return listing


def _layout(root: Path, context: gpurun.Context, notes: list[str]) -> splits.Layout:
    # Only the stored runs of release 0.1.0 have no "resize" in their state.
    if context.restoring and "resize" not in (context.state or {}):
        return splits.layout_of_release_0_1(root, notes)
    return splits.find_layout(root, context.classes or (), notes)


def _too_few_classes(listing: Listing, folders: list[Path]) -> gpurun.InputError:
    parent = folders[0].parent if folders else listing.root
    classes = wording.some(listing.classes) or "none"
    sentences = [
        f"{parent} needs at least two folders of images, one a class, and has {classes}.",
        *listing.notes[:3],
        "If a table gives the classes, name it in dataset.labels.",
    ]
    return gpurun.InputError(" ".join(sentences), key="dataset.path")


def _add_class_folder(
    listing: Listing, folder: Path, other_files: Counter[str], *, may_add_class: bool
) -> None:
    """Adds a folder's images to the listing, and counts its other files by their suffix."""
    prefix = folder.relative_to(listing.root).as_posix()
    start = len(listing.names)
    for name in pictures.walk(folder):
        if pictures.is_picture(name):
            listing.names.append(f"{prefix}/{name}")
        else:
            suffix = Path(name).suffix.lower() or "no ending"
            other_files[suffix] += 1
        check_count(len(listing.names), listing.root)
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
