"""Reads dates and times as people write them, as seconds since 1970.

tables/features.py turns those seconds into a model's inputs.

pandas reads the days, the times and the zones. It is always told the format. Left to guess, it
takes the order of day and month from the first row or from each cell anew, takes codes such as
10-12 for dates, and lets today's date decide the century of a two-digit year.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pandas as pd

import gpurun
from gpurun_builtin.common import wording
from gpurun_builtin.common.types import Array
from gpurun_builtin.tables.columns.column import Column
from gpurun_builtin.tables.errors import TableError

SECONDS_A_DAY = 86_400

# The formats apply to a day whose fields are parted by single spaces.
_CERTAIN_FORMATS = (
    *("%Y %m %d", "%Y %b %d", "%Y %B %d"),
    *("%d %b %Y", "%d %B %Y", "%d %b %y", "%d %B %y"),
    *("%b %d %Y", "%B %d %Y", "%b %d %y", "%B %d %y"),
)
# These are dates only if the whole column is, as prices and codes may look alike.
_MONTH_FORMATS = ("%Y %m", "%m %Y", "%Y %b", "%Y %B", "%b %Y", "%B %Y")
_FORMATS_BY_FIRST = {
    "day": ("%d %m %Y", "%d %m %y"),
    "month": ("%m %d %Y", "%m %d %y"),
    "year": ("%y %m %d",),
}
_OTHER_SPELLINGS = {"sept": "sep", "febuary": "feb"}

_BEFORE_TIME = re.compile(r"(?:^|[ ,]+(?:at )?|(?<=\d)t)(?=\d\d?:\d\d|(?<=t)\d{4})")
_WEEKDAY_OR_ORDINAL = re.compile(
    r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b( of)?"
)
_DAY_FIELD = re.compile(r"[a-z]+|[^-/., 年月日a-z]+")
_AM_OR_PM = re.compile(r"([ap])\.?m\.?")
_UTC_NAME = re.compile(r"z|utc|gmt")
# pandas takes an odd number of digits, a bare point, and a word after a zone. Such texts are more
# often spans, as 8:00-9:00 is, or codes, as 1:22:3 is.
_NOT_A_TIME = re.compile(r"[-+:](\d|\d{3})(?!\d)|\d[.,](?!\d)|[-+].*[a-z]")
_VERSION = re.compile(r"(\d\.\d+|\d+\.\d)\.\d\d?")
_EMPTY_WORDS = ("", "nat", "none", "-", "--", ".")
_FEW_VERSIONS = 20
_SAMPLED_TEXTS = 50


@dataclass(frozen=True)
class Dates:
    """A column as dates."""

    seconds: Array
    """For each row, and NaN for an empty cell."""
    first: str | None
    """Which of day, month and year the dates in figures begin with, if any leave that open."""


@dataclass(frozen=True)
class _Readings:
    """The ways to read some texts. Each has the seconds of every text, or NaN."""

    certain: Array
    doubtful: Array
    """Months, bare times, and numbers such as 20241231."""
    by_first: dict[str, Array]
    """Dates in figures, with the day, the month or the year first."""
    is_time_only: Array

    @property
    def is_likely(self) -> Array:
        readings = [self.certain, *self.by_first.values()]
        return np.asarray(np.isfinite(readings).any(0))


def are_dates(column: Column, date_format: str | None) -> bool:
    """Whether most cells are clearly dates, or all may be."""
    filled = [text for text in column.texts if _is_filled(text)]
    stride = max(1, len(filled) // _SAMPLED_TEXTS)
    sample = filled[::stride]
    if not sample:
        return False
    are_numbers = not column.is_word.any()
    if are_numbers and not all(map(_is_compact, sample)):
        return False
    if not date_format and not _may_be_dates(sample):
        return False

    readings = _read_every_way(sample, date_format)
    if not are_numbers and readings.is_likely.mean() >= _share_needed(sample):
        return True
    if not np.isfinite(readings.doubtful).all():
        return False
    return bool(np.isfinite(_read_every_way(filled, None).doubtful).all())


def _may_be_dates(texts: Sequence[str]) -> bool:
    """Rules out version numbers, and texts with too few digits."""
    if len(texts) <= _FEW_VERSIONS and any(map(_VERSION.fullmatch, texts)):
        return False
    has_digits = [sum(map(str.isdigit, text)) >= 3 for text in texts]
    return bool(np.mean(has_digits) >= 0.5)


def _share_needed(texts: Sequence[str]) -> float:
    """Returns the share that must be dates. Three short numbers, as in 10-10-10, may be a code."""
    if any(re.search(r"\d{4}|[^\W\d]|:", text) for text in texts):
        return 0.5
    return 0.9


def read(column: Column, date_format: str | None, trained_first: str | None = None) -> Dates:
    """Reads a column of dates, or names the first cell that is not one.

    `trained_first` is what came first in training, for a table that does not show its own order.
    """
    if date_format not in column.as_dates:
        column.as_dates[date_format] = _read_every_way(column.texts, date_format)
    readings: _Readings = column.as_dates[date_format]
    is_filled = np.array([_is_filled(text) for text in column.texts])
    seconds = np.where(np.isnan(readings.certain), readings.doubtful, readings.certain)
    has_days = (is_filled & ~readings.is_time_only).any()
    if has_days:
        seconds = np.where(readings.is_time_only, np.nan, seconds)

    first = None
    needs_order = np.isnan(seconds) & readings.is_likely
    if needs_order.any():
        first = _first_in_format(date_format)
        if first is None:
            first = _infer_first(column, readings, needs_order, trained_first)
        seconds = np.where(needs_order, readings.by_first[first], seconds)

    is_wrong = np.isnan(seconds) & is_filled
    if is_wrong.any():
        _refuse_cell(column, is_wrong, first)
    return Dates(seconds[column.codes], first)


def as_day(seconds: float) -> str:
    """Formats a date as 2024-12-31."""
    return str(np.datetime64(int(seconds // SECONDS_A_DAY), "D"))


def _refuse_cell(column: Column, is_wrong: Array, first: str | None) -> NoReturn:
    place, cell = column.first_flagged(is_wrong)
    wanted = "a date"
    if re.search(r"\b(9999|0000|0001)\b", cell):
        wanted = "a date of the years 1678 to 2261"
    elif first:
        wanted = f"a date with the {first} first, as the others are"
    raise TableError(
        f"{place}: {wording.quoted(cell)} is not {wanted}. Correct the cell.",
        "Or list it in dataset.missing if it means no value; or set dataset.date_format; or "
        "list the column in dataset.categories or dataset.ignore.",
    )


def _first_in_format(date_format: str | None) -> str | None:
    fields = "".join(re.findall("%-?([dmy])", date_format or ""))
    return {"dm": "day", "md": "month", "ym": "year"}.get(fields[:2])


def _infer_first(
    column: Column, readings: _Readings, needs_order: Array, trained_first: str | None
) -> str:
    """Chooses the order that reads the most cells. A tie is an error if the dates then differ."""
    by_first = {first: seconds[needs_order] for first, seconds in readings.by_first.items()}
    counts = {first: np.isfinite(seconds).sum() for first, seconds in by_first.items()}
    best = [first for first, count in counts.items() if count == max(counts.values())]
    if trained_first in best:
        return trained_first

    if "year" in best and len(best) > 1:
        # A day of the month makes a year as well, and then spreads the dates over decades.
        spans = {first: np.nanmax(by_first[first]) - np.nanmin(by_first[first]) for first in best}
        year_span = spans.pop("year")
        if year_span >= min(spans.values()):
            best.remove("year")

    if best == ["day", "month"]:
        texts = [column.texts[code] for code in np.flatnonzero(needs_order)]
        # Where points part a date, the day comes first.
        if all(re.match(r"\d+\. ?\d+\.", text) for text in texts):
            return "day"

    gaps = np.abs(readings.by_first[best[0]] - readings.by_first[best[-1]])
    is_ambiguous = needs_order & (gaps > 0)
    if not is_ambiguous.any():
        return best[0]
    place, cell = column.first_flagged(is_ambiguous)
    raise TableError(
        f"{place}: {cell!r} could have the {best[0]} or the {best[-1]} first, and no other cell "
        "tells. Write the dates as 2024-12-31.",
        'Or set dataset.date_format, such as "%d/%m/%Y" or "%m/%d/%Y".',
    )


def _is_filled(text: str) -> bool:
    return text.casefold() not in _EMPTY_WORDS


def _is_compact(text: str) -> bool:
    """Whether it is like 20241231."""
    return re.fullmatch(r"(19|20)\d{6}", text) is not None


def _read_every_way(texts: Sequence[str], date_format: str | None) -> _Readings:
    """Reads the texts under all formats. Days repeat, so each distinct one is read once."""
    written_days, times = _split_off_times(texts)
    codes, days = pd.factorize(written_days)
    spaced_days = [_spaced(day) for day in days]
    time_of_day = np.nan_to_num(times)

    def read_as(formats: Sequence[str], distinct_days: Sequence[str]) -> Array:
        seconds: Array = _parse(distinct_days, formats)[codes] + time_of_day
        return seconds

    is_compact = np.array([_is_compact(day) for day in days])
    compact = read_as(["%Y%m%d"], np.where(is_compact, days, "").tolist())
    compact_with_time = np.where(np.isnan(times), np.nan, compact)
    certain = np.fmin(read_as(_CERTAIN_FORMATS, spaced_days), compact_with_time)
    if date_format:
        as_named = _parse(texts, [date_format])
        certain = np.where(np.isnan(as_named), certain, as_named)

    is_time_only = (days == "")[codes]
    doubtful = np.fmin(read_as(_MONTH_FORMATS, spaced_days), compact)
    doubtful = np.where(is_time_only, times, doubtful)
    by_first = {
        first: read_as(formats, spaced_days) for first, formats in _FORMATS_BY_FIRST.items()
    }
    return _Readings(
        certain=certain, doubtful=doubtful, by_first=by_first, is_time_only=is_time_only
    )


def _split_off_times(texts: Sequence[str]) -> tuple[Array, Array]:
    """Returns each text's day as written, and its time in seconds from midnight, or NaN.

    A text whose time cannot be read stays whole, so that it is no day either.
    """
    folded = [text.casefold() for text in texts]
    days = []
    written_times = []
    for text in folded:
        gap = _BEFORE_TIME.search(text)
        if gap:
            days.append(text[: gap.start()])
            written_times.append(text[gap.end() :])
        else:
            days.append(text)
            written_times.append("")
    codes, distinct_times = pd.factorize(np.array(written_times, object))
    times = _parse_times(distinct_times)[codes]
    return np.where(np.isnan(times), np.array(folded, object), np.array(days, object)), times


def _parse_times(times: Array) -> Array:
    """Reads times of day as seconds from midnight, in UTC where they name a zone."""
    texts = [_as_iso_time(time) for time in times]
    moments = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True).as_unit("ns")
    # The seconds are rounded by themselves, since stored fingerprints depend on their last bit.
    minutes, nanoseconds = np.divmod(moments.to_numpy(np.int64), 60 * 10**9)
    return np.where(moments.isna(), np.nan, minutes * 60 + nanoseconds / 1e9)


def _as_iso_time(time: str) -> str:
    """Writes a time on the first day of 1970, with 24 hours and a zone. "" if it is no time."""
    if not time or _NOT_A_TIME.search(time):
        return ""
    time = _UTC_NAME.sub("", time.replace(",", "."), count=1)
    half_day = _AM_OR_PM.search(time)
    if half_day:
        hour, _, rest = _AM_OR_PM.sub("", time, count=1).partition(":")
        if not hour.isdecimal() or int(hour) > 23:
            return ""
        afternoon = 12 if half_day[1] == "p" else 0
        time = f"{int(hour) % 12 + afternoon}:{rest}"
    if time.endswith("-24:00"):
        # Stored runs have read the end of 18:00-24:00 as a zone, which pandas refuses.
        return f"1970-01-02T{time.removesuffix('-24:00')}Z"
    if "+" in time or "-" in time:
        return f"1970-01-01T{time}"
    return f"1970-01-01T{time}Z"


def _spaced(day: str) -> str:
    """Parts a day's fields by single spaces: "tue, 31st of dec. 2024" is "31 dec 2024"."""
    fields = _DAY_FIELD.findall(_WEEKDAY_OR_ORDINAL.sub("", day))
    return " ".join([_OTHER_SPELLINGS.get(field, field) for field in fields])


def _parse(texts: Sequence[str], formats: Sequence[str]) -> Array:
    """Reads each text as seconds since 1970 under the format that fits it, or as NaN."""
    cells = np.array(texts, object)
    # pandas reads "now" and "today" under any format.
    unread = np.flatnonzero([re.search(r"\d", text) is not None for text in texts])
    seconds = np.full(len(cells), np.nan)
    for date_format in formats:
        seconds[unread] = _parse_with_format(cells[unread], date_format)
        unread = unread[np.isnan(seconds[unread])]
        if not len(unread):
            break
    return seconds


def _parse_with_format(cells: Array, date_format: str) -> Array:
    try:
        moments = pd.to_datetime(cells, format=date_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise gpurun.InputError(f"{error}.", key="dataset.date_format") from error
    is_in_range = (moments.year >= 1678) & (moments.year <= 2261)
    seconds = np.full(len(cells), np.nan)
    if not is_in_range.any():
        return seconds
    moments = moments[is_in_range]
    if "%y" in date_format:
        # strptime takes 68 for 2068, and data is mostly of the past.
        century_earlier = moments - pd.DateOffset(years=100)
        moments = pd.DatetimeIndex(moments.where(moments.year < 2050, century_earlier))
    seconds[is_in_range] = (moments - pd.Timestamp(0, tz="UTC")).total_seconds()
    return seconds
