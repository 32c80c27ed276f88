"""Progress and results in a notebook, as HTML that is updated in place."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from gpurun.store.records import Trial
from gpurun.views import text
from gpurun.views.progress import Terminal, scores_in, trial_line

# Or text between two dollar signs would be set as a formula.
_PLAIN = 'class="tex2jax_ignore mathjax_ignore"'
_CELL = 'style="text-align: left; white-space: pre-wrap"'


def is_running() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _escaped(value: Any) -> str:
    return escape(text.printable("" if value is None else str(value)))


def html(
    rows: Iterable[Sequence[Any]], headers: Sequence[str] = (), above: str = "", below: str = ""
) -> str:
    def row(cells: Sequence[Any], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag} {_CELL}>{_escaped(cell)}</{tag}>' for cell in cells)}</tr>"

    head = f"<thead>{row(headers, 'th')}</thead>" if headers else ""
    table = f"<table>{head}<tbody>{''.join(row(cells, 'td') for cells in rows)}</tbody></table>"
    first, last = (f"<p {_CELL}>{_escaped(each)}</p>" if each else "" for each in (above, below))
    return f"<div {_PLAIN}>{first}{table}{last}</div>"


class Notebook(Terminal):
    """One bar with the latest scores, where a terminal has a line for each scoring."""

    _display: Any = None
    _scores = ""

    def _say(self, line: str) -> None:
        # A notebook shows standard error as an alarm.
        print(line, file=sys.stderr if line.startswith("Warning") else sys.stdout, flush=True)

    def _open_bar(self) -> bool:
        return True

    def _show(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        self._scores = text.metrics("", scores_in(metrics)).strip() or self._scores
        if not self._total_steps:
            super()._show(step, epoch, metrics)

    def _draw(self, done: int, total: int, title: str, detail: str) -> None:
        from IPython.display import display

        shown = {
            "text/plain": f"{title}  {detail}\n{self._scores}".rstrip(),
            "text/html": f'<div {_PLAIN}><progress value="{done}" max="{total}" '
            f'style="width: 16em"></progress> {_escaped(title)} &nbsp; {_escaped(detail)}'
            f"<pre>{_escaped(self._scores)}</pre></div>",
        }
        if self._display:
            self._display.update(shown, raw=True)
        else:
            self._display = display(shown, raw=True, display_id=True)  # type: ignore[no-untyped-call]

    def trials_ended(self, trials: Sequence[Trial], ended: int, total: int, metric: str) -> None:
        if not self._quiet:
            self._draw(ended, total, f"{ended}/{total}", trial_line(trials, metric))

    def ended(self) -> None:
        if self._has_bar and self._latest:
            # It stays in the notebook, so it shows where the run ended.
            self._draw(self._latest[0], self._total_steps, self._title(*self._latest), "")
        self._has_bar = False
