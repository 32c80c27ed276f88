"""Dates and times as people write them, in seconds since 1970.

pandas does the calendar. Left to guess a format, it would take day and month from the first row.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables.columns import Column
from gpurun_builtin.tables.errors import TableError

_CLOCK = re.compile(
    r"(?:^|(?<=\d)t|[ ,]+(?:at )?)(2[0-3]|[01]?\d)(?::|(?<=t\d\d))([0-5]\d)"
    r"(?::?([0-5]\d(?:[.,]\d+)?))?(?: ?([ap])\.?m\.?)? ?(?:z|utc|gmt)? ?"
    r"(?:([-+])(\d\d):?(\d\d)?)?$"
)
_NOISE = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b( of)?")
_MONTH = re.compile(
    r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(?:r?uary|ch|il|e|y|ust|t|(?:te|o|e)?m?ber)?(?![a-z])"
)
_CERTAIN = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
# These are dates only if the whole column is, as prices and codes may look alike.
_OF_MONTHS = ("%Y %m", "%b %Y", "%Y %b", "%m %Y")
_ORDERS = {
    "day": ("%d %m %Y", "%d %m %y"),
    "month": ("%m %d %Y", "%m %d %y"),
    "year": ("%y %m %d",),
}
_VERSION = re.compile(r"(\d\.\d+|\d+\.\d)\.\d\d?")
_FEW_VERSIONS = 20
_SAMPLED_TEXTS = 50


@dataclass(frozen=True)
class Dates:
    seconds: Array
    """For each row, and NaN for an empty cell."""
    first: str | None
    """Which of day, month and year the dates in figures begin with, if any leave that open."""


@dataclass(frozen=True)
class _Readings:
    """Each array has the seconds of each text, or NaN."""

    certain: Array
    doubtful: Array
    is_clock: Array
    """It has no day."""
    by_first: dict[str, Array]

    @property
    def is_likely(self) -> Array:
        return np.asarray(np.isfinite([self.certain, *self.by_first.values()]).any(0))


def are_dates(column: Column, date_format: str | None) -> bool:
    """Whether most cells are clearly dates, or all may be."""
    codes = np.flatnonzero([_is_filled(text) for text in column.texts])
    codes = codes[:: max(1, len(codes) // _SAMPLED_TEXTS)]
    texts = [column.texts[code] for code in codes]
    are_numbers = not column.is_word.any()
    if not texts or (are_numbers and not all(map(_is_compact, texts))):
        return False
    if not date_format:
        are_versions = len(texts) <= _FEW_VERSIONS and any(map(_VERSION.fullmatch, texts))
        if are_versions or np.mean([sum(map(str.isdigit, text)) >= 3 for text in texts]) < 0.5:
            return False
    readings = _read(texts, date_format)
    # Three short numbers, as in 10-10-10, may be a code.
    are_short = not any(re.search(r"\d{4}|[^\W\d]|:", text) for text in texts)
    if not are_numbers and readings.is_likely.mean() >= (0.9 if are_short else 0.5):
        return True
    if not np.isfinite(readings.doubtful).all():
        return False
    return bool(np.isfinite(_read([*filter(_is_filled, column.texts)], None).doubtful).all())


def read(column: Column, date_format: str | None, first: str | None = None) -> Dates:
    """`first` is training's, for a table that does not show its own."""
    if date_format not in column.as_dates:
        column.as_dates[date_format] = _read(column.texts, date_format)
    readings: _Readings = column.as_dates[date_format]
    is_filled = np.array([_is_filled(text) for text in column.texts])
    seconds = np.where(np.isnan(readings.certain), readings.doubtful, readings.certain)
    if (is_filled & ~readings.is_clock).any():
        seconds = np.where(readings.is_clock, np.nan, seconds)
    is_open = np.isnan(seconds) & readings.is_likely
    if is_open.any():
        first = _named_first(date_format) or _first(column, readings, is_open, first)
        seconds = np.where(is_open, readings.by_first[first], seconds)
    if (is_wrong := np.isnan(seconds) & is_filled).any():
        place, cell = column.first(is_wrong)
        like = f" with the {first} first, as the others are" if is_open.any() else ""
        if re.search(r"\b(9999|0000|0001)\b", cell):
            like = " of the years 1678 to 2261"
        raise TableError(
            f"{place}: {wording.quoted(cell)} is not a date{like}. Correct the cell.",
            "Or list it in dataset.missing if it means no value; or set dataset.date_format; or "
            "list the column in dataset.categories or dataset.ignore.",
        )
    return Dates(seconds[column.codes], first if is_open.any() else None)


def as_day(seconds: float) -> str:
    return str(np.datetime64(int(seconds // 86_400), "D"))


def _named_first(date_format: str | None) -> str | None:
    fields = "".join(re.findall("%-?([dmy])", date_format or ""))
    return {"dm": "day", "md": "month", "ym": "year"}.get(fields[:2])


def _first(column: Column, readings: _Readings, is_open: Array, trained: str | None) -> str:
    options = {first: seconds[is_open] for first, seconds in readings.by_first.items()}
    counts = {first: int(np.isfinite(seconds).sum()) for first, seconds in options.items()}
    best = [first for first, count in counts.items() if count == max(counts.values())]
    if trained in best:
        return trained
    if "year" in best and len(best) > 1:
        # A day of the month makes a year as well, and then spreads the dates over decades.
        spans = {first: np.nanmax(options[first]) - np.nanmin(options[first]) for first in best}
        if spans["year"] >= min(span for first, span in spans.items() if first != "year"):
            best.remove("year")
    texts = [column.texts[code] for code in np.flatnonzero(is_open)]
    if best == ["day", "month"] and all(re.match(r"\d+\. ?\d+\.", text) for text in texts):
        return "day"  # Where points part a date, the day comes first.
    one, other = readings.by_first[best[0]], readings.by_first[best[-1]]
    if not (differ := is_open & (np.abs(one - other) > 0)).any():
        return best[0]
    place, cell = column.first(differ)
    raise TableError(
        f"{place}: {cell!r} could have the {best[0]} or the {best[-1]} first, and no other cell "
        "tells. Write the dates as 2024-12-31.",
        'Or set dataset.date_format, such as "%d/%m/%Y" or "%m/%d/%Y".',
    )


def _is_filled(text: str) -> bool:
    return text.casefold() not in ("", "nat", "none", "-", "--", ".")


def _is_compact(text: str) -> bool:
    return re.fullmatch(r"(19|20)\d{6}", text) is not None


def _read(texts: Sequence[str], date_format: str | None) -> _Readings:
    written, clocks = zip(*map(_day_and_clock, texts), strict=True)
    codes, distinct = pd.factorize(np.array(written, object))
    days, clock = [_tidy(day) for day in distinct], np.array(clocks)

    def under(formats: Sequence[str], among: Sequence[str] = days) -> Array:
        seconds = np.fmin.reduce([_seconds(among, each) for each in formats])
        moments: Array = seconds[codes] + np.nan_to_num(clock)
        return moments

    compact = under(["%Y%m%d"], [day if _is_compact(day) else "" for day in distinct])
    certain = np.fmin(under(_CERTAIN), np.where(np.isnan(clock), np.nan, compact))
    doubtful = np.fmin(under(_OF_MONTHS), compact)
    is_clock = (distinct == "")[codes]
    doubtful = np.where(is_clock, clock, doubtful)
    if date_format:
        named = _seconds(texts, date_format)
        certain = np.where(np.isnan(named), certain, named)
    by_first = {first: under(formats) for first, formats in _ORDERS.items()}
    return _Readings(certain, doubtful, is_clock, by_first)


def _day_and_clock(text: str) -> tuple[str, float]:
    """The clock in seconds from midnight, in UTC where it names a zone."""
    text = text.casefold()
    if not (clock := _CLOCK.search(text)):
        return text, np.nan
    hour, minute, second, half, sign, *zone = clock.groups("")
    hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
    shift = int(f"{sign}1") * (int(zone[0]) * 60 + int(zone[1] or 0)) if sign else 0
    minutes = hours * 60 + int(minute) - shift
    return text[: clock.start()], minutes * 60 + float(second.replace(",", ".") or 0)


def _tidy(day: str) -> str:
    return re.sub(r"[-/., 年月日]+", " ", _MONTH.sub(r" \1 ", _NOISE.sub("", day))).strip()


def _seconds(texts: Sequence[str], date_format: str) -> Array:
    # pandas reads "now" and "today" under any format.
    dated = pd.Series([text if re.search(r"\d", text) else "" for text in texts], dtype=object)
    try:
        moments = pd.to_datetime(dated, format=date_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise gpurun.InputError(f"dataset.date_format: {error}.") from error
    moments = moments.where(moments.dt.year.between(1678, 2261))
    if "%y" in date_format:  # strptime takes 68 for 2068, and data is mostly of the past.
        moments = moments.where(moments.dt.year < 2050, moments - pd.DateOffset(years=100))
    seconds: Array = (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
    return seconds
