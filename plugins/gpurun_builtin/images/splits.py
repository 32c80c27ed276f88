"""Which of a folder's subfolders are splits, and which are classes."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.images import pictures

SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid"),
    "test": ("test", "testing"),
}
_FILLERS = "set|data|dataset|images?|imgs?|pics|pictures|photos|files|folder|split"

Layout = dict[str, list[Path]]
"""Each split's class folders, "train" first."""


def children(folder: Path) -> tuple[list[Path], list[str]]:
    """The visible subfolders, and the names of the images that lie directly in it."""
    try:
        with os.scandir(folder) as entries:
            is_folder = {e.name: e.is_dir() for e in entries if not pictures.is_hidden(e.name)}
    except OSError as error:
        raise gpurun.InputError(
            f"dataset.path: {folder} can't be listed: {error.strerror}."
        ) from error
    names = sorted(is_folder, key=lambda name: (class_key(name), name))
    images = [name for name in names if not is_folder[name] and pictures.is_picture(name)]
    return [folder / name for name in names if is_folder[name]], images


def class_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def split_of(name: str) -> tuple[str | None, list[str]]:
    """The split that a name such as seg_train or TestSet speaks of, and its other telling words."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][a-z]*", name)]
    words = [bare for word in words if (bare := re.sub(f"({_FILLERS})$", "", word))]
    found = [split for split, names in SPLITS.items() if set(names) & set(words)]
    if len(found) != 1:
        return None, words
    return found[0], [word for word in words if word not in SPLITS[found[0]]]


def by_exact_names(root: Path, notes: list[str]) -> Layout:
    """As release 0.1.0 did, whose runs must find their rows again."""
    folders, _ = children(root)
    found = {s: f for s, names in SPLITS.items() for f in folders if f.name.lower() in names}
    if "train" not in found or (len(found) == 1 and not children(found["train"])[0]):
        found = {"train": root}
    return {split: _class_folders(folder, notes) for split, folder in found.items()}


def find_layout(root: Path, known: Collection[str], notes: list[str]) -> Layout:
    """`known` are an earlier run's classes."""
    root = _unwrapped(root, known)
    folders = children(root)[0]
    named: Layout = {split: [] for split in SPLITS}
    for folder in folders:
        if split := split_of(folder.name)[0]:
            named[split].append(folder)
    if train := _training_folder(named, folders):
        used, classes = [train], _class_folders(_unwrapped(train, known), notes)
    elif whole := _holder_of_the_splits(folders):
        others = wording.some([f"{folder.name}/" for folder in folders if folder != whole])
        notes.append(f"Ignored the folders beside {whole.name}/, which has the splits: {others}.")
        return find_layout(whole, known, notes)
    else:
        held_out = [f for f in (*named["validation"], *named["test"]) if f.name not in known]
        apart = [f for f in held_out if _is_no_class(f, folders, bool(named["train"]))]
        flat = [folder for folder in folders if children(folder)[1]]
        apart += [f for f in folders if f.name not in known and len(_classes_inside(f, flat)) > 1]
        used = classes = [f for f in _class_folders(root, notes) if f not in apart]
        _note_shared_subfolders(classes, notes)
    layout, keys = {"train": classes}, {class_key(folder.name) for folder in classes}
    for split in ("validation", "test"):
        for folder in sorted(named[split], key=lambda f: f.name.lower() not in SPLITS[split]):
            inner = _unwrapped(folder, [each.name for each in classes])
            names = {class_key(each.name) for each in children(inner)[0]}
            # Beside train/, a test/ with other classes is a mistake, which is then named.
            is_meant = train and len(names) > 1 and folder.name.lower() in SPLITS[split]
            if folder not in used and split not in layout and (names & keys or is_meant):
                layout[split], used = _class_folders(inner, notes), [*used, folder]
    if ignored := wording.some([f"{f.name}/" for f in folders if f not in used]):
        notes.append(
            f"Ignored the folders beside {train.name}/: {ignored}."
            if train
            else f"Ignored {ignored}: it looks like unlabelled test images, or a copy of the "
            "classes. If it is a class, rename it or its subfolders."
        )
    return layout


def _unwrapped(folder: Path, classes: Collection[str]) -> Path:
    """Unpacking an archive often gives a folder that holds only another."""
    inner, images = children(folder)
    if len(inner) != 1 or images or not children(inner[0])[0]:
        return folder
    innermost = _unwrapped(inner[0], classes)
    names = [each.name for each in children(innermost)[0]]
    has_classes = any(name in classes or split_of(name)[0] == "train" for name in names)
    return folder if inner[0].name in classes and not has_classes else innermost


def _holder_of_the_splits(folders: Sequence[Path]) -> Path | None:
    def has_splits(folder: Path) -> bool:
        """A class may have a train/ too, but no test/ beside that with the same folders."""
        inner = children(_unwrapped(folder, ()))[0]
        splits = {s: children(each)[0] for each in inner if (s := split_of(each.name)[0])}
        classes = {each.name for each in splits.pop("train", ())}
        has_partner = any(each.name in classes for found in splits.values() for each in found)
        is_alone = all(split_of(other.name)[0] for other in folders if other != folder)
        return len(classes) > 1 and (has_partner or is_alone)

    if len(found := list(filter(has_splits, folders))) > 1:
        raise gpurun.InputError(
            f"dataset.path: {wording.some([f.name for f in found])} in {found[0].parent} each "
            "have training images in classes of their own. Make one of them the path."
        )
    return next(iter(found), None)


def _classes_inside(folder: Path, siblings: Sequence[Path]) -> set[str]:
    inner = {class_key(each.name) for each in children(_unwrapped(folder, ()))[0]}
    return inner and inner & {class_key(each.name) for each in siblings if each != folder}


def _training_folder(named: Layout, folders: Sequence[Path]) -> Path | None:
    """One that holds only pictures may be the vehicle."""
    nested = [folder for folder in named["train"] if children(folder)[0]]
    if exact := [folder for folder in nested if folder.name.lower() in SPLITS["train"]]:
        return exact[-1]
    has_partner = named["validation"] or named["test"]
    if not has_partner and any(children(f)[1] for f in folders if f not in nested):
        return None
    if len(nested) > 1:
        raise gpurun.InputError(
            f"dataset.path: {wording.some([f.name for f in nested])} in {nested[0].parent} all "
            "look like the training images. Call the right one train, or make it the path."
        )
    return next(iter(nested), None)


def _is_no_class(folder: Path, siblings: Sequence[Path], is_beside_train: bool) -> bool:
    """Classes are called test_tube too, or test beside control, or valid beside invalid."""
    others = [each for each in siblings if each != folder]
    if _classes_inside(folder, siblings):
        return True
    split, words = split_of(folder.name)
    if words:
        return ("train", words) in [split_of(each.name) for each in others]
    is_opposite = split == "validation" and any(class_key(f.name) == "invalid" for f in others)
    return not is_opposite and (len(others) > 1 or is_beside_train)


def _class_folders(folder: Path, notes: list[str]) -> list[Path]:
    folders, images = children(folder)
    if images:
        count = wording.counted(len(images), "image")
        notes.append(f"Ignored {count} in {folder}, outside any class folder.")
    return folders


def _note_shared_subfolders(classes: Sequence[Path], notes: list[str]) -> None:
    """Splits under names that are not known, as in another language, look like this."""
    inner = {tuple(f.name for f in children(folder)[0]) for folder in classes}
    if splits := sorted({name for names in inner for name in names if split_of(name)[0]}):
        notes.append(
            f"The folders {wording.some(splits)} within the classes are read as one. To keep them "
            "apart, put the classes within the splits: train/cat, test/cat."
        )
    elif len(classes) > 1 and len(inner) == 1 and len(names := inner.pop()) > 1:
        notes.append(
            f"Each class has the folders {wording.some(names)}, which are read as one. If those "
            "are the classes, call the folders above them train, val and test."
        )
