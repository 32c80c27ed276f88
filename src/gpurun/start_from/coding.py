"""Warns where an input or an output may no longer mean what it did to the first weights."""

import json

from gpurun.contract.data import DataInfo
from gpurun.contract.errors import some_of
from gpurun.contract.messages import warn
from gpurun.data.loading import LoadedData
from gpurun.setup.stored import StoredRun

_LISTED_CLASSES = 8


def warn_of_other_coding(earlier: StoredRun, loaded: LoadedData, info: DataInfo) -> None:
    run = earlier.record.id
    if earlier.setup.info.classes != info.classes:
        _warn_of_other_classes(run, earlier.setup.info, info)
    state = json.loads(json.dumps(dict(loaded.data.state)))
    if loaded.data.recoded:
        warn(f"The inputs are not those that {run} was trained on: {loaded.data.recoded}")
    elif not loaded.follows_state and state != earlier.setup.state:
        warn(
            f"Check that the inputs' columns and codes are those that {run} was trained on: "
            "the data set's state differs."
        )


def _warn_of_other_classes(run: str, trained: DataInfo, info: DataInfo) -> None:
    known = set(trained.classes or ())
    new = [name for name in info.classes or () if name not in known]
    if new:
        warn(f"{run} was not trained on these classes: {some_of(new, _LISTED_CLASSES)}.")
    else:
        warn(f"The classes, or their order, are not those that {run} was trained on.")
