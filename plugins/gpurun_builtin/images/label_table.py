"""Lists the images that a table names, with the classes that it gives them."""

import posixpath
import re
from collections import Counter, defaultdict
from pathlib import Path

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.labels import are_enough
from gpurun_builtin.images import pictures
from gpurun_builtin.images.listing import Listing, check_count
from gpurun_builtin.images.options import ImageFolderOptions
from gpurun_builtin.images.splits import SPLITS, class_key, split_of
from gpurun_builtin.tables import cells
from gpurun_builtin.tables.grid import Grid, read_grid
from gpurun_builtin.tables.text import DELIMITERS


class _Images:
    """Finds a folder's images by how a table may name them."""

    def __init__(self, root: Path) -> None:
        self.count, self.example = 0, "1.png"
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for name in filter(pictures.is_picture, pictures.walk(root)):
            self.count, self.example = self.count + 1, name
            check_count(self.count, root)
            file = class_key(name.rpartition("/")[2])
            self._by_ending[file].append(name)
            self._by_ending[file.rpartition(".")[0]].append(name)

    def find(self, cell: str) -> list[str]:
        """Those whose path agrees with the cell's furthest back, as the table may have moved."""
        typed = cell.replace("\\", "/")
        *folders, file = class_key(typed).split("/")
        folders = [part for part in folders if part not in (".", "..")]
        found = self._by_ending.get(file, [])
        if len(found) == 1 and not folders:
            return found

        def agreement(name: str) -> tuple[int, bool]:
            own = class_key(name).split("/")[:-1]
            pairs = list(zip(reversed(folders), reversed(own), strict=False))
            return len(pairs) if all(a == b for a, b in pairs) else -1, typed == name

        best = max(map(agreement, found), default=(-1, False))
        return [name for name in found if agreement(name) == best and best[0] >= 0]


def by_table(options: ImageFolderOptions, context: gpurun.Context) -> Listing:
    listing, images = Listing(options.path), _Images(options.path)
    grid, file_column = _read(options, images, listing.notes)
    target = _target_column(grid, file_column, options)
    listing.notes.append(
        f"The column {grid.names[file_column]!r} names the images, and {grid.names[target]!r} "
        "their classes (dataset.file_column, dataset.target)."
    )
    labels = cells.class_names(grid, target, listing.notes)
    classes = _classes_by_image(grid, file_column, labels, images, options.path)
    if unlabelled := images.count - len(classes):
        count = wording.counted(unlabelled, "image")
        listing.notes.append(f"Ignored {count} that {grid.origin} gives no class.")
    spellings = {class_key(name): name for name in context.classes or ()}
    if len(spellings) == len(context.classes or ()):
        classes = {name: spellings.get(class_key(own), own) for name, own in classes.items()}
    listing.classes = sorted(set(classes.values()), key=lambda name: (class_key(name), name))
    is_free_text = len(listing.classes) > max(20, len(classes) // 2)
    if is_free_text or not are_enough(listing.classes, context):
        raise gpurun.InputError(
            f"dataset.target: {grid.origin} gives {len(classes):,} images "
            f"{wording.counted(len(listing.classes), 'different label')}. Classes are two or "
            "more, and repeat."
        )
    splits = _splits(list(classes), listing.notes)
    trained = {own for name, own in classes.items() if splits[name] == "train"}
    if untrained := sorted(set(listing.classes) - trained):
        raise gpurun.InputError(
            f"{grid.origin} gives no training image the class {wording.some(untrained)}. For "
            "images without a class, leave the cell empty."
        )
    codes = {name: code for code, name in enumerate(listing.classes)}
    order = list(SPLITS).index
    listing.names = sorted(classes, key=lambda n: (order(splits[n]), codes[classes[n]], n))
    listing.targets = [codes[classes[name]] for name in listing.names]
    listing.counts = dict(Counter(splits[name] for name in listing.names))
    return listing


def _read(options: ImageFolderOptions, images: _Images, notes: list[str]) -> tuple[Grid, int]:
    """The table, and its column of file names."""
    assert options.labels
    expected = [name for name in (options.file_column, options.target) if name]
    mend = None if expected else _without_titles
    grid = read_grid(options.labels, expected, said := list[str](), mend=mend)
    if options.file_column:
        column = grid.find(options.file_column, "dataset.file_column")
    else:
        column = _file_column(grid, images, options.path)
    name = grid.names[column]
    first = images.find(name)
    if first and first not in map(images.find, grid.texts(column)):
        grid = read_grid(options.labels, (), said := [], header=False, mend=_without_titles)
    notes += said
    return grid, column


def _without_titles(lines: list[str]) -> list[str]:
    """No column's name marks the header here, but a row has at least a file and a class."""
    for at, line in enumerate(lines):
        filled = [cell for cell in re.split(f"[{DELIMITERS}]", line) if cell.strip()]
        if len(filled) > 1 and not line.startswith("# "):
            return [""] * at + lines[at:]
    return lines


def _file_column(grid: Grid, images: _Images, root: Path) -> int:
    found = {index: set(filter(images.find, grid.texts(index))) for index in range(len(grid.names))}
    # A column of row numbers finds 1.png too, so those that spell the ending out go first.
    found = {i: each for i, each in found.items() if any(map(pictures.is_picture, each))} or found
    if not (most := max(map(len, found.values()), default=0)):
        first_row = ", ".join(wording.quoted(grid.texts(i)[0]) for i in list(found)[:5])
        raise gpurun.InputError(
            f"dataset.labels: no column of {grid.origin} names any of the {images.count:,} images "
            f"in {root}. Its first row has {first_row}, and they have names like {images.example}."
        )
    best = [index for index, each in found.items() if 2 * len(each) > most]
    best = [index for index in best if grid.names[index]] or best
    if len(best) > 1:
        raise gpurun.InputError(
            f"dataset.labels: {wording.some([grid.names[index] for index in best])} in "
            f"{grid.origin} could each name the images. Set dataset.file_column."
        )
    return best[0]


def _target_column(grid: Grid, file_column: int, options: ImageFolderOptions) -> int:
    if options.target:
        return grid.find(options.target, "dataset.target")
    others = [index for index, name in enumerate(grid.names) if name and index != file_column]
    if len(others) != 1:
        listed = wording.some([grid.names[index] for index in others]) or "no other column"
        raise gpurun.InputError(
            f"dataset.target: name the column of classes. Beside the images, {grid.origin} has "
            f"{listed}."
        )
    return others[0]


def _classes_by_image(
    grid: Grid, column: int, labels: list[str], images: _Images, root: Path
) -> dict[str, str]:
    classes: dict[str, str] = {}
    missing = []
    for row, (cell, label) in enumerate(zip(grid.texts(column), labels, strict=True)):
        if not label:
            continue
        if not (found := images.find(cell)):
            missing.append(f"{wording.quoted(cell)} (line {grid.lines[row]})")
        elif len(found) > 1:
            raise gpurun.InputError(
                f"{grid.place(row, column)}: {cell!r} could be {wording.some(found, 3)}. Write "
                "more of its path, or set dataset.path to the folder that is meant."
            )
        elif classes.setdefault(found[0], label) != label:
            raise gpurun.InputError(
                f"{grid.place(row, column)}: {cell!r} is {label!r} here, and "
                f"{classes[found[0]]!r} further up. An image has one class."
            )
    if missing:
        raise gpurun.InputError(
            f"{grid.origin} names {wording.counted(len(missing), 'image')} that {root} lacks: "
            f"{wording.some(missing, 20)}."
        )
    return classes


def _splits(names: list[str], notes: list[str]) -> dict[str, str]:
    """By the first folders in which the paths differ, if those are named like splits."""
    shared = len(posixpath.commonpath(names))
    tops = {name: name[shared:].lstrip("/").rpartition("/")[0].partition("/")[0] for name in names}
    named = {top: split_of(top)[0] for top in set(tops.values())}
    if "train" not in named.values():
        return dict.fromkeys(names, "train")
    held_out = {top: split for top, split in named.items() if split and split != "train"}
    if held_out:
        notes.append(f"The images in {wording.some(sorted(held_out))} are not trained on.")
    return {name: held_out.get(top, "train") for name, top in tops.items()}
