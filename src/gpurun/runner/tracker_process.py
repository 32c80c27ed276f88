"""Inside a tracker's process: builds each run's tracker, and calls it. Imports no torch."""

import os
import pickle
import signal
import sys
from typing import Any

from gpurun.process.signals import STOPPING

_trackers: dict[str, Any] = {}
"""By the token of their run."""
_given_variables = set(os.environ)
"""Those that came from the parent. A tracker's library may set others for itself."""


def perform(call: bytes) -> str | None:
    """Makes one call of a tracker, and returns its failure, if any."""
    token, method, arguments = pickle.loads(call)
    try:
        if method == "build":
            _trackers[token] = _build(*arguments)
            return None
        tracker = _trackers[token]
        # A tracker need not subclass Tracker, so it may lack the optional methods.
        if hasattr(tracker, method) or not method.startswith("log_"):
            getattr(tracker, method)(*arguments)
    except (Exception, SystemExit) as error:
        _trackers.pop(token, None)
        return str(error) or repr(error)
    if method == "finish":
        del _trackers[token]
    return None


def _build(pickled_part: bytes, environment: dict[str, str], folder: str, path: list[str]) -> Any:
    # A scheduler signals every process of a job, and the run still has to tell of its end.
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)
    # A library may record the program's arguments, which can hold a secret.
    sys.argv = sys.argv[:1]
    sys.path[:] = path
    os.chdir(folder)
    for name in _given_variables - environment.keys():
        os.environ.pop(name, None)
    _given_variables.update(environment)
    os.environ.update(environment)
    return pickle.loads(pickled_part).build()
