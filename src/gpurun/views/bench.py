"""Shows a bench's result as a table with its verdicts, and as a plot.

A result has a cell for each contender at each size. The sizes are the values of the varied key.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpurun.contract import spelling
from gpurun.store import saving
from gpurun.views import text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

Result = Mapping[str, Any]
Cell = Mapping[str, Any]


def _size_of(cell: Cell) -> Any:
    """Returns the varied key's value in this cell, or "" if nothing is varied."""
    return next(iter(cell["vary"].values()), "")


def _varied_key(result: Result) -> str:
    """Returns the varied key, or "" if there is none."""
    keys = text.all_keys(cell["vary"] for cell in result["cells"])
    return next(iter(keys), "")


def _has_several_contenders(result: Result) -> bool:
    return len({cell["contender"] for cell in result["cells"]}) > 1


def view(result: Result) -> text.View:
    """Returns a row for each cell, with a legend and the conclusions below."""
    if not result["cells"]:
        return text.View(above="Nothing was measured.", headers=(), rows=(), below="")
    columns = ["who", "median", "rows/s", "peak", "start"]
    if _has_several_contenders(result):
        columns.append("speed-up")
    headers = list(columns)
    key = _varied_key(result)
    if key:
        columns.insert(0, "size")
        headers.insert(0, key.rpartition(".")[2])
    rows = []
    for cell in result["cells"]:
        texts = _column_texts(cell)
        rows.append([texts.get(column) for column in columns])
    lines = [*_legend(result["cells"]), "", *conclusions(result)]
    return text.View(above="", headers=headers, rows=rows, below="\n".join(lines).rstrip())


def _column_texts(cell: Cell) -> dict[str, str]:
    texts = {"size": text.value(_size_of(cell)), "who": cell["contender"]}
    if cell["error"]:
        texts["median"] = "no memory" if cell["out_of_memory"] else "failed"
        return texts
    median = text.duration(cell["median_seconds"])
    if cell["projected"]:
        median += "*"
    speedup = f"{cell['speedup']:.2f}"
    if cell["interval"]:
        low, high = cell["interval"]
        speedup += f" ({low:.2f}-{high:.2f})"
    return texts | {
        "median": f"{median} ±{cell['spread']:.0%}",
        "rows/s": _abbreviated(cell["rows_per_second"]),
        "peak": text.size(cell["peak_bytes"]),
        "start": f"{sum(cell['startup_seconds'].values()):.2f} s",
        "speed-up": speedup,
    }


def _abbreviated(rate: float) -> str:
    if rate >= 999_500:
        return f"{rate / 1e6:.3g}M"
    if rate >= 999.5:
        return f"{rate / 1e3:.3g}k"
    return f"{rate:.3g}"


def _legend(cells: Sequence[Cell]) -> list[str]:
    """Returns the lines that explain the table, and what each contender ran on."""
    lines = ["The median is the whole run without its start-up; ± holds half the samples."]
    if any(cell["projected"] for cell in cells):
        full = spelling.switch("full")
        lines.append(f"* Projected from a part of the run; {full} times all of it.")
    setups = set()
    for cell in cells:
        if cell["device"]:
            setup = f"{cell['device']['name']}, engine {cell['engine']}, threads {cell['threads']}"
            setups.add(f"{cell['contender']}: {setup}")
    return lines + sorted(setups)


def conclusions(result: Result) -> list[str]:
    """Returns the verdicts, the failures, and what could not be measured, in words."""
    lines = [verdict["text"] for verdict in result["verdicts"]]
    key = _varied_key(result)
    for cell in result["cells"]:
        if cell["error"]:
            failure = f"{cell['contender']} failed"
            if key:
                failure += f" at {key} = {_size_of(cell)}"
            lines.append(f"{failure}: {cell['error']}")
    lines += result["missing"]
    if not _has_several_contenders(result):
        options = f"{spelling.option('contenders')}, {spelling.option('against')}"
        lines.append(f"With one contender there is nothing to compare: see {options}.")
    return lines


def measured_rows(result: Result) -> list[dict[str, Any]]:
    """Returns a dict for each cell, to make a DataFrame of."""
    return [
        {
            **cell["vary"],
            "contender": cell["contender"],
            "median_seconds": cell["median_seconds"],
            "spread": cell["spread"],
            "rows_per_second": cell["rows_per_second"],
            "peak_bytes": cell["peak_bytes"],
            "speedup": cell["speedup"],
            "startup_seconds": sum(cell["startup_seconds"].values()),
            "engine": cell["engine"],
            "projected": cell["projected"],
            "error": cell["error"],
        }
        for cell in result["cells"]
    ]


class Files(NamedTuple):
    """Where a result is to be saved and plotted."""

    save: Path | None
    plot: Path | None

    def check(self) -> None:
        """Refuses a bad name before the time is spent on measuring."""
        if self.plot:
            saving.check_output(self.plot, (".png", ".svg"), spelling.option("plot", self.plot))
        if self.save:
            saving.check_output(self.save, (".json",), spelling.option("save", self.save))

    def write(self, result: Result) -> None:
        if self.save:
            saving.write_json(self.save, result)
        if self.plot:
            plot(result, self.plot)


class _SizeAxis:
    """The plot's x axis: a log scale for sizes that are positive numbers, or else even steps."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        # By their text, since a size may be a list, which is no key.
        by_label = {text.value(_size_of(cell)): _size_of(cell) for cell in cells}
        self.labels = list(by_label)
        self._sizes = list(by_label.values())
        self.is_numeric = all(type(size) in (int, float) and size > 0 for size in self._sizes)
        if self.is_numeric:
            self.positions = self._sizes
        else:
            self.positions = list(range(len(self._sizes)))

    def position(self, size: Any) -> float:
        position: float = self.positions[self._sizes.index(size)]
        return position


def plot(result: Result, path: Path) -> None:
    """Draws each contender's time against the size, with the crossovers, as PNG or SVG."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    from gpurun.views.report.drawing import PLAIN_STYLE

    cells = [cell for cell in result["cells"] if cell["median_seconds"]]
    size_axis = _SizeAxis(cells)
    by_contender: dict[str, list[Cell]] = {}
    for cell in cells:
        by_contender.setdefault(cell["contender"], []).append(cell)
    with mpl.rc_context(PLAIN_STYLE):
        figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
        axes = figure.subplots()
        lines = [_draw_contender(axes, size_axis, its_cells) for its_cells in by_contender.values()]
        for verdict in result["verdicts"]:
            if verdict["kind"] == "crossover":
                _draw_crossover(axes, size_axis, verdict)
        _label_sizes(axes, size_axis, key=_varied_key(result))
        _label_times(axes, is_projected=any(cell["projected"] for cell in cells))
        axes.set_title(result["name"])
        axes.grid(alpha=0.25)
        axes.legend(lines, list(by_contender), frameon=False)
        with saving.replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower())


def _draw_contender(axes: Axes, size_axis: _SizeAxis, cells: Sequence[Cell]) -> Line2D:
    """Draws a line through the medians, with a bar from the fastest sample to the slowest."""
    cells = sorted(cells, key=lambda cell: size_axis.position(_size_of(cell)))
    positions = [size_axis.position(_size_of(cell)) for cell in cells]
    medians = [cell["median_seconds"] for cell in cells]
    fastest = [min(cell["samples"]) for cell in cells]
    slowest = [max(cell["samples"]) for cell in cells]
    (line,) = axes.plot(positions, medians, marker="o")
    axes.vlines(positions, fastest, slowest, color=line.get_color(), alpha=0.5)
    return line


def _draw_crossover(axes: Axes, size_axis: _SizeAxis, verdict: Mapping[str, Any]) -> None:
    """Shades the sizes between which the faster contender changes, and marks the estimate."""
    low, high = map(size_axis.position, verdict["between"])
    middle = verdict["estimate"] if size_axis.is_numeric else (low + high) / 2
    axes.axvspan(low, high, color="0.5", alpha=0.1, linewidth=0)
    axes.axvline(middle, color="0.4", linestyle="--", linewidth=1)
    axes.annotate(" crossover", (middle, 0.03), xycoords=("data", "axes fraction"), color="0.3")


def _label_sizes(axes: Axes, size_axis: _SizeAxis, key: str) -> None:
    if size_axis.is_numeric:
        axes.set_xscale("log")
    axes.set_xlabel(key)
    axes.set_xticks(size_axis.positions, size_axis.labels)
    axes.set_xticks([], minor=True)


def _label_times(axes: Axes, is_projected: bool) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high / low > 4:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    else:
        axes.yaxis.set_major_locator(LogLocator(subs="all"))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: text.duration(seconds)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    label = "whole run"
    if is_projected:
        label += ", projected"
    axes.set_ylabel(f"{label} (lower is better)")
