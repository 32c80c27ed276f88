"""A script's draft, and the way to get one. This module imports no torch."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpurun.config.files import is_script, open_source
from gpurun.config.flags import read_flags
from gpurun.config.layers import Table
from gpurun.config.resolve import left_to_write
from gpurun.config.source import Source
from gpurun.config.toml_file import assignments
from gpurun.contract.component import load_callable
from gpurun.contract.errors import InputError
from gpurun.contract.messages import announce
from gpurun.process.context import RunContext
from gpurun.process.workers import Worker

_WIDTH = 88


class Unknown(Exception):
    """The script's first steps do not show a setting. The message says what to write for it."""


@dataclass(kw_only=True)
class Draft:
    """An experiment's tables, in which a value may be left to write."""

    document: Table
    comments: list[str] = field(default_factory=list)

    @property
    def left_to_write(self) -> dict[str, str]:
        """What is missing, by its key."""
        return left_to_write(self.document)

    def as_toml(self) -> str:
        lines = []
        for comment in self.comments:
            lines += textwrap.wrap(comment, _WIDTH, initial_indent="# ", subsequent_indent="# ")
        tables = {key: value for key, value in self.document.items() if isinstance(value, dict)}
        top = {key: value for key, value in self.document.items() if key not in tables}
        if top:
            lines += ["", *assignments(top)]
        for key, table in tables.items():
            lines += ["", f"[{key}]", *assignments(table)]
        return "\n".join(lines) + "\n"


def draft_script(script: Path, script_args: Sequence[str]) -> Draft:
    """Runs the script's first steps in a process of its own, and returns the checked draft."""
    if not os.path.isfile(script):  # noqa: PTH113
        raise InputError(f"there is no file {script}")
    announce(f"Running {script} up to its third update")
    worker = Worker()
    try:
        draft: Draft = worker.call(_draft_in_worker, script, list(script_args))
    finally:
        Worker.stop([worker])
    return draft


def _draft_in_worker(script: Path, script_args: list[str]) -> Any:
    return load_callable("gpurun.drafting.drafter:draft")(script, script_args)


def open_file_or_script(
    experiment: Any, overrides: Mapping[str, Any], context: RunContext
) -> Source:
    """Opens an experiment with its overrides. For a script, that is its draft, which is shown."""
    if not is_script(experiment):
        return open_source(experiment).overridden(overrides)
    script = Path(experiment)
    context.fix_hash_seed()
    source = Source(label=f"the draft of {script}", folder=str(Path.cwd()), document={})
    source = source.overridden(overrides)
    draft = draft_script(script, _script_args(source, context))
    announce(draft.as_toml())
    source = replace(source, document={"name": script.stem, **draft.document})
    left = {key: text for key, text in draft.left_to_write.items() if not source.override_of(key)}
    if left:
        lines = [f"{key} is left to write: {text}" for key, text in left.items()]
        lines.append(f"`gpurun new experiment NAME --from {script}` writes the draft to a file.")
        raise InputError("\n".join(lines)).at(source.label)
    return source


def _script_args(source: Source, context: RunContext) -> list[str]:
    """Returns the command line that the overrides give the script."""
    given = [override for override in source.overrides if override.key == "script_args"]
    typed, _ = read_flags(replace(source, overrides=tuple(given)), context.registry)
    words = typed.merged().get("script_args", [])
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise InputError('should be a list of texts, such as ["--lr", "0.1"]', key="script_args")
    return words
