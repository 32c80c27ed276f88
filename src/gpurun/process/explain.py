"""Turns any exception into an Error that a user can act on."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from gpurun.components import entry_points
from gpurun.contract import spelling
from gpurun.contract.errors import (
    Error,
    InputError,
    OutOfMemory,
    RanOutOfMemory,
    RunError,
    TooLarge,
)
from gpurun.usercode.importing import is_user_file

# torch has no one type for these.
_OUT_OF_MEMORY_SIGNS = (
    "out of memory",
    "DefaultCPUAllocator",
    "ALLOC_FAILED",
    "size calculation overflow",
)
_MOST_FRAMES = 10


def _hints_for(error: BaseException) -> list[str]:
    """Returns advice for those of torch's errors that users often meet."""
    hints = {
        "Expected all tensors to be on the same device": (
            "A tensor that forward makes must follow its input: torch.zeros(..., device=x.device)."
        ),
        "must have the same dtype": (
            "Integer inputs stay integers: give floats to a Linear layer. Floats are made fp32, "
            'so a model that works in Double needs train.precision = "fp64".'
        ),
        "modified by an inplace operation": (
            "After a step, a loss through the stepped weights needs a new forward pass."
        ),
        "Expected more than 1 value per channel": (
            "BatchNorm needs a train.batch_size of 2 or more."
        ),
        "device-side assert": (
            "An index or a label is probably out of range, or a BCELoss got a value outside "
            f"0 to 1: {spelling.device('cpu')} shows where. "
            "This process cannot use the card again, so restart a notebook."
        ),
        "default_collate: batch must contain": "Rows of this kind need a `collate`.",
        "stack expects each tensor to be equal size": "Rows of differing size need a `collate`.",
    }
    return [hint for sign, hint in hints.items() if sign in str(error)]


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | OutOfMemory):
        return True
    return any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)


def explain(error: BaseException, kind: type[Error] = RunError, module: str = "") -> Error:
    """Returns the exception as an Error of this kind, unless it is an Error already.

    The message shows the frames of the user's files, or else those of plugins and of `module`.
    """
    if isinstance(error, Error):
        return error
    if is_out_of_memory(error):
        kind = TooLarge if kind is InputError else RanOutOfMemory
        message = _describe_out_of_memory(error)
    elif isinstance(error, RuntimeError) and "gloo/transport/tcp/pair" in str(error):
        message = (
            "another rank has stopped, or cannot be reached. Its own error, or torchrun's report, "
            "says why."
        )
    else:
        message = _describe_with_frames(error, module)
    explained = kind(message)
    explained.__cause__ = error
    return explained


def _describe_out_of_memory(error: BaseException) -> str:
    cause = str(error) or "an allocation failed"
    return (
        f"out of memory: {cause.splitlines()[0]}\n"
        "Use a smaller model, or a smaller train.batch_size with train.accumulate."
    )


def _describe_with_frames(error: BaseException, module: str) -> str:
    lines = list(getattr(error, "__notes__", ()))
    lines.append(f"{type(error).__name__}: {error}")
    lines += _hints_for(error)
    frames = _user_frames(error) or _plugin_frames(error, module)
    if frames:
        lines.append("It happened in:")
        lines += [text.rstrip() for text in traceback.format_list(frames[-_MOST_FRAMES:])]
    else:
        lines.append(
            spelling.either(shell="--debug shows where.", python="The traceback above shows where.")
        )
    return "\n".join(lines)


def _user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Returns the frames in the files that an experiment names, and in a notebook's cells."""
    frames = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        if is_user_file(frame.f_code.co_filename) or frame.f_globals.get("__name__") == "__main__":
            frames.append((frame, line))
    return list(traceback.StackSummary.extract(iter(frames)))


def _plugin_frames(error: BaseException, module: str) -> list[traceback.FrameSummary]:
    """Returns the frames inside a third party's plugin, whose author may be the one reading."""
    modules = [module]
    for group in (entry_points.PLUGINS, entry_points.COMMANDS):
        modules += [point.module for point in metadata.entry_points(group=group)]
    plugins = {name.partition(".")[0] for name in modules} - {"gpurun_builtin"}
    frames = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in plugins:
            frames.append((frame, line))
    return list(traceback.StackSummary.extract(iter(frames)))


@contextmanager
def explaining(
    kind: type[Error], label: str | None = None, key: str | None = None
) -> Iterator[None]:
    """Turns any exception into an Error of this kind, unless it is an Error already.

    `label` is the place, such as a file, that its message should start with. `key` is the
    experiment's key to blame, for an error that has none.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        explained = explain(error, kind)
        if key and not (explained.key or explained.places):
            explained.key = key
        elif key:
            explained.at(key)
        if label:
            explained.at(label)
        raise explained from explained.__cause__
