"""Which columns are inputs, and how the training rows say to code each."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.images import pictures
from gpurun_builtin.tables import calendar, dates, features, kinds
from gpurun_builtin.tables.categories import Matcher
from gpurun_builtin.tables.columns import Column
from gpurun_builtin.tables.options import TableOptions
from gpurun_builtin.tables.parsing import Parsed

_FEWEST_TO_MARK = 3
_TEXTS = "identifiers, names or free text (dataset.categories keeps them)"
_IMAGES = 'names of images (to train on those, use "image-folder" with dataset.labels)'


@dataclass(kw_only=True)
class Fitter:
    parsed: Parsed
    options: TableOptions
    rows: Array
    """Those that have a target."""
    train_rows: Array
    notes: list[str]
    dropped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Columns' names, by the reason."""

    def fit(self) -> dict[int, features.State]:
        parsed = self.parsed
        if parsed.unnamed:
            self.dropped["unnamed"] = parsed.unnamed
        if fitted := parsed.earlier:
            if others := [parsed.grid.names[i] for i in parsed.candidates if i not in fitted]:
                self.dropped["unknown to the run's weights"] = others
        else:
            fit = {"numbers": self._numbers, "categories": self._categories, "dates": self._dates}
            fitted = {
                index: {"name": parsed.grid.names[index], "categories": None, **feature}
                for index in parsed.candidates
                if (feature := fit[parsed.kind(index, self.options)](parsed.columns[index]))
            }
        dropped = [f"Dropped as {why}: {wording.some(n)}." for why, n in self.dropped.items()]
        if all(feature["categories"] == [] for feature in fitted.values()):
            self._refuse_free_text()
        if not fitted:
            problem = f"{parsed.grid.origin} has no input columns (dataset.features)."
            raise gpurun.InputError(" ".join([problem, *dropped]))
        self.notes += self._summary(fitted) + dropped
        return fitted

    def _numbers(self, column: Column) -> features.State | None:
        values = column.numbers()[self.rows]
        values = values[~np.isnan(values)]
        if not len(values):
            return self._drop(column, "empty")
        if not self.options.features and kinds.are_row_numbers(column.name, values):
            return self._drop(column, "row numbers (dataset.features keeps them)")
        trained = column.values[self.train_rows]
        filled = trained[~np.isnan(trained)]
        span = [float(filled.min()), float(filled.max())] if len(filled) else None
        return {"range": span, **self._marks(np.isnan(trained))}

    def _dates(self, column: Column) -> features.State | None:
        found = dates.read(column, self.options.date_format)
        seconds = found.seconds[self.train_rows]
        filled = seconds[~np.isnan(seconds)]
        if not len(filled):
            return self._drop(column, "empty")
        parts = calendar.parts_for(filled) or ["trend"]
        origin, end = float(filled.min()), float(filled.max())
        date = {"parts": parts, "origin": origin, "end": end, "first": found.first}
        return {"date": date, **self._marks(np.isnan(seconds))}

    def _categories(self, column: Column) -> features.State | None:
        matcher = Matcher(self.options.case_sensitive, by_value=self.parsed.coding > 1)
        if column.index not in self.parsed.named_kinds:
            texts, filled = [*filter(None, column.texts)], int((~column.is_empty).sum())
            count = len({*map(matcher.key, texts)})
            if self.options.features and not kinds.are_few(count, filled):
                if column.is_numeric and not column.is_word.any():
                    return self._numbers(column)
                raise gpurun.InputError(
                    f"dataset.features: {column.name!r} in {column.grid.origin} has {count:,} "
                    "different texts, like names. Leave it out, or list it in dataset.categories."
                )
            are_own = not self.options.features and count == filled > 1
            if are_own and all(map(pictures.is_picture, texts)):
                return self._drop(column, _IMAGES)
            if not kinds.are_few(count, filled):
                marks = self._marks(column.is_empty[self.train_rows])
                self._drop(column, _TEXTS)
                return marks and {"categories": [], **marks}
        labels = matcher.fit(column, self.train_rows, self.notes)
        return {"categories": labels, "range": None} if labels else self._drop(column, "empty")

    def _marks(self, is_empty: Array) -> dict[str, bool]:
        is_telling = min(is_empty.sum(), (~is_empty).sum()) >= _FEWEST_TO_MARK
        return {"marks_empty": True} if is_telling and self.parsed.coding > 1 else {}

    def _drop(self, column: Column, why: str) -> features.State | None:
        self.dropped[why].append(column.name)
        return None

    def _refuse_free_text(self) -> None:
        for index in self.parsed.candidates:
            column = self.parsed.columns[index]
            if column.name not in self.dropped.get(_TEXTS, ()):
                continue
            if np.median([text.count(" ") for text in column.texts]) >= 2:
                raise gpurun.InputError(
                    f"The only input in {column.grid.origin} is free text, in {column.name!r}. "
                    'To learn from it, use the data set "text" and the model "transformer", of '
                    "the plugin gpurun-transformers (docs/fine-tuning.md)."
                )

    def _summary(self, fitted: dict[int, features.State]) -> list[str]:
        gaps = {
            feature["name"]: int(np.isnan(self.parsed.columns[index].values[self.rows]).sum())
            for index, feature in fitted.items()
            if features.is_numbers(feature)
        }
        every = fitted.values()
        lists = {
            "Numbers": list(gaps),
            "Categories": [
                f"{f['name']} ({len(f['categories'])})" for f in every if f["categories"]
            ],
            "Dates": [_described(f["name"], f["date"]) for f in every if "date" in f],
            "Empty number cells": [f"{name} ({count:,})" for name, count in gaps.items() if count],
            "Also an input is whether these are empty": [
                f["name"] for f in every if f.get("marks_empty")
            ],
        }
        return [f"{title}: {wording.some(items)}." for title, items in lists.items() if items]


def _described(name: str, date: features.State) -> str:
    ends = [dates.as_day(date[key]) for key in ("origin", "end")]
    span = "" if ends[1] == dates.as_day(0) else f"{ends[0]} to {ends[1]}; "
    first = f"{date['first']} first; " if date["first"] else ""
    return f"{name} ({span}{first}{', '.join(date['parts'])})"
