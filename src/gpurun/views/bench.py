"""A bench result as a table with its verdicts, and as a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.store import saving
from gpurun.views import text

Result = Mapping[str, Any]


def _size(cell: Result) -> Any:
    return next(iter(cell["vary"].values()), "")


def _varied(result: Result) -> str:
    return next((key for cell in result["cells"] for key in cell["vary"]), "")


def _row(cell: Result) -> dict[str, str]:
    row = {"size": text.value(_size(cell)), "who": cell["contender"]}
    if cell["error"]:
        return row | {"median": "no memory" if cell["out_of_memory"] else "failed"}
    speedup = f"{cell['speedup']:.2f}"
    if cell["interval"]:
        speedup += " ({:.2f}-{:.2f})".format(*cell["interval"])
    mark = "*" if cell["projected"] else ""
    return row | {
        "median": f"{text.duration(cell['median_seconds'])}{mark} ±{cell['spread']:.0%}",
        "rows/s": _abbreviated(cell["rows_per_second"]),
        "peak": text.size(cell["peak_bytes"]),
        "start": f"{sum(cell['startup_seconds'].values()):.2f} s",
        "speed-up": speedup,
    }


def _abbreviated(rate: float) -> str:
    if rate >= 999_500:
        return f"{rate / 1e6:.3g}M"
    return f"{rate / 1e3:.3g}k" if rate >= 999.5 else f"{rate:.3g}"


def view(result: Result) -> text.View:
    cells, key = result["cells"], _varied(result)
    if not cells:
        return text.View("Nothing was measured.", (), (), "")
    headers = {"size": key.rpartition(".")[2]} if key else {}
    headers |= {name: name for name in ("who", "median", "rows/s", "peak", "start")}
    if _compares(result):
        headers["speed-up"] = "speed-up"
    rows = [[row.get(name) for name in headers] for row in map(_row, cells)]
    legend = "The median is the whole run without its start-up; ± holds half the samples."
    if any(cell["projected"] for cell in cells):
        full = spelling.switch("full")
        legend += f"\n* Projected from a part of the run; {full} times all of it."
    about = {
        f"{c['contender']}: {c['device']['name']}, engine {c['engine']}, threads {c['threads']}"
        for c in cells
        if c["device"]
    }
    below = "\n".join([legend, *sorted(about), "", *conclusions(result)]).rstrip()
    return text.View("", list(headers.values()), rows, below)


def _compares(result: Result) -> bool:
    return len({cell["contender"] for cell in result["cells"]}) > 1


def conclusions(result: Result) -> list[str]:
    key = _varied(result)
    failures = [
        f"{c['contender']} failed{f' at {key} = {_size(c)}' if key else ''}: {c['error']}"
        for c in result["cells"]
        if c["error"]
    ]
    words = [*(verdict["text"] for verdict in result["verdicts"]), *failures, *result["missing"]]
    if not _compares(result):
        options = f"{spelling.option('contenders')}, {spelling.option('against')}"
        words.append(f"With one contender there is nothing to compare: see {options}.")
    return words


def measured_rows(result: Result) -> list[dict[str, Any]]:
    figures = ("median_seconds", "spread", "rows_per_second", "peak_bytes", "speedup")
    return [
        {
            **cell["vary"],
            "contender": cell["contender"],
            **{name: cell[name] for name in figures},
            "startup_seconds": sum(cell["startup_seconds"].values()),
            **{name: cell[name] for name in ("engine", "projected", "error")},
        }
        for cell in result["cells"]
    ]


class Files(NamedTuple):
    """Where a result is to be saved and plotted."""

    save: Path | None
    plot: Path | None

    def check(self) -> None:
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg"):
            option = spelling.option("plot", self.plot)
            raise InputError(f"{option}: the name must end in .png or .svg")
        if self.save and self.save.suffix.lower() != ".json":
            option = spelling.option("save", self.save)
            raise InputError(f"{option}: the name must end in .json")
        for path in filter(None, self):
            if path.is_dir() or not path.parent.is_dir():
                raise InputError(f"{path}: give a file's name, in a folder that exists")

    def write(self, result: Result) -> None:
        if self.save:
            saving.write_json(self.save, result)
        if self.plot:
            plot(result, self.plot)


def plot(result: Result, path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    from gpurun.views.report.drawing import PLAIN_STYLE

    cells = [cell for cell in result["cells"] if cell["median_seconds"]]
    sizes = list({text.value(_size(cell)): _size(cell) for cell in cells}.values())
    numeric = all(type(size) in (int, float) and size > 0 for size in sizes)
    places = sizes if numeric else list(range(len(sizes)))
    names = list(dict.fromkeys(cell["contender"] for cell in cells))
    with mpl.rc_context(PLAIN_STYLE):
        figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
        axes = figure.subplots()
        lines = []
        for name in names:
            own = sorted(
                ((places[sizes.index(_size(c))], c) for c in cells if c["contender"] == name),
                key=lambda pair: pair[0],
            )
            at, medians = [place for place, _ in own], [c["median_seconds"] for _, c in own]
            lines += axes.plot(at, medians, marker="o")
            ranges = [[pick(c["samples"]) for _, c in own] for pick in (min, max)]
            axes.vlines(at, ranges[0], ranges[1], color=lines[-1].get_color(), alpha=0.5)
        for verdict in result["verdicts"]:
            if verdict["kind"] == "crossover":
                low, high = (places[sizes.index(size)] for size in verdict["between"])
                middle = verdict["estimate"] if numeric else (low + high) / 2
                axes.axvspan(low, high, color="0.5", alpha=0.1, linewidth=0)
                axes.axvline(middle, color="0.4", linestyle="--", linewidth=1)
                axes.annotate(
                    " crossover", (middle, 0.03), xycoords=("data", "axes fraction"), color="0.3"
                )
        axes.set(xscale="log" if numeric else "linear", yscale="log", xlabel=_varied(result))
        axes.set_xticks(places, [text.value(size) for size in sizes])
        axes.set_xticks([], minor=True)
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low > 4 else "all"))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: text.duration(seconds)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        projected = ", projected" if any(cell["projected"] for cell in cells) else ""
        axes.set(ylabel=f"whole run{projected} (lower is better)", title=result["name"])
        axes.grid(alpha=0.25)
        axes.legend(lines, names, frameon=False)
        with saving.replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower())
