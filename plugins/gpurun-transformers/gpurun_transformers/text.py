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
from torch import Tensor
from torch.utils.data import Dataset

import gpurun
from gpurun_transformers import TextOptions, tokens

_FEW_CLASSES = 20
_FILE_NAME = re.compile(r".+\.(csv|tsv|txt|gz|zip|xlsx?)|\S*\w(\.[a-z]{2,7}|/)", re.IGNORECASE)


@dataclass(frozen=True)
class _Labelled:
    texts: Sequence[str]
    labels: Sequence[str]
    lines: Sequence[int]


@dataclass(frozen=True)
class Texts(Dataset[tuple[Tensor, Tensor]]):
    ids: Sequence[list[int]]
    targets: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.ids[row]), self.targets[row]


def build(options: TextOptions, context: gpurun.Context) -> gpurun.Data:
    notes: list[str] = []
    tables = {"train": _read(options.path, options, notes)}
    if options.test_path:
        tables["test"] = _read(options.test_path, options, notes)
    classes = _classes(tables["train"].labels, options, context)
    shown = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
    notes.insert(0, f"{len(classes):,} classes of {options.target!r}: {shown}.")
    texts = {split: table.texts for split, table in tables.items()}
    targets = {split: _codes(table, classes, options) for split, table in tables.items()}
    if not options.test_path:
        every, codes = texts["train"], targets["train"]
        for split, rows in gpurun.hold_out(codes, options.test_fraction, context, notes).items():
            texts[split], targets[split] = [every[row] for row in rows], codes[rows]

    tokenizer = tokens.for_training(options, context)
    ids = {split: tokenizer.encode(each, f"{split} texts", notes) for split, each in texts.items()}
    splits = {split: Texts(ids[split], torch.from_numpy(targets[split])) for split in ids}
    content = json.dumps([(split, ids[split], targets[split].tolist()) for split in ids])
    extra, dialect = tokenizer.extra, options.model_dump(include={"delimiter", "encoding"})
    is_recoded = context.state and context.state["vocabulary"] != extra["vocabulary"]
    return gpurun.Data(
        train=splits["train"],
        test=splits.get("test"),
        classes=classes,
        task="classification",
        collate=tokenizer.padding.with_targets,
        extra=extra,
        state={
            "text": options.text,
            "vocabulary": extra["vocabulary"],
            **dialect,
            **tokenizer.state,
        },
        recoded="the tokenizer is another." if is_recoded else None,
        deterministic=True,
        texts=texts,
        notes=notes,
        fingerprint=hashlib.sha256(content.encode()).hexdigest(),
    )


def _read(path: Path, options: TextOptions, notes: list[str]) -> _Labelled:
    table = gpurun.read_table(
        path,
        [options.text],
        labels=[options.target],
        delimiter=options.delimiter,
        encoding=options.encoding,
    )
    notes += table.notes
    rows = list(
        zip(table.columns[options.text], table.columns[options.target], table.lines, strict=True)
    )
    if not (kept := [row for row in rows if row[0] and row[1]]):
        raise gpurun.InputError(f"{path} has no row with both a text and a class.")
    if dropped := [line for text, label, line in rows if not (text and label)]:
        notes.append(
            f"Dropped {len(dropped):,} of {path.name}'s rows for lack of a text or a class, the "
            f"first at line {dropped[0]}."
        )
    return _Labelled(*zip(*kept, strict=True))


def _classes(labels: Sequence[str], options: TextOptions, context: gpurun.Context) -> list[str]:
    """Spelt as in an earlier run, whose other classes gpurun then adds."""
    known = list(context.classes or ())
    found = {name if (at := _place(name, known)) is None else known[at] for name in set(labels)}
    is_free_text = len(found) > max(_FEW_CLASSES, len(labels) // 2) and not found <= set(known)
    if is_free_text or (len(found) < 2 and not found & set(known)):
        raise gpurun.InputError(
            f"dataset.target: {options.target!r} in {options.path} has {len(found):,} different "
            f"values in {len(labels):,} rows. Classes are two or more, and repeat."
        )
    return sorted(found, key=lambda name: (len(name) * name.isdecimal(), name.casefold(), name))


def _place(label: str, classes: list[str]) -> int | None:
    alike = [at for at, name in enumerate(classes) if name.casefold() == label.casefold()]
    return classes.index(label) if label in classes else next(iter(alike), None)


def _codes(table: _Labelled, classes: list[str], options: TextOptions) -> Any:
    places = {label: _place(label, classes) for label in set(table.labels)}
    for label, line in zip(table.labels, table.lines, strict=True):
        if places[label] is None:
            raise gpurun.InputError(
                f"{options.test_path}, line {line}: the training rows have no class "
                f"{label!r:.60}. {gpurun.suggest(label, classes)}"
            )
    return np.array([places[label] for label in table.labels], np.int64)


def read(
    state: Mapping[str, Any], inputs: Sequence[str | Sequence[str]], context: gpurun.Context
) -> gpurun.Rows:
    """Each input is a table's file, or else a text."""
    texts, names, notes = list[str](), list[str](), list[str]()
    cells: Mapping[str, Sequence[str]] = {}
    for item in inputs:
        # os.path, since a Path raises on a sentence that is too long for a file's name.
        if isinstance(item, str) and (os.path.isfile(item) or _FILE_NAME.fullmatch(item)):  # noqa: PTH113
            table = _table(item, state)
            texts += table.columns[state["text"]]
            names += [f"{item}:{line}" for line in table.lines]
            notes += table.notes
            cells = table.cells if len(inputs) == 1 else {}
        else:
            texts.append(item if isinstance(item, str) else ", ".join(item))
            names.append(texts[-1])
    if empty := [name for name, text in zip(names, texts, strict=True) if not text.strip()]:
        notes.append(f"{len(empty):,} of the texts are empty, such as {empty[0]!r}.")
    tokenizer = tokens.kept(state, context)
    rows = [torch.tensor(ids) for ids in tokenizer.encode(texts, "texts", notes)]
    return gpurun.Rows(
        inputs=rows, collate=tokenizer.padding, names=names, columns=cells, notes=notes
    )


def _table(name: str, state: Mapping[str, Any]) -> gpurun.Table:
    """Its delimiter need not be the training file's, unless that is one which is not detected."""
    if not os.path.exists(name):  # noqa: PTH110
        raise gpurun.InputError(f"{name} does not exist. If it is a text, give it with --values.")
    delimiter = None if (state["delimiter"] or ",") in ",;|\t" else state["delimiter"]
    return gpurun.read_table(
        Path(name), [state["text"]], delimiter=delimiter, encoding=state["encoding"]
    )
