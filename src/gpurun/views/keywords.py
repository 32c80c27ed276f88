"""Messages name the command line's flags. A Python caller is shown the keywords instead."""

import json
import re
import shlex
from collections.abc import Sequence

_SWITCHES = "profile|probabilities|full|retry-failed"
_OTHERS = "keep|jobs|vary|contenders|against|save|plot|runs-dir|trials|seeds|folds|device"
_START = r"(?<![\w/-])"
_RULES = (
    (r"--debug shows where", "The traceback above shows where"),
    (r"--set ([\w.]+)=N", r'overrides={"\1": N}'),
    (r"(--csv and --json|--json or --csv)", "`table` and `record`"),
    (r"--values( [^\s:]*,[^\s:]*)?", "a row of values"),
    (r"-o(?= \S)", "output"),
    (r"`gpurun runs --trials`", "gpurun.runs(trials=True)"),
    (r"`gpurun exp FILE`", "gpurun.run"),
    (r"`gpurun (sweep|bench|show|resume)`", r"gpurun.\1"),
    (r"--device (cpu|mps|cuda(:\d+)?)\b", r'device="\1"'),
    (r"--(seeds|folds|trials) (\d+|[NK])\b", r"\1=\2"),
)


def as_keywords(message: str, unstored: Sequence[str] = ()) -> str:
    """`unstored` are the keywords that a resume needs."""

    def as_call(found: re.Match[str]) -> str:
        command, quoted, retries = found.groups()
        arguments = [json.dumps(shlex.split(quoted)[0], ensure_ascii=False)]
        if command == "resume":
            arguments += [f"{keyword}=..." for keyword in unstored]
        if retries:
            arguments.append("retry_failed=True")
        return f"gpurun.{command}({', '.join(arguments)})"

    word = r"""(?:'[^'\n]*'|"[^"\n]*"|[^\s'"`])+"""
    message = re.sub(rf"(?<= )gpurun (resume|show) ({word})( --retry-failed)?", as_call, message)
    for pattern, replacement in _RULES:
        message = re.sub(_START + pattern, replacement, message)
    for flags, value in ((_SWITCHES, "=True"), (_OTHERS, "=")):
        message = re.sub(
            rf"{_START}--({flags})(?![\w-])(:?)",
            lambda found, value=value: found[1].replace("-", "_") + (found[2] or value),  # type: ignore[misc]
            message,
        )
    return message
