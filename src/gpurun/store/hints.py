"""Words the commands that a message tells the user to paste, for a shell or for Python."""

import json
import os
import re
import shlex
from pathlib import Path

from gpurun.contract import spelling
from gpurun.store import catalog
from gpurun.store.records import RunOrSweep, RunRecord
from gpurun.usercode import live


def _reference(record: RunOrSweep) -> str:
    """Returns a run's id if that finds it in the default runs folder, and otherwise its path."""
    if str(catalog.runs_dir() / record.id) == record.path:
        return record.id
    return record.path


def how_to_start_from(record: RunRecord) -> str:
    """Returns the advice to begin a new run from this one's weights, as the end of a sentence.

    A run that has saved no weights can only be begun again.
    """
    if not any(Path(record.path).glob("*.safetensors")):
        return "begin a new run"
    quoted = json.dumps(_reference(record), ensure_ascii=False)
    return f"begin a new run from its weights, with start_from = {quoted}"


def for_the_shell(word: str) -> str:
    """Quotes a path or an id for a command that the user will paste."""
    if os.name != "nt":
        return shlex.quote(word)
    if re.fullmatch(r"[\w:\\/.-]+", word):
        return word
    # cmd knows no other quotes, and no Windows path can hold these.
    return f'"{word}"'


def command(name: str, argument: str | Path) -> str:
    """Returns a command such as `show` with its one argument, or the Python call for it."""
    function = "run" if name == "exp" else name
    return spelling.either(
        shell=f"gpurun {name} {for_the_shell(str(argument))}",
        python=spelling.call(function, str(argument)),
    )


def how_to_resume(record: RunOrSweep) -> str:
    """Returns the lines that tell the user how to resume."""
    return f"To go on:\n  {resume_command(record)}"


def resume_command(record: RunOrSweep, retry_failed: bool = False) -> str:
    """Returns the command, or the Python call, that resumes a run or a sweep.

    The call has a keyword for each live object that the run has no copy of.
    """
    reference = _reference(record)
    options = []
    if retry_failed:
        options.append(spelling.switch("retry_failed"))
    if spelling.is_python():
        objects = [f"{keyword}=..." for keyword in live.unstored(catalog.settings_of(record))]
        return spelling.call("resume", reference, *objects, *options)
    program = "gpurun"
    if isinstance(record, RunRecord) and record.ranks > 1:
        program = f"torchrun --nproc-per-node {record.ranks} -m gpurun"
    return " ".join([program, "resume", for_the_shell(reference), *options])
