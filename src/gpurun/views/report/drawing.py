"""Draws matplotlib figures as inline SVG that takes its colours and font from the page."""

import io
import re
import warnings
from collections.abc import Callable
from typing import Any

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

HUES = 10
LARGEST = 1e100
"""Beyond this, the arithmetic of an axis can overflow."""

# Stand-ins, each swapped for the CSS variable --cNN, so that one plot suits light and dark.
INK = "#abcd10"
MUTED = "#abcd11"
RULE = "#abcd12"

PLAIN_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
"""For every plot. A name between two dollar signs stays text."""
_STYLE = {
    **PLAIN_STYLE,
    "svg.fonttype": "none",  # the browser has fonts for every script
    "font.size": 9.5,
    "xtick.major.pad": 6,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": RULE,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": RULE,
    "lines.solid_capstyle": "round",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "xtick.minor.size": 0,
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
}


def hue(number: int) -> str:
    """Returns the stand-in for the colour of the run with this number."""
    return f"#abcd{number % HUES:02}"


def css_hue(number: int) -> str:
    """Returns the same colour for the page's own elements."""
    return f"var(--c{number % HUES:02})"


def svg(draw: Callable[[Axes], None], height: float = 3.1) -> Markup:
    """Calls `draw` with new axes, and returns the figure as an <svg> element."""
    buffer = io.StringIO()
    # "default" first, since the user's matplotlibrc may turn on TeX.
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about glyphs, which matplotlib only measures here
        figure = Figure((4.8, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(buffer, format="svg", transparent=True)
    document = buffer.getvalue()
    document = document[document.index("<svg") :]
    document = re.sub(r"<(metadata|style)\b.*?</\1>", "", document, flags=re.DOTALL)
    return Markup(re.sub(r"<[^>]+>", _adapt_tag, document))


def _adapt_tag(tag: re.Match[str]) -> str:
    """Drops a group's id, and swaps the stand-in colours for the page's variables."""
    # Every figure names its groups alike, and a page's ids must be unique.
    anonymous = re.sub(r'^<g id="[^"]*"', "<g", tag[0])
    return re.sub(r"#abcd(\d\d)\b", r"var(--c\1)", anonymous)
