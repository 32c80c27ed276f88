"""Decides which columns are inputs, and fits each one's coding to the training rows."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.files import IMAGE_SUFFIXES
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables import features
from gpurun_builtin.tables.columns import dates, kinds
from gpurun_builtin.tables.columns.categories import Matcher
from gpurun_builtin.tables.columns.column import Column
from gpurun_builtin.tables.numerals import without_nan
from gpurun_builtin.tables.options import TableOptions
from gpurun_builtin.tables.parsing import Parsed

_FEWEST_TO_MARK = 3
# The user must see the columns, to notice one that gives the target away.
_MOST_LISTED_COLUMNS = 40
# Two of the reasons to drop a column.
_TEXTS = "identifiers, names or free text (dataset.categories keeps them)"
_IMAGES = 'names of images (to train on those, use "image-folder" with dataset.labels)'


@dataclass(kw_only=True)
class Fitter:
    """Describes each input column as a feature, and notes what it took or dropped."""

    parsed: Parsed
    options: TableOptions
    rows: Array
    """The rows that have a target."""
    train_rows: Array
    group_column: int | None
    """It is no input, unless the options list it as one."""
    is_resumed: bool
    """The run has said already which columns it dropped."""
    notes: list[str]
    dropped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The dropped columns' names, by the reason."""

    def fit(self) -> dict[int, features.State]:
        """Returns the features by their column's index."""
        if self.parsed.unnamed:
            self.dropped["unnamed"] = self.parsed.unnamed
        if self.parsed.earlier:
            fitted = self.parsed.earlier
            self._drop_others(fitted)
        else:
            fitted = self._fit_candidates()

        dropped = [
            f"Dropped as {reason}: {wording.some(names)}." for reason, names in self.dropped.items()
        ]
        only_marks_emptiness = all(feature["categories"] == [] for feature in fitted.values())
        if only_marks_emptiness:
            self._refuse_free_text()
        if not fitted:
            problem = f"{self.parsed.grid.origin} has no input columns (dataset.features)."
            raise gpurun.InputError(" ".join([problem, *dropped]))
        self.notes += self._summary(fitted) + dropped
        return fitted

    def _drop_others(self, earlier: dict[int, features.State]) -> None:
        if self.is_resumed:
            return
        for index in self.parsed.candidates:
            if index not in earlier and not self._drops_as_group(index):
                self.dropped["unknown to the run's weights"].append(self.parsed.grid.names[index])

    def _fit_candidates(self) -> dict[int, features.State]:
        """Fits each column that may be an input, and returns those kept by their index.

        Each of the methods that fit a kind returns None for a column that it drops.
        """
        fit_by_kind = {
            "numbers": self._fit_numbers,
            "categories": self._fit_categories,
            "dates": self._fit_dates,
        }
        fitted: dict[int, features.State] = {}
        for index in self.parsed.candidates:
            if self._drops_as_group(index):
                continue
            column = self.parsed.columns[index]
            kind = self.parsed.kind(index, self.options)
            feature = fit_by_kind[kind](column)
            if feature:
                fitted[index] = {"name": column.name, "categories": None, **feature}
        return fitted

    def _drops_as_group(self, index: int) -> bool:
        is_listed = self.options.features or index in self.parsed.named_kinds
        if index != self.group_column or is_listed:
            return False
        self.dropped["the groups of the split"].append(self.parsed.grid.names[index])
        return True

    def _fit_numbers(self, column: Column) -> features.State | None:
        values = without_nan(self._with_target(column.numbers()))
        if not len(values):
            self._drop(column, "empty")
            return None
        if not self.options.features and kinds.are_row_numbers(column.name, values):
            self._drop(column, "row numbers (dataset.features keeps them)")
            return None
        trained = column.values[self.train_rows]
        is_empty = np.isnan(trained)
        filled = without_nan(trained)
        span = None
        if len(filled):
            span = [float(filled.min()), float(filled.max())]
        if span and kinds.may_be_serial_dates(column.name, *span):
            self.notes.append(
                f"{column.name!r} is read as numbers, but may be a spreadsheet's dates. To learn "
                "from weekdays and seasons too, format it as dates and save it again."
            )
        return {"range": span, **self._empty_mark(is_empty)}

    def _with_target(self, values: Array) -> Array:
        """Returns the values of `rows`, and copies none where those are all."""
        if len(self.rows) == len(values):
            return values
        return np.asarray(values[self.rows])

    def _fit_dates(self, column: Column) -> features.State | None:
        found = dates.read(column, self.options.date_format)
        seconds = found.seconds[self.train_rows]
        is_empty = np.isnan(seconds)
        filled = seconds[~is_empty]
        if not len(filled):
            self._drop(column, "empty")
            return None
        date = {
            "parts": features.date_parts(filled) or ["trend"],
            "origin": float(filled.min()),
            "end": float(filled.max()),
            "first": found.first,
        }
        return {"date": date, **self._empty_mark(is_empty)}

    def _fit_categories(self, column: Column) -> features.State | None:
        matcher = Matcher(self.options.case_sensitive, by_value=self.parsed.coding > 1)
        if column.index not in self.parsed.named_kinds:
            texts = [text for text in column.texts if text]
            distinct = len({matcher.key(text) for text in texts})
            filled = int((~column.is_empty).sum())
            all_differ = distinct == filled and filled > 1
            if all_differ and not self.options.features and all(map(_names_image, texts)):
                self._drop(column, _IMAGES)
                return None
            if not kinds.are_few(distinct, filled):
                return self._fit_many_texts(column, distinct)
        labels = matcher.fit(column, self.train_rows, self.notes)
        if not labels:
            self._drop(column, "empty")
            return None
        return {"categories": labels, "range": None}

    def _fit_many_texts(self, column: Column, distinct: int) -> features.State | None:
        """Handles a column with too many different texts to be categories."""
        if self.options.features:
            if column.is_numeric and not column.is_word.any():
                return self._fit_numbers(column)
            raise gpurun.InputError(
                f"{column.name!r} in {column.grid.origin} has {distinct:,} different texts, like "
                "names. Leave it out, or list it in dataset.categories.",
                key="dataset.features",
            )
        self._drop(column, _TEXTS)
        mark = self._empty_mark(column.is_empty[self.train_rows])
        if not mark:
            return None
        return {"categories": [], **mark}

    def _empty_mark(self, is_empty: Array) -> dict[str, bool]:
        """Returns the key that makes emptiness an input, if enough cells are empty and filled."""
        empty = np.count_nonzero(is_empty)
        rarer = min(empty, len(is_empty) - empty)
        if self.parsed.coding > 1 and rarer >= _FEWEST_TO_MARK:
            return {"marks_empty": True}
        return {}

    def _drop(self, column: Column, reason: str) -> None:
        self.dropped[reason].append(column.name)

    def _refuse_free_text(self) -> None:
        for index in self.parsed.candidates:
            column = self.parsed.columns[index]
            if column.name not in self.dropped.get(_TEXTS, ()):
                continue
            if np.median([text.count(" ") for text in column.texts]) >= 2:
                raise gpurun.InputError(
                    f"The only input in {column.grid.origin} is free text, in {column.name!r}. "
                    'To learn from it, use the data set "text" and the model "transformer", of '
                    "the plugin gpurun-transformers (docs/reference/fine-tuning.md)."
                )

    def _summary(self, fitted: dict[int, features.State]) -> list[str]:
        """Returns notes that list the inputs by kind."""
        empty_cells = {}
        categories = []
        date_columns = []
        marked = []
        for index, feature in fitted.items():
            name = feature["name"]
            if features.is_numbers(feature):
                values = self._with_target(self.parsed.columns[index].values)
                empty_cells[name] = int(np.count_nonzero(np.isnan(values)))
            if feature["categories"]:
                categories.append(f"{name} ({len(feature['categories'])})")
            if "date" in feature:
                date_columns.append(f"{name} ({_describe_date(feature['date'])})")
            if feature.get("marks_empty"):
                marked.append(name)
        gaps = [f"{name} ({count:,})" for name, count in empty_cells.items() if count]
        lists = {
            "Numbers": list(empty_cells),
            "Categories": categories,
            "Dates": date_columns,
            "Empty number cells": gaps,
            "Also an input is whether these are empty": marked,
        }
        return [
            f"{title}: {wording.some(items, _MOST_LISTED_COLUMNS)}."
            for title, items in lists.items()
            if items
        ]


def _names_image(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def _describe_date(date: features.State) -> str:
    facts = []
    last_day = dates.as_day(date["end"])
    # Times without a day all fall on the first day of 1970.
    if last_day != dates.as_day(0):
        facts.append(f"{dates.as_day(date['origin'])} to {last_day}")
    if date["first"]:
        facts.append(f"{date['first']} first")
    facts.append(", ".join(date["parts"]))
    return "; ".join(facts)
