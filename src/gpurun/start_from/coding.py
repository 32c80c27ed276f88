"""Compares a run with the one before it, and notes what the next one will need for that."""

import json
from collections.abc import Callable, Iterator, Mapping

from torch import nn

from gpurun.checks import code_edits
from gpurun.config.experiment import Experiment
from gpurun.contract.data import DataInfo
from gpurun.data.class_order import what_changed
from gpurun.data.splits import LoadedData, Split
from gpurun.setup.outputs import Decoders
from gpurun.start_from import leaks
from gpurun.start_from.weights import EarlierRun
from gpurun.store.records import Json


def trace(
    experiment: Experiment,
    loaded: LoadedData,
    splits: Mapping[str, Split],
    model: nn.Module,
    decoders: Decoders,
    earlier: EarlierRun | None,
    warn: Callable[[str], None],
) -> Json:
    """The entries for data.json, which a resumed run has already."""
    digests = code_edits.digests(experiment, model)
    if earlier and earlier.is_resumed:
        code_edits.check(earlier.data.get("live_code"), digests, experiment)
        return {}
    found = {
        "trained_rows": leaks.trained_rows(loaded, splits, experiment.trains, earlier),
        "steady_fingerprint": loaded.steady_fingerprint,
        "live_code": digests,
        # A run without [train] has it nowhere else.
        "loss": not experiment.trains and experiment.loss and experiment.loss.table(),
        "own_scoring": bool(decoders.doubt),
    }
    padding = {} if decoders.padding is None else {"padding": decoders.padding}
    return {key: value for key, value in found.items() if value} | padding


def other_coding(earlier: EarlierRun, loaded: LoadedData, info: DataInfo) -> Iterator[str]:
    """Warnings, where an input or an output may no longer mean what it did."""
    name, data = earlier.record.id, loaded.data
    if changed := what_changed(earlier.info, info, name):
        yield changed
    state = json.loads(json.dumps(dict(data.state)))
    if data.recoded:
        yield f"The inputs are not those that {name} was trained on: {data.recoded}"
    elif not loaded.follows_state and state != earlier.data["state"]:
        yield (
            f"Check that the inputs' columns and codes are those that {name} was trained on: "
            "the data set's state differs."
        )
