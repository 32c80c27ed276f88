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
    root: Path
    names: list[str] = field(default_factory=list)
    """Relative to the root. Strings, as paths take several times the memory."""
    targets: list[int] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_count(count: int, root: Path) -> None:
    if count > MAX_IMAGES:
        raise gpurun.InputError(f"{root} is over the limit of {MAX_IMAGES:,} images.")


def by_folders(root: Path, context: gpurun.Context) -> Listing:
    listing = Listing(root)
    strays: Counter[str] = Counter()
    if context.restoring and "resize" not in (context.state or {}):
        layout = splits.by_exact_names(root, listing.notes)
    else:
        layout = splits.find_layout(root, context.classes or (), listing.notes)
    for split, folders in layout.items():
        start = len(listing.names)
        for folder in folders:
            _add_class_folder(listing, folder, strays, known_only=split != "train")
        if count := len(listing.names) - start:
            listing.counts[split] = count
        if not are_enough(listing.classes, context):
            raise gpurun.InputError(
                f"dataset.path: {folders[0].parent if folders else root} needs at least two "
                f"folders of images, one a class, and has {wording.some(listing.classes) or 'none'}"
                f". {''.join(f'{note} ' for note in listing.notes[:3])}"
                "If a table gives the classes, name it in dataset.labels."
            )
    if strays:
        listing.notes.append(
            f"Ignored {wording.counted(strays.total(), 'file')} of other types: "
            f"{wording.some(sorted(strays))}."
        )
    return listing


def _add_class_folder(
    listing: Listing, folder: Path, strays: Counter[str], *, known_only: bool
) -> None:
    prefix = folder.relative_to(listing.root).as_posix()
    start = len(listing.names)
    for name in pictures.walk(folder):
        if pictures.is_picture(name):
            listing.names.append(f"{prefix}/{name}")
        else:
            strays[Path(name).suffix.lower() or "no ending"] += 1
        check_count(len(listing.names), listing.root)
    if len(listing.names) == start:
        listing.notes.append(f"Ignored {prefix}/, which holds no images.")
        return
    name = os.fsencode(folder.name).decode(errors="replace")
    name = unicodedata.normalize("NFC", name).strip()
    if not known_only and name not in listing.classes:
        listing.classes.append(name)
    if name not in listing.classes:
        alike = [known for known in listing.classes if class_key(known) == class_key(name)]
        if len(alike) != 1:
            raise gpurun.InputError(
                f"{folder} is not a class of the training images. "
                f"{gpurun.suggest(name, listing.classes)}"
            )
        name = alike[0]
    listing.targets += [listing.classes.index(name)] * (len(listing.names) - start)
