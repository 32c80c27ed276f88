"""Decides which of a folder's subfolders are splits, and which are classes."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.images import finding

SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid"),
    "test": ("test", "testing"),
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][a-z]*")
_FILLER = re.compile("(set|data|dataset|images?|imgs?|pics|pictures|photos|files|folder|split)$")

Layout = dict[str, list[Path]]
"""Each split's class folders, "train" first."""


def class_key(name: str) -> str:
    """Returns the form in which names are compared: case and outer spaces don't count."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def split_of(name: str) -> str | None:
    """Returns the split that a name such as seg_train or TestSet speaks of, if it is just one."""
    words = set(_words(name))
    found = [split for split, names in SPLITS.items() if words & set(names)]
    if len(found) != 1:
        return None
    return found[0]


def _words(name: str) -> list[str]:
    """Splits a name into lower-case words, without fillers such as "set"."""
    words = [_FILLER.sub("", word.lower()) for word in _WORD.findall(name)]
    return [word for word in words if word]


def _other_words(name: str) -> list[str]:
    """Returns the words of a name that are not its split's: ["seg"] for seg_train."""
    split = split_of(name)
    if split is None:
        return _words(name)
    return [word for word in _words(name) if word not in SPLITS[split]]


def _is_named_exactly(folder: Path, split: str) -> bool:
    return folder.name.lower() in SPLITS[split]


def find_layout(root: Path, known_classes: Collection[str], notes: list[str]) -> Layout:
    """Finds the class folders of each split. `known_classes` are an earlier run's."""
    root = _unwrap(root, known_classes)
    folders = _subfolders(root)
    train = _training_folder(folders)
    if train:
        classes = _class_folders(_unwrap(train, known_classes), notes)
        used = [train]
    else:
        holder = _holder_of_the_splits(folders)
        if holder:
            others = _listed([folder for folder in folders if folder != holder])
            notes.append(
                f"Ignored the folders beside {holder.name}/, which has the splits: {others}."
            )
            return find_layout(holder, known_classes, notes)
        classes = _classes_without_a_training_folder(root, known_classes, notes)
        used = list(classes)

    layout = {"train": classes}
    for split in ("validation", "test"):
        unused = [folder for folder in folders if folder not in used]
        held_out = _held_out_folder(split, unused, classes, has_training_folder=bool(train))
        if held_out:
            layout[split] = _class_folders(_unwrap(held_out, _names(classes)), notes)
            used.append(held_out)
    _note_ignored([folder for folder in folders if folder not in used], train, notes)
    return layout


def _unwrap(folder: Path, classes: Collection[str] = ()) -> Path:
    """Descends through folders that hold only another, as unpacking an archive often leaves.

    It stops above a folder that has a class's name, unless classes or splits lie within that.
    """
    subfolders, images = _contents(folder)
    if len(subfolders) != 1 or images:
        return folder
    only = subfolders[0]
    if not _subfolders(only):
        return folder
    innermost = _unwrap(only, classes)
    names = _names(_subfolders(innermost))
    holds_classes = any(name in classes or split_of(name) == "train" for name in names)
    if only.name in classes and not holds_classes:
        return folder
    return innermost


def _training_folder(folders: Sequence[Path]) -> Path | None:
    """Returns the folder that holds the training images' classes, if there is one.

    A train/ that holds only pictures may be the vehicle.
    """
    candidates = [folder for folder in _named_like("train", folders) if _subfolders(folder)]
    exact = [folder for folder in candidates if _is_named_exactly(folder, "train")]
    if exact:
        return exact[-1]
    has_held_out = _named_like("validation", folders) or _named_like("test", folders)
    others = [folder for folder in folders if folder not in candidates]
    if not has_held_out and any(map(_has_images, others)):
        return None
    if len(candidates) > 1:
        raise gpurun.InputError(
            f"{wording.some(_names(candidates))} in {candidates[0].parent} all look like the "
            "training images. Call the right one train, or make it the path.",
            key="dataset.path",
        )
    return next(iter(candidates), None)


def _holder_of_the_splits(folders: Sequence[Path]) -> Path | None:
    """Returns the folder that has the splits one level further down, if there is one."""
    holders = [folder for folder in folders if _holds_splits(folder, folders)]
    if len(holders) > 1:
        raise gpurun.InputError(
            f"{wording.some(_names(holders))} in {holders[0].parent} each have training images in "
            "classes of their own. Make one of them the path.",
            key="dataset.path",
        )
    return next(iter(holders), None)


def _holds_splits(folder: Path, siblings: Sequence[Path]) -> bool:
    """Tells whether a folder holds the splits, rather than one class.

    A class may have a train/ too, but no test/ beside that with the same folders.
    """
    classes_by_split = {}
    for subfolder in _subfolders(_unwrap(folder)):
        split = split_of(subfolder.name)
        if split:
            classes_by_split[split] = set(_names(_subfolders(subfolder)))
    training_classes = classes_by_split.pop("train", set())
    if len(training_classes) < 2:
        return False
    if any(classes & training_classes for classes in classes_by_split.values()):
        return True
    return all(split_of(sibling.name) for sibling in siblings if sibling != folder)


def _classes_without_a_training_folder(
    root: Path, known_classes: Collection[str], notes: list[str]
) -> list[Path]:
    """Returns the root's subfolders, less those that are splits or copies of the classes."""
    folders = _class_folders(root, notes)
    with_images = [folder for folder in folders if _has_images(folder)]
    classes = []
    for folder in folders:
        if folder.name not in known_classes:
            is_copy = len(_siblings_repeated_inside(folder, with_images)) > 1
            if is_copy or _is_held_out_split(folder, folders):
                continue
        classes.append(folder)
    _note_shared_subfolders(classes, notes)
    return classes


def _is_held_out_split(folder: Path, siblings: Sequence[Path]) -> bool:
    """Tells whether a folder among the classes holds validation or test images.

    Its name does not settle it: classes are called test_tube too, or test beside control, or
    valid beside invalid.
    """
    split = split_of(folder.name)
    if split not in ("validation", "test"):
        return False
    if _siblings_repeated_inside(folder, siblings):
        return True
    others = [sibling for sibling in siblings if sibling != folder]
    named_like_train = _named_like("train", others)
    words = _other_words(folder.name)
    if words:  # seg_test is a split only beside seg_train.
        return any(_other_words(other.name) == words for other in named_like_train)
    if split == "validation" and "invalid" in _class_keys(others):
        return False
    return len(others) > 1 or bool(named_like_train)


def _siblings_repeated_inside(folder: Path, siblings: Sequence[Path]) -> set[str]:
    """Returns the names that both a subfolder and a sibling of this folder have."""
    inside = _class_keys(_subfolders(_unwrap(folder)))
    if not inside:  # The usual case, and there may be thousands of siblings.
        return set()
    return inside & _class_keys([sibling for sibling in siblings if sibling != folder])


def _held_out_folder(
    split: str, folders: Sequence[Path], classes: Sequence[Path], *, has_training_folder: bool
) -> Path | None:
    """Returns the folder with the classes of this split, preferring one of its exact name."""
    candidates = _named_like(split, folders)
    candidates.sort(key=lambda folder: not _is_named_exactly(folder, split))
    for folder in candidates:
        inside = _class_keys(_subfolders(_unwrap(folder, _names(classes))))
        if inside & _class_keys(classes):
            return folder
        # Beside train/, a test/ with other classes is a mistake, which the listing then names.
        if has_training_folder and len(inside) > 1 and _is_named_exactly(folder, split):
            return folder
    return None


def _class_folders(folder: Path, notes: list[str]) -> list[Path]:
    """Returns the subfolders, and notes the images that lie beside them."""
    subfolders, images = _contents(folder)
    if images:
        count = wording.counted(len(images), "image")
        notes.append(f"Ignored {count} in {folder}, outside any class folder.")
    return subfolders


def _note_ignored(ignored: Sequence[Path], train: Path | None, notes: list[str]) -> None:
    if not ignored:
        return
    if train:
        notes.append(f"Ignored the folders beside {train.name}/: {_listed(ignored)}.")
    else:
        notes.append(
            f"Ignored {_listed(ignored)}: it looks like unlabelled test images, or a copy of the "
            "classes. If it is a class, rename it or its subfolders."
        )


def _note_shared_subfolders(classes: Sequence[Path], notes: list[str]) -> None:
    """Notes splits that lie within the classes, or classes that all have the same subfolders.

    Splits under names that are not known, as in another language, look like the latter.
    """
    name_lists = {tuple(_names(_subfolders(folder))) for folder in classes}
    all_names: set[str] = set().union(*name_lists)
    split_names = sorted(filter(split_of, all_names))
    if split_names:
        notes.append(
            f"The folders {wording.some(split_names)} within the classes are read as one. To keep "
            "them apart, put the classes within the splits: train/cat, test/cat."
        )
    elif len(classes) > 1 and len(name_lists) == 1 and len(all_names) > 1:
        shared_names = name_lists.pop()
        notes.append(
            f"Each class has the folders {wording.some(shared_names)}, which are read as one. If "
            "those are the classes, call the folders above them train, val and test."
        )


def layout_of_release_0_1(root: Path, notes: list[str]) -> Layout:
    """Finds the splits by their exact names alone, as release 0.1.0 did.

    Only for that release's stored runs, which must find their rows again. Never change this rule.
    """
    folders = _subfolders(root)
    found = {}
    for split in SPLITS:
        for folder in folders:
            if _is_named_exactly(folder, split):
                found[split] = folder
    if "train" not in found or (len(found) == 1 and not _subfolders(found["train"])):
        found = {"train": root}
    return {split: _class_folders(folder, notes) for split, folder in found.items()}


def _contents(folder: Path) -> tuple[list[Path], list[str]]:
    """Returns the visible subfolders, and the names of the images that lie directly in it."""
    try:
        with os.scandir(folder) as entries:
            visible = (entry for entry in entries if not finding.is_hidden(entry.name))
            is_folder = {entry.name: entry.is_dir() for entry in visible}
    except OSError as error:
        raise gpurun.InputError(
            f"{folder} can't be listed: {error.strerror}.", key="dataset.path"
        ) from error
    names = sorted(is_folder, key=lambda name: (class_key(name), name))
    subfolders = [folder / name for name in names if is_folder[name]]
    images = [name for name in names if not is_folder[name] and finding.is_picture(name)]
    return subfolders, images


def _subfolders(folder: Path) -> list[Path]:
    subfolders, _ = _contents(folder)
    return subfolders


def _has_images(folder: Path) -> bool:
    _, images = _contents(folder)
    return bool(images)


def _named_like(split: str, folders: Sequence[Path]) -> list[Path]:
    return [folder for folder in folders if split_of(folder.name) == split]


def _names(folders: Sequence[Path]) -> list[str]:
    return [folder.name for folder in folders]


def _class_keys(folders: Sequence[Path]) -> set[str]:
    return {class_key(folder.name) for folder in folders}


def _listed(folders: Sequence[Path]) -> str:
    return wording.some([f"{folder.name}/" for folder in folders])
