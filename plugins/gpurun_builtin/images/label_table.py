"""Lists the images that a table names, with the classes that it gives them."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.labels import are_enough
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.images import finding, several_labels
from gpurun_builtin.images.layout import SPLITS, class_key, split_of
from gpurun_builtin.images.listing import Listing
from gpurun_builtin.images.options import ImageFolderOptions
from gpurun_builtin.tables import cells
from gpurun_builtin.tables.columns import groups
from gpurun_builtin.tables.grid.grid import Grid, read_grid
from gpurun_builtin.tables.grid.text import DELIMITERS

_FEW_CLASSES = 20


class _ImageIndex:
    """Finds a folder's images by how a table may name them."""

    def __init__(self, root: Path, reading: Reading) -> None:
        self.root = root
        self.count = 0
        self.example = "1.png"
        self._by_file_name: dict[str, list[str]] = defaultdict(list)
        finder = finding.Finder(reading)
        for name in finder.below(root):
            self.count += 1
            self.example = name
            file_name = class_key(name.rpartition("/")[2])
            stem = file_name.rpartition(".")[0]
            self._by_file_name[file_name].append(name)
            self._by_file_name[stem].append(name)
        self.notes = finder.notes

    def find(self, cell: str) -> list[str]:
        """Returns the images that a cell may mean.

        Those are the ones whose path agrees with the cell's furthest back, as the table may have
        moved. Among equals, one that is spelled exactly so wins.
        """
        typed = cell.replace("\\", "/")
        *folders, file_name = class_key(typed).split("/")
        folders = [part for part in folders if part not in (".", "..")]
        candidates = self._by_file_name.get(file_name, [])
        if len(candidates) == 1 and not folders:
            return candidates

        scores = {}
        for name in candidates:
            image_folders = class_key(name).split("/")[:-1]
            pairs = list(zip(reversed(folders), reversed(image_folders), strict=False))
            if all(in_cell == on_disk for in_cell, on_disk in pairs):
                scores[name] = (len(pairs), typed == name)
        best = max(scores.values(), default=None)
        return [name for name, score in scores.items() if score == best]


def by_table(options: ImageFolderOptions, reading: Reading, context: gpurun.Context) -> Listing:
    """Lists the images that the table in `dataset.labels` gives a class, or labels."""
    notes: list[str] = []
    images = _ImageIndex(options.path, reading)
    grid, file_column = _read_table(options, images, reading, notes)
    target_column = _target_column(grid, file_column, options)
    notes.append(
        f"The column {grid.names[file_column]!r} names the images, and "
        f"{grid.names[target_column]!r} their classes (dataset.file_column, dataset.target)."
    )
    row_labels = cells.class_names(grid, target_column, notes)
    rows_by_image = _rows_by_image(grid, file_column, row_labels, images)
    if len(rows_by_image) < images.count:
        unlabelled = wording.counted(images.count - len(rows_by_image), "image")
        notes.append(f"Ignored {unlabelled} that {grid.origin} gives no class.")
    split_by_image = _split_by_image(list(rows_by_image), notes)

    targets: Mapping[str, Any]
    if options.task == "multi-label":
        classes, targets = _as_flags(rows_by_image, row_labels, grid, context)
    else:
        class_by_image = _class_by_image(rows_by_image, row_labels, grid, file_column)
        if not options.task and not reading.is_old:
            _refuse_combinations(set(class_by_image.values()), grid)
        class_by_image = _spelled_as_before(class_by_image, context.classes or ())
        classes = _checked_classes(class_by_image, grid, context)
        _check_all_are_trained(class_by_image, split_by_image, grid)
        codes = {label: code for code, label in enumerate(classes)}
        targets = {name: codes[label] for name, label in class_by_image.items()}

    split_order = list(SPLITS)

    def sort_key(name: str) -> tuple[int, Any, str]:
        return split_order.index(split_by_image[name]), targets[name], name

    names = sorted(targets, key=sort_key)
    group_by_image = _group_by_image(grid, file_column, target_column, options, images, notes)
    return Listing(
        groups=[group_by_image[name] for name in names] if group_by_image else [],
        root=options.path,
        reading=grid.reading,
        names=names,
        targets=[targets[name] for name in names],
        counts=dict(Counter(split_by_image[name] for name in names)),
        classes=classes,
        notes=notes + images.notes,
    )


def _read_table(
    options: ImageFolderOptions, images: _ImageIndex, reading: Reading, notes: list[str]
) -> tuple[Grid, int]:
    """Returns the table, and its column of file names."""
    assert options.labels
    expected = [name for name in (options.file_column, options.target) if name]
    mend = None if expected else _without_titles
    table_notes: list[str] = []
    grid = read_grid(options.labels, expected, table_notes, reading=reading, mend=mend)
    if options.file_column:
        column = grid.find(options.file_column, "dataset.file_column")
    else:
        column = _file_column(grid, images)

    # A header that names an image which no row does is really the first row.
    in_header = images.find(grid.names[column])
    if in_header and in_header not in map(images.find, grid.texts(column)):
        table_notes = []
        grid = read_grid(
            options.labels, (), table_notes, reading=reading, header=0, mend=_without_titles
        )
    notes += table_notes
    return grid, column


def _without_titles(lines: list[str]) -> list[str]:
    """Blanks the lines above the first that has two filled cells.

    No column's name marks the header here, but a row has at least a file and a class.
    """
    for index, line in enumerate(lines):
        filled = [cell for cell in re.split(f"[{DELIMITERS}]", line) if cell.strip()]
        if len(filled) > 1 and not line.startswith("# "):
            return [""] * index + lines[index:]
    return lines


def _file_column(grid: Grid, images: _ImageIndex) -> int:
    """Finds the column that names the most images, unless another comes close."""
    matches = {
        column: set(filter(images.find, grid.texts(column))) for column in range(len(grid.names))
    }
    columns = list(matches)
    # A column of row numbers finds 1.png too, so those that spell the ending out go first.
    with_endings = [column for column in columns if any(map(finding.is_picture, matches[column]))]
    columns = with_endings or columns
    most = max((len(matches[column]) for column in columns), default=0)
    if most == 0:
        first_row = ", ".join(wording.quoted(grid.texts(column)[0]) for column in columns[:5])
        raise gpurun.InputError(
            f"no column of {grid.origin} names any of the {images.count:,} images in "
            f"{images.root}. Its first row has {first_row}, and they have names like "
            f"{images.example}. {' '.join(images.notes)}".rstrip(),
            key="dataset.labels",
        )

    best = [column for column in columns if 2 * len(matches[column]) > most]
    with_names = [column for column in best if grid.names[column]]
    best = with_names or best
    if len(best) > 1:
        listed = wording.some([grid.names[column] for column in best])
        raise gpurun.InputError(
            f"{listed} in {grid.origin} could each name the images. Set dataset.file_column.",
            key="dataset.labels",
        )
    return best[0]


def _target_column(grid: Grid, file_column: int, options: ImageFolderOptions) -> int:
    if options.target:
        return grid.find(options.target, "dataset.target")
    taken = [file_column]
    if isinstance(options.group, str):
        taken.append(grid.find(options.group, "dataset.group"))
    others = [column for column, name in enumerate(grid.names) if name and column not in taken]
    if len(others) != 1:
        listed = wording.some([grid.names[column] for column in others]) or "no other column"
        raise gpurun.InputError(
            f"name the column of classes. Beside the images, {grid.origin} has {listed}.",
            key="dataset.target",
        )
    return others[0]


def _rows_by_image(
    grid: Grid, column: int, labels: list[str], images: _ImageIndex
) -> dict[str, list[int]]:
    """Finds the image of each row that has a label. It must exist."""
    rows_by_image = defaultdict(list)
    missing = []
    for row, (cell, label) in enumerate(zip(grid.texts(column), labels, strict=True)):
        if not label:
            continue
        found = images.find(cell)
        if not found:
            missing.append(f"{wording.quoted(cell)} (line {grid.lines[row]})")
            continue
        if len(found) > 1:
            raise gpurun.InputError(
                f"{grid.place(row, column)}: {cell!r} could be {wording.some(found, 3)}. Write "
                "more of its path, or set dataset.path to the folder that is meant."
            )
        rows_by_image[found[0]].append(row)
    if missing:
        problem = (
            f"{grid.origin} names {wording.counted(len(missing), 'image')} that {images.root} "
            f"lacks: {wording.some(missing, 20)}."
        )
        raise gpurun.InputError(" ".join([problem, *images.notes]))
    if not rows_by_image:
        raise gpurun.InputError(f"{grid.origin} gives no image a class.", key="dataset.target")
    return rows_by_image


def _class_by_image(
    rows_by_image: dict[str, list[int]], labels: list[str], grid: Grid, file_column: int
) -> dict[str, str]:
    for first, *others in rows_by_image.values():
        for row in others:
            if labels[row] != labels[first]:
                raise gpurun.InputError(
                    f"{grid.place(row, file_column)}: {grid.texts(file_column)[row]!r} is "
                    f"{labels[row]!r} here, and {labels[first]!r} further up. An image has one "
                    'class, unless dataset.task is "multi-label".'
                )
    return {name: labels[rows[0]] for name, rows in rows_by_image.items()}


def _refuse_combinations(labels: Collection[str], grid: Grid) -> None:
    if several_labels.are_combinations(labels):
        longest = sorted(labels, key=lambda label: (-len(label), label))
        raise gpurun.InputError(
            f"cells of {grid.origin} seem to hold several labels, as {wording.quoted(longest[0])} "
            'does. Set "multi-label" to learn each label, or "classification" to make each '
            "different cell a class.",
            key="dataset.task",
        )


def _as_flags(
    rows_by_image: dict[str, list[int]], row_labels: list[str], grid: Grid, context: gpurun.Context
) -> tuple[list[str], dict[str, list[int]]]:
    """Returns the labels, and each image's 0 or 1 for each of them."""
    different = set(filter(None, row_labels))
    has_row_for_each = any(
        len({row_labels[row] for row in rows}) > 1 for rows in rows_by_image.values()
    )
    if has_row_for_each and not several_labels.are_combinations(different):
        labels_by_cell = {cell: [cell] for cell in different}
    else:
        labels_by_cell = several_labels.split(different)
    labels = sorted(set(chain.from_iterable(labels_by_cell.values())), key=class_key)
    # The weights of an earlier run have an output for each of its labels, in its order.
    earlier = (context.state or {}).get("labels", [])
    if set(map(class_key, labels)) <= set(map(class_key, earlier)):
        labels = earlier
    if not 2 <= len(labels) <= max(_FEW_CLASSES, len(rows_by_image)):
        raise _wrong_count("Labels", len(labels), len(rows_by_image), grid)

    keys = [class_key(label) for label in labels]
    flags = {}
    for name, rows in rows_by_image.items():
        own = {class_key(label) for row in rows for label in labels_by_cell[row_labels[row]]}
        flags[name] = [int(key in own) for key in keys]
    return labels, flags


def _group_by_image(
    grid: Grid,
    file_column: int,
    target_column: int,
    options: ImageFolderOptions,
    images: _ImageIndex,
    notes: list[str],
) -> dict[str, str]:
    """Returns each image's group, or nothing if the table has no groups."""
    others = set(range(len(grid.names))) - {file_column, target_column}
    column = groups.find_column(grid, options.group, among=sorted(others), notes=notes)
    if column is None:
        return {}
    group_by_image: dict[str, str] = {}
    for cell, group in zip(grid.texts(file_column), groups.of_rows(grid, column), strict=True):
        group_by_image |= dict.fromkeys(images.find(cell), group)
    return group_by_image


def _spelled_as_before(
    class_by_image: dict[str, str], earlier_classes: Collection[str]
) -> dict[str, str]:
    """Spells the classes as an earlier run did, unless only their case told some of its apart."""
    spellings = {class_key(label): label for label in earlier_classes}
    if len(spellings) != len(earlier_classes):
        return class_by_image
    return {name: spellings.get(class_key(label), label) for name, label in class_by_image.items()}


def _checked_classes(
    class_by_image: dict[str, str], grid: Grid, context: gpurun.Context
) -> list[str]:
    """Returns the classes in order, and refuses too few, or too many to be classes."""
    classes = sorted(set(class_by_image.values()), key=lambda label: (class_key(label), label))
    is_free_text = len(classes) > max(_FEW_CLASSES, len(class_by_image) // 2)
    if is_free_text or not are_enough(classes, context):
        raise _wrong_count("Classes", len(classes), len(class_by_image), grid)
    return classes


def _wrong_count(kind: str, labels: int, images: int, grid: Grid) -> gpurun.InputError:
    return gpurun.InputError(
        f"{grid.origin} gives {images:,} images {wording.counted(labels, 'different label')}. "
        f"{kind} are two or more, and repeat.",
        key="dataset.target",
    )


def _split_by_image(names: Sequence[str], notes: list[str]) -> dict[str, str]:
    """Splits by the first folders in which the paths differ, if those are named like splits."""
    shared_length = len(posixpath.commonpath(names))
    folder_by_image = {name: _first_folder(name[shared_length:]) for name in names}
    split_by_folder = {folder: split_of(folder) for folder in set(folder_by_image.values())}
    if "train" not in split_by_folder.values():
        return dict.fromkeys(names, "train")
    held_out = {
        folder: split for folder, split in split_by_folder.items() if split and split != "train"
    }
    if held_out:
        notes.append(f"The images in {wording.some(sorted(held_out))} are not trained on.")
    return {name: held_out.get(folder, "train") for name, folder in folder_by_image.items()}


def _first_folder(path: str) -> str:
    """Returns the first folder of a file's path, or "" if it has none."""
    folders = path.lstrip("/").rpartition("/")[0]
    return folders.partition("/")[0]


def _check_all_are_trained(
    class_by_image: dict[str, str], split_by_image: dict[str, str], grid: Grid
) -> None:
    trained = {label for name, label in class_by_image.items() if split_by_image[name] == "train"}
    untrained = sorted(set(class_by_image.values()) - trained)
    if untrained:
        raise gpurun.InputError(
            f"{grid.origin} gives no training image the class {wording.some(untrained)}. For "
            "images without a class, leave the cell empty."
        )
