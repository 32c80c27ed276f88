"""A sweep's settings, best first, with their means, intervals and seeds."""

import re
from collections import Counter
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gpurun.store.records import Json, SweepRecord
from gpurun.views import text
from gpurun.views.report import drawing

_MAX_PLOTTED = 20
_MAX_LABEL = 56


def section(record: SweepRecord) -> Json:
    rows: list[Json] = [
        group.as_json() | {"rank": rank, "label": text.settings(group.settings) or "as in the file"}
        for rank, group in enumerate(record.groups, 1)
    ]
    for row in rows:  # A line may end after a space or "=", and never inside a number.
        row["words"] = re.split(r"(?<=[ =])", row["label"])
    plotted = [row for row in rows if _plottable(row)][:_MAX_PLOTTED]
    counts = Counter(trial.status for trial in record.trials)
    return record.as_json() | {
        "rows": rows,
        "unit": "fold" if record.plan.get("folds") else "seed",
        "plotted": len(plotted),
        "svg": plotted and drawing.svg(partial(_draw, plotted), 0.5 + 0.52 * len(plotted)),
        "counts": ", ".join(f"{count:,} {status}" for status, count in counts.items()),
    }


def _plottable(row: Json) -> bool:
    numbers = [row["mean"], *row["values"], *(row["interval"] or ())]
    return all(number is not None and abs(number) < drawing.LARGEST for number in numbers)


def _draw(rows: list[Json], axes: Axes) -> None:
    for y, row in enumerate(rows):
        color = drawing.hue(0) if row["rank"] == 1 else drawing.MUTED
        label = text.printable(f"{row['rank']}. {row['label']}").replace("\n", " ")
        axes.text(
            0,
            y - 0.25,
            label if len(label) <= _MAX_LABEL else f"{label[: _MAX_LABEL - 1]}…",
            transform=axes.get_yaxis_transform(),
            in_layout=False,
        )
        if row["interval"]:
            axes.plot(list(map(float, row["interval"])), [y, y], color=color, linewidth=2)
        axes.plot(float(row["mean"]), y, "D", color=color, markersize=6)
        # Staggered, so that seeds with equal results stay apart.
        seeds = sorted(map(float, row["values"]))
        below = [y + 0.17 + 0.06 * (i % 3) for i in range(len(seeds))]
        axes.plot(seeds, below, "o", color=color, markersize=3.5, markeredgewidth=0, alpha=0.6)
    axes.set(ylim=(len(rows) - 0.55, -0.6), yticks=[])
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="x")
