"""The rules under which a run imports its files, and the stop that ends an import early."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How a run imports its files."""

    script_args: Sequence[str] = ()
    device: str = "cpu"
    """The run's own."""
    as_script: bool = False
    lets_optimizers_step: bool = False
    """For a draft, which stops the script itself."""


class TrainingStarts(BaseException):
    """Unwinds a file's import. It is no Exception, so that a library's `except` lets it pass."""


@dataclass(frozen=True, kw_only=True)
class Stop:
    """Where a file's import was stopped."""

    place: str
    """The file and the line that would have trained."""
    top_line: int
    """The line of the file's top level that was running."""
    variables: Mapping[str, Any]
    """The file's globals, and behind them the variables of the functions that were running."""

    @classmethod
    def at(cls, frame: FrameType, module_globals: dict[str, Any] | None = None) -> "Stop":
        """Describes the module, while this frame is running."""
        frames = users_frames(frame, module_globals)
        variables: dict[str, Any] = {}
        for each in reversed(frames):
            variables |= each.f_locals
        place = f"{Path(frames[-1].f_code.co_filename).name}, line {frames[-1].f_lineno}"
        return cls(place=place, top_line=frames[0].f_lineno, variables=variables)


def users_frames(
    frame: FrameType | None, module_globals: dict[str, Any] | None = None
) -> list[FrameType]:
    """Returns the frames of the user's code, from the outermost or a module's top level inward."""
    frames = []
    while frame:
        if "__gpurun_file__" in frame.f_globals:
            frames.append(frame)
        if frame.f_globals is module_globals and frame.f_code.co_name == "<module>":
            break
        frame = frame.f_back
    return frames[::-1]
