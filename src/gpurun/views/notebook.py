"""Shows progress and results in a notebook, as HTML that is updated in place."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from gpurun.store.records import Trial
from gpurun.views import text
from gpurun.views.progress import Terminal, scores_in, trial_line

# Without this, text between two dollar signs would be set as a formula.
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'
_LEFT_ALIGNED = 'style="text-align: left; white-space: pre-wrap"'


def is_running() -> bool:
    """Tells whether this process is a notebook's kernel, without importing IPython."""
    if "IPython" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def html(
    rows: Iterable[Sequence[Any]], headers: Sequence[str] = (), above: str = "", below: str = ""
) -> str:
    """Returns a table between two texts, with everything in them escaped."""
    head = ""
    if headers:
        head = f"<thead>{_row(headers, tag='th')}</thead>"
    body = "".join(_row(cells, tag="td") for cells in rows)
    table = f"<table>{head}<tbody>{body}</tbody></table>"
    return f"<div {_NO_MATH}>{_paragraph(above)}{table}{_paragraph(below)}</div>"


def _row(cells: Sequence[Any], tag: str) -> str:
    content = "".join(f"<{tag} {_LEFT_ALIGNED}>{_escaped(cell)}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>"


def _paragraph(content: str) -> str:
    if not content:
        return ""
    return f"<p {_LEFT_ALIGNED}>{_escaped(content)}</p>"


def _escaped(value: Any) -> str:
    return escape(text.cell_text(value))


class Notebook(Terminal):
    """Shows one bar with the latest metrics, where a terminal has a line for each evaluation."""

    _display: Any = None
    _scores = ""

    def trials_ended(self, trials: Sequence[Trial], ended: int, total: int, metric: str) -> None:
        if not self._quiet:
            detail = trial_line(trials, metric)
            self._draw_bar(done=ended, total=total, title=f"{ended}/{total}", detail=detail)

    def ended(self) -> None:
        if self._has_bar and self._latest_step_and_epoch:
            # The bar stays in the notebook, so it shows where the run ended.
            step, epoch = self._latest_step_and_epoch
            title = self._title(step, epoch)
            self._draw_bar(done=step, total=self._total_steps, title=title, detail="")
        self._has_bar = False

    def _print(self, line: str) -> None:
        print(line, flush=True)

    def _print_warning(self, line: str) -> None:
        # A notebook shows standard error as an alarm, so only warnings go there.
        print(line, file=sys.stderr, flush=True)

    def _open_bar(self) -> bool:
        return True

    def _show_metrics(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        scores = scores_in(metrics)
        if scores:
            self._scores = text.metrics("", scores).strip()
        if not self._total_steps:
            super()._show_metrics(step, epoch, metrics)

    def _draw_bar(self, *, done: int, total: int, title: str, detail: str) -> None:
        from IPython.display import display

        bar = f'<progress value="{done}" max="{total}" style="width: 16em"></progress>'
        caption = f"{_escaped(title)} &nbsp; {_escaped(detail)}"
        scores = f"<pre>{_escaped(self._scores)}</pre>"
        bundle = {
            "text/plain": f"{title}  {detail}\n{self._scores}".rstrip(),
            "text/html": f"<div {_NO_MATH}>{bar} {caption}{scores}</div>",
        }
        if self._display:
            self._display.update(bundle, raw=True)
        else:
            self._display = display(bundle, raw=True, display_id=True)  # type: ignore[no-untyped-call]
