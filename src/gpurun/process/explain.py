"""Turns any exception into an Error that a user can act on."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from gpurun.contract import spelling
from gpurun.contract.errors import (
    Error,
    InputError,
    OutOfMemory,
    RanOutOfMemory,
    RunError,
    TooLarge,
)
from gpurun.usercode.loader import is_user_file

# torch has no one type for these.
_EXHAUSTION = ("out of memory", "DefaultCPUAllocator", "ALLOC_FAILED", "size calculation overflow")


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
        "stack expects each tensor to be equal size": "Rows of differing size need a `collate`.",
    }
    return [hint for sign, hint in hints.items() if sign in str(error)]


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | OutOfMemory):
        return True
    return any(sign in str(error) for sign in _EXHAUSTION)


def explain(error: BaseException, kind: type[Error] = RunError, module: str = "") -> Error:
    """The message shows the frames of the user's files, or of plugins and of `module`."""
    if isinstance(error, Error):
        return error
    if is_out_of_memory(error):
        kind = TooLarge if kind is InputError else RanOutOfMemory
        lines = [
            f"out of memory: {(str(error) or 'an allocation failed').splitlines()[0]}",
            "Use a smaller model, or a smaller train.batch_size with train.accumulate.",
        ]
    elif isinstance(error, RuntimeError) and "gloo/transport/tcp/pair" in str(error):
        lines = [
            "another rank has stopped, or cannot be reached. Its own error, or torchrun's report, "
            "says why."
        ]
    else:
        frames = _users_frames(error) or _plugin_frames(error, module)
        traceback_hint = spelling.either(
            shell="--debug shows where.", python="The traceback above shows where."
        )
        lines = [
            *getattr(error, "__notes__", ()),
            f"{type(error).__name__}: {error}",
            *_hints_for(error),
            "It happened in:" if frames else traceback_hint,
            *(text.rstrip() for text in traceback.format_list(frames[-10:])),
        ]
    explained = kind("\n".join(lines))
    explained.__cause__ = error
    return explained


def _users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """In the files that an experiment names, and in a notebook's cells."""
    own = (
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_user_file(frame.f_code.co_filename) or frame.f_globals.get("__name__") == "__main__"
    )
    return list(traceback.StackSummary.extract(own))


def _plugin_frames(error: BaseException, module: str) -> list[traceback.FrameSummary]:
    """Those inside a third party's plugin, whose author may be the one reading."""
    walked = list(traceback.walk_tb(error.__traceback__))
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in walked]
    modules = [module, *(point.module for point in metadata.entry_points(group="gpurun"))]
    plugins = {name.partition(".")[0] for name in modules} - {"gpurun_builtin"}
    own = [step for step, package in zip(walked, packages, strict=True) if package in plugins]
    return list(traceback.StackSummary.extract(iter(own)))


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
