"""Shows what `rm` would remove, asks, and words the result."""

import sys
from collections.abc import Sequence
from pathlib import Path

from gpurun.contract import messages, spelling
from gpurun.contract.errors import InputError, RunError
from gpurun.store import catalog, removal
from gpurun.store.records import Json
from gpurun.usercode.moving import stored_record
from gpurun.views import notebook, text


def remove(root: Path, references: Sequence[str], checkpoints: bool, yes: bool) -> Json:
    """Removes runs, or their checkpoints, once the user has agreed. Returns what has gone."""
    items = removal.plan(root, references, checkpoints)
    if not yes and any(item.paths for item in items):
        _ask(_as_json(items))
        # The answer may have taken long, and `last` may be another run by now.
        with messages.Inbox():
            again = removal.plan(root, [str(item.folder) for item in items], checkpoints)
        if again != items:
            raise RunError("the runs have changed meanwhile, so nothing was removed. Try again.")
    if not checkpoints:
        for item in items:
            _cancel_queued_jobs(item.folder)
    removal.carry_out(items)
    return _as_json(items)


def _cancel_queued_jobs(folder: Path) -> None:
    """Cancels what a killed sweep has left in a cluster's queue, or else warns."""
    if not catalog.is_sweep(folder):
        return
    try:
        record = catalog.read_sweep(folder)
        # A copy of a sweep lists the same jobs, and they are the original's.
        is_the_original = Path(stored_record(folder)["path"]).resolve() == folder
        if record.status == "interrupted" and is_the_original:
            from gpurun.studies.sweep.runner import cancel_jobs

            cancel_jobs(record)
    except Exception as error:
        messages.warn(f"any jobs that {folder.name} has left in a queue stay there: {error}")


def _as_json(items: Sequence[removal.Item]) -> Json:
    removed = [
        {
            "id": item.folder.name,
            "what": item.description,
            "paths": list(map(str, item.paths)),
            "bytes": item.bytes,
        }
        for item in items
        if item.paths
    ]
    return {"removed": removed, "bytes": sum(item.bytes for item in items)}


def _table(result: Json) -> str:
    rows = [
        (text.size(each["bytes"]), f"{each['id']}: {each['what']}") for each in result["removed"]
    ]
    return text.table(rows, wrap_last=True)


def _ask(planned: Json) -> None:
    in_notebook = notebook.is_running()
    print(_table(planned), file=sys.stdout if in_notebook else sys.stderr, flush=True)
    size = text.size(planned["bytes"])
    if not (in_notebook or (sys.stdin and sys.stdin.isatty())):
        raise InputError(
            f"there is no terminal to ask in. To remove this ({size}), "
            f"give {spelling.switch('yes')}."
        )
    question = f"Remove this ({size})? It cannot be undone. [y/N] "
    try:
        if in_notebook:
            answer = input(question)
        else:
            print(question, end="", file=sys.stderr, flush=True)
            answer = sys.stdin.readline()
    except (EOFError, NotImplementedError):
        # The second is from a notebook that nobody sits at.
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise RunError("nothing was removed")


def outcome(result: Json, was_listed: bool) -> str:
    """Words what `remove` gave."""
    if not result["removed"]:
        return "There are no checkpoints to remove."
    total = f"Removed {text.size(result['bytes'])}."
    if was_listed:
        return total
    return f"{_table(result)}\n{total}"
