"""A table's texts as token ids, padded a batch at a time."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

import gpurun
from gpurun_transformers import TextOptions, tokens

_FEW_CLASSES = 20
_CLASSES_SHOWN = 10
_DETECTED_DELIMITERS = ",;|\t"
_FILE_NAME = re.compile(r".+\.(csv|tsv|txt|gz|zip|xlsx?)|\S*\w(\.[a-z]{2,7}|/)", re.IGNORECASE)


@dataclass(frozen=True)
class _LabelledRows:
    """The rows of a table that have both a text and a class."""

    texts: list[str]
    labels: list[str]
    lines: list[int]
    groups: list[str]
    """Empty if the table has none."""
    reading: Mapping[str, Any]


@dataclass(frozen=True)
class Texts(Dataset[tuple[Tensor, Tensor]]):
    """A split of tokenized texts, which differ in length."""

    ids: Sequence[list[int]]
    targets: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.ids[row]), self.targets[row]


def build(options: TextOptions, context: gpurun.Context) -> gpurun.Data:
    """Reads the tables, holds test rows out if there are none, and tokenizes the texts."""
    notes: list[str] = []
    reading = _stored_reading(options, context)
    train = _read_labelled(options.path, options.group, reading, options, notes)
    tables = {"train": train}
    if options.test_path:
        tables["test"] = _read_labelled(options.test_path, False, train.reading, options, notes)
    classes = _classes(tables["train"].labels, options, context)
    notes.insert(0, _classes_note(classes, options))
    texts, targets, groups = _split(tables, classes, options, context, notes)

    tokenizer = tokens.for_training(options, context)
    splits = {}
    for split in texts:
        ids = tokenizer.encode(texts[split], f"{split} texts", notes)
        splits[split] = Texts(ids, torch.from_numpy(targets[split]))
    extra = tokenizer.extra
    recoded = None
    if context.state and context.state["vocabulary"] != extra["vocabulary"]:
        recoded = "the tokenizer is another."
    return gpurun.Data(
        train=splits["train"],
        test=splits.get("test"),
        classes=classes,
        task="classification",
        groups=groups,
        identities=texts,
        collate=tokenizer.padding.with_targets,
        extra=extra,
        state={
            "text": options.text,
            "vocabulary": extra["vocabulary"],
            "delimiter": options.delimiter,
            "encoding": options.encoding,
            "reading": train.reading,
            **tokenizer.state,
        },
        recoded=recoded,
        deterministic=True,
        texts=texts,
        notes=notes,
        fingerprint=_fingerprint(splits),
    )


def _stored_reading(options: TextOptions, context: gpurun.Context) -> Mapping[str, Any] | None:
    """Returns how a stored run read its tables. Those of release 0.2.0 kept nothing."""
    if options.reading == 1:
        return {}
    if context.restoring and context.state:
        reading: Mapping[str, Any] = context.state.get("reading", {})
        return reading
    return None


def _read_labelled(
    path: Path,
    group: str | bool,
    reading: Mapping[str, Any] | None,
    options: TextOptions,
    notes: list[str],
) -> _LabelledRows:
    """Reads a table, and drops the rows that lack a text or a class."""
    table = gpurun.read_table(
        path,
        [options.text],
        labels=[options.target],
        delimiter=options.delimiter,
        encoding=options.encoding,
        group=group,
        reading=reading,
    )
    notes += table.notes
    texts = table.columns[options.text]
    labels = table.columns[options.target]
    kept = _LabelledRows(texts=[], labels=[], lines=[], groups=[], reading=table.reading)
    dropped_lines = []
    for row, (text, label, line) in enumerate(zip(texts, labels, table.lines, strict=True)):
        if text and label:
            kept.texts.append(text)
            kept.labels.append(label)
            kept.lines.append(line)
            if table.groups:
                kept.groups.append(table.groups[row])
        else:
            dropped_lines.append(line)
    if not kept.texts:
        raise gpurun.InputError(f"{path} has no row with both a text and a class.")
    if dropped_lines:
        notes.append(
            f"Dropped {len(dropped_lines):,} of {path.name}'s rows for lack of a text or a class, "
            f"the first at line {dropped_lines[0]}."
        )
    return kept


def _classes(labels: Sequence[str], options: TextOptions, context: gpurun.Context) -> list[str]:
    """Returns the classes in order, and refuses too few, or too many to be classes.

    They are spelt as in an earlier run, whose other classes gpurun then adds.
    """
    known = list(context.classes or ())
    found = set()
    for label in set(labels):
        code = _class_code(label, known)
        if code is None:
            found.add(label)
        else:
            found.add(known[code])
    are_too_many = len(found) > max(_FEW_CLASSES, len(labels) // 2) and not found.issubset(known)
    are_too_few = len(found) < 2 and found.isdisjoint(known)
    if are_too_many or are_too_few:
        raise gpurun.InputError(
            f"{options.target!r} in {options.path} has {len(found):,} different values in "
            f"{len(labels):,} rows. Classes are two or more, and repeat.",
            key="dataset.target",
        )
    return sorted(found, key=_class_order)


def _class_order(name: str) -> tuple[int, str, str]:
    """Sorts words first, then whole numbers by their length, so that 9 comes before 10."""
    digits = len(name) if name.isdecimal() else 0
    return digits, name.casefold(), name


def _class_code(label: str, classes: list[str]) -> int | None:
    """Finds a label among the classes as it is spelt, or else in another case."""
    if label in classes:
        return classes.index(label)
    for code, name in enumerate(classes):
        if name.casefold() == label.casefold():
            return code
    return None


def _classes_note(classes: list[str], options: TextOptions) -> str:
    shown = ", ".join(classes[:_CLASSES_SHOWN])
    if len(classes) > _CLASSES_SHOWN:
        shown += ", ..."
    return f"{len(classes):,} classes of {options.target!r}: {shown}."


def _split(
    tables: Mapping[str, _LabelledRows],
    classes: list[str],
    options: TextOptions,
    context: gpurun.Context,
    notes: list[str],
) -> tuple[dict[str, list[str]], dict[str, NDArray[np.int64]], list[str] | None]:
    """Returns each split's texts and targets, and any groups of the training rows."""
    texts = {split: table.texts for split, table in tables.items()}
    targets = {split: _targets(table, classes, options) for split, table in tables.items()}
    groups = tables["train"].groups or None
    if "test" not in tables:
        all_texts = texts["train"]
        all_targets = targets["train"]
        rows_by_split = gpurun.hold_out(
            all_targets,
            options.test_fraction,
            context,
            notes,
            groups=groups,
            inputs=np.array(all_texts, object),
        )
        if groups:
            groups = [groups[row] for row in rows_by_split["train"]]
        for split, rows in rows_by_split.items():
            texts[split] = [all_texts[row] for row in rows]
            targets[split] = all_targets[rows]
    return texts, targets, groups


def _targets(table: _LabelledRows, classes: list[str], options: TextOptions) -> NDArray[np.int64]:
    """Numbers a table's labels. Only the test table can have one that is no class."""
    codes = {label: _class_code(label, classes) for label in set(table.labels)}
    for label, line in zip(table.labels, table.lines, strict=True):
        if codes[label] is None:
            raise gpurun.InputError(
                f"{options.test_path}, line {line}: the training rows have no class "
                f"{label!r:.60}. {gpurun.suggest(label, classes)}"
            )
    return np.array([codes[label] for label in table.labels], np.int64)


def _fingerprint(splits: Mapping[str, Texts]) -> str:
    content = [(name, split.ids, split.targets.tolist()) for name, split in splits.items()]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def read(
    state: Mapping[str, Any], inputs: Sequence[str | Sequence[str]], context: gpurun.Context
) -> gpurun.Rows:
    """Reads the inputs of `predict`. Each is a table's file, or else a text."""
    texts: list[str] = []
    names: list[str] = []
    notes: list[str] = []
    columns: Mapping[str, Sequence[str]] = {}
    for item in inputs:
        if isinstance(item, str) and _is_file_name(item):
            table = _read_unlabelled(item, state)
            texts += table.columns[state["text"]]
            names += [f"{item}:{line}" for line in table.lines]
            notes += table.notes
            if len(inputs) == 1:
                columns = table.cells
        else:
            text = item if isinstance(item, str) else ", ".join(item)
            texts.append(text)
            names.append(text)
    empty = [name for name, text in zip(names, texts, strict=True) if not text.strip()]
    if empty:
        notes.append(f"{len(empty):,} of the texts are empty, such as {empty[0]!r}.")

    tokenizer = tokens.from_run(state, context)
    rows = [torch.tensor(ids) for ids in tokenizer.encode(texts, "texts", notes)]
    return gpurun.Rows(
        inputs=rows, collate=tokenizer.padding, names=names, columns=columns, notes=notes
    )


def _is_file_name(text: str) -> bool:
    """Tells whether a text names a file, or looks as if it should."""
    # os.path, since a Path raises on a sentence that is too long for a file's name.
    return os.path.isfile(text) or bool(_FILE_NAME.fullmatch(text))  # noqa: PTH113


def _read_unlabelled(name: str, state: Mapping[str, Any]) -> gpurun.Table:
    """Reads a table of texts to predict.

    Its delimiter need not be the training file's, unless that is one which is not detected.
    """
    if not os.path.exists(name):  # noqa: PTH110
        raise gpurun.InputError(
            f"{name} does not exist. If it is a text, give it as a row of values."
        )
    delimiter = state["delimiter"]
    if delimiter and delimiter in _DETECTED_DELIMITERS:
        delimiter = None
    return gpurun.read_table(
        Path(name),
        [state["text"]],
        delimiter=delimiter,
        encoding=state["encoding"],
        reading=state.get("reading", {}),
    )
