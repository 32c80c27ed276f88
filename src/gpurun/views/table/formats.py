"""Writes the table as Markdown, LaTeX or CSV. Names stay text in each."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpurun.contract import spelling
from gpurun.contract.errors import InputError, suggest
from gpurun.store.records import Json
from gpurun.views import text

FORMATS = ("markdown", "latex", "csv")

_DIGITS_WITHOUT_A_DEVIATION = 4
_MOST_DIGITS = 7
_SMALLEST_IN_FULL = 1e-4
_LARGEST_IN_FULL = 1e7

# An underscore within a word is no emphasis.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$&<>]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_LIST_OF_NUMBERS = re.compile(r"\[[-+\d.e, ]*\]")
_LATEX_SPECIAL = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # After the \\ that ends a row, these would be read as its options.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        # The default text font has no straight quote.
        '"': r"\texttt{\char34}",
    }
)
_LATEX_LIGATURE = re.compile(r"([-,])(?=\1)")


class _Markup(NamedTuple):
    """How a format writes a name, and a mean with its deviation."""

    name: Callable[[str], str]
    numbers: Callable[[Sequence[str]], str]


def check(format_name: str) -> None:
    if format_name not in FORMATS:
        option = spelling.option("format", format_name)
        raise InputError(f"{option}: there is no such format. {suggest(format_name, FORMATS)}")


def formatted(table: Json, format_name: str) -> str:
    if format_name == "csv":
        return text.dicts_as_csv(flat_rows(table))
    if format_name == "latex":
        return _latex(table)
    return _markdown(table)


def flat_rows(table: Json) -> list[Json]:
    """Returns a dict for each row, with the full numbers under separate keys."""
    counts = _count_names(table)
    rows = []
    for row in table["rows"]:
        flat = dict(row["settings"])
        for metric, score in row["metrics"].items():
            flat |= {f"{metric}_{part}": score[part] for part in ("mean", "std", "n")}
        rows.append(flat | {name: row.get(name) for name in counts})
    return rows


def _count_names(table: Json) -> list[str]:
    if any("folds" in row for row in table["rows"]):
        return ["seeds", "folds"]
    return ["seeds"]


# Markdown and LaTeX


def _markdown(table: Json) -> str:
    from tabulate import tabulate

    headers, *rows = _cells(table, _Markup(_markdown_name, " ± ".join))
    alignments = _alignments(table)
    return tabulate(rows, headers, tablefmt="pipe", colalign=alignments, disable_numparse=True)


def _markdown_name(name: str) -> str:
    if _LIST_OF_NUMBERS.fullmatch(name):
        return name
    return _MARKDOWN_SPECIAL.sub(lambda match: _ENTITIES.get(match[0], f"\\{match[0]}"), name)


def _latex(table: Json) -> str:
    cells = _cells(table, _Markup(_latex_name, _latex_numbers))
    headers, *rows = [" & ".join(row) + r" \\" for row in cells]
    columns = "".join(alignment[0] for alignment in _alignments(table))
    lines = [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{columns}}}"]
    lines += [r"\toprule", headers, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


def _latex_name(name: str) -> str:
    return _LATEX_LIGATURE.sub(r"\1{}", name.translate(_LATEX_SPECIAL))


def _latex_numbers(numbers: Sequence[str]) -> str:
    formula = r" \pm ".join(numbers)
    formula = re.sub(r"e([-+]\d+)", lambda match: rf" \times 10^{{{int(match[1])}}}", formula)
    return f"${formula}$"


def _alignments(table: Json) -> list[str]:
    numbers = len(table["metrics"]) + len(_count_names(table))
    return ["left"] * len(table["keys"]) + ["right"] * numbers


def _cells(table: Json, markup: _Markup) -> list[Sequence[str]]:
    """Returns the headers and then each row."""
    rows = table["rows"]
    columns = []
    for key in table["keys"]:
        names = [key, *_settings_column([row["settings"][key] for row in rows])]
        columns.append([markup.name(_one_line(name)) for name in names])
    for metric in table["metrics"]:
        columns.append([markup.name(_one_line(metric)), *_scores_column(rows, metric, markup)])
    for name in _count_names(table):
        columns.append([name, *(str(row.get(name, "-")) for row in rows)])
    return list(zip(*columns, strict=True))


def _one_line(name: str) -> str:
    return text.printable(" ".join(name.split()))


def _settings_column(values: Sequence[Any]) -> list[str]:
    """Rounds the floats, unless two would then look alike."""
    whole = list(map(text.value, values))
    cells = list(map(text.rounded_value, values))
    if len(set(cells)) < len(set(whole)):
        cells = whole
    return ["-" if value is None else cell for value, cell in zip(values, cells, strict=True)]


def _scores_column(rows: Sequence[Json], metric: str, markup: _Markup) -> list[str]:
    scores = [row["metrics"][metric] for row in rows]
    deviations = [score["std"] for score in scores if score["std"]]
    usual_deviation = None
    if deviations:
        usual_deviation = statistics.median_low(deviations)
    cells = []
    for row, score in zip(rows, scores, strict=True):
        if not score["n"]:
            cells.append("-")
            continue
        cell = markup.numbers(rounded(score["mean"], score["std"], usual_deviation))
        if score["n"] < len(row["runs"]):
            cell += f" (n = {score['n']})"
        cells.append(cell)
    return cells


# Digits


def rounded(mean: float, deviation: float | None, usual: float | None = None) -> list[str]:
    """Writes a mean and any deviation to the same decimal place, that of its second digit.

    A cell follows its column's `usual` deviation, where that leaves its own one to three digits.
    """
    size = max(abs(mean), deviation or 0) or usual or 1
    if deviation:
        decimals = _decimals(usual or deviation, digits=2)
        decimals = max(decimals, _decimals(deviation, digits=1))
        decimals = min(decimals, _decimals(deviation, digits=3))
    elif usual:
        decimals = max(_decimals(usual, digits=2), _decimals(size, digits=2))
    else:
        decimals = _decimals(size, _DIGITS_WITHOUT_A_DEVIATION)
    decimals = min(decimals, _decimals(size, _MOST_DIGITS))
    numbers = [mean]
    if deviation is not None:
        numbers.append(deviation)
    if _SMALLEST_IN_FULL <= size < _LARGEST_IN_FULL:
        return [f"{number:z.{max(0, decimals)}f}" for number in numbers]
    return [_scientific(number, decimals) for number in numbers]


def _decimals(number: float, digits: int) -> int:
    """Returns how many decimals give a number so many significant digits. It may be negative."""
    return digits - 1 - math.floor(math.log10(abs(number)))


def _scientific(number: float, decimals: int) -> str:
    if not number:
        return "0"
    return f"{number:.{max(0, decimals - _decimals(number, digits=1))}e}"
