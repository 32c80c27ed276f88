"""Builds a Training from an experiment, and checks it. Writes nothing."""

from collections.abc import Mapping, Sequence

from gpurun.checks import conflicts
from gpurun.checks.first_batch import check_first_batch
from gpurun.checks.same_data import check_same_data, check_same_labels, label_digests
from gpurun.config.experiment import Experiment
from gpurun.contract.callback import Callback
from gpurun.contract.errors import InputError
from gpurun.contract.messages import Inbox, note, send, warn
from gpurun.data.loading import LoadedData
from gpurun.process.explain import explaining
from gpurun.runtime.runtime import Runtime
from gpurun.setup import old_runs
from gpurun.setup.deciding import Prepared, decide, restore
from gpurun.setup.loading import load_data
from gpurun.setup.setup import Setup
from gpurun.setup.sharing import Shared
from gpurun.setup.stored import ResumedRun, StoredRun, Trace, find_earlier, find_trainer
from gpurun.start_from import leaks
from gpurun.start_from.coding import warn_of_other_coding
from gpurun.start_from.leaks import Leak
from gpurun.start_from.weights import load_first_weights
from gpurun.training.parts import Parts
from gpurun.training.training import Origin, Training


def build(
    experiment: Experiment,
    runtime: Runtime,
    *,
    seeds: int = 1,
    shared: Shared | None = None,
    callbacks: Sequence[Callback] = (),
    profile: bool = False,
    warns_of_leaks: bool = True,
) -> Training:
    """Builds a new run, which decides its Setup.

    `seeds` counts the runs that may train together, this one included, and `shared` has what other
    seeds have decided. `callbacks` are the caller's own. The leaks are in the run's `origin`,
    whether or not it warns of them.
    """
    with explaining(InputError, experiment.label), Inbox() as inbox:
        earlier = find_earlier(experiment, runtime.context.runs_dir)
        data = load_data(experiment, runtime, earlier)
        _check_data(experiment, runtime, data)
        prepared = decide(experiment, runtime, data, earlier, shared)
        splits = check_first_batch(prepared.first_batch, prepared.splits, experiment, runtime)
        _give_first_weights(prepared, experiment, earlier)
        code = experiment.snapshot()
        dataset = prepared.setup.document(experiment, code.places).get("dataset", {})
        trainer = find_trainer(experiment, earlier)
        found_leaks = _find_leaks(trainer, experiment, dataset, data, prepared, warns_of_leaks)
        if earlier:
            warn_of_other_coding(earlier, data, prepared.setup.info)
        origin = Origin(code, _trace(experiment, data, prepared, trainer), found_leaks)
        parts = Parts(experiment, runtime, data, prepared, splits, seeds)
        return parts.assemble(origin, inbox, callbacks, profile)


def rebuild(
    experiment: Experiment,
    runtime: Runtime,
    resumed: ResumedRun,
    *,
    seeds: int = 1,
    callbacks: Sequence[Callback] = (),
) -> Training:
    """Builds a stored run by its Setup. It is then ready for its checkpoint."""
    with Inbox() as inbox:
        with explaining(InputError, experiment.label):
            data = load_data(experiment, runtime, resumed)
        with explaining(InputError, f"cannot resume {resumed.record.id}"):
            divisor = resumed.setup.preprocess.divisor
            check_same_data(resumed.record, resumed.trace.steady_fingerprint, divisor, data)
            check_same_labels(resumed.record, resumed.trace.label_digests or {}, experiment, data)
        with explaining(InputError, experiment.label):
            _check_data(experiment, runtime, data)
            if isinstance(resumed.setup, Setup):
                prepared = restore(resumed.setup, resumed, experiment, runtime, data)
            else:
                prepared = old_runs.migrate(resumed, experiment, runtime, data)
            splits = check_first_batch(prepared.first_batch, prepared.splits, experiment, runtime)
            if not resumed.has_checkpoint:
                earlier = find_earlier(experiment, runtime.context.runs_dir)
                _give_first_weights(prepared, experiment, earlier)
            parts = Parts(experiment, runtime, data, prepared, splits, seeds, resumed)
            origin = Origin(experiment.snapshot(), resumed.trace, leaks={})
            return parts.assemble(origin, inbox, callbacks)


def _check_data(experiment: Experiment, runtime: Runtime, data: LoadedData) -> None:
    """Checks the experiment against its data, after the notes on what several runs may share."""
    for text in (*experiment.notes, *runtime.notes):
        note(text)
    for message in data.messages:
        send(message)
    conflicts.check_data(experiment, data, runtime.ranks.size)


def _give_first_weights(
    prepared: Prepared, experiment: Experiment, earlier: StoredRun | None
) -> None:
    if experiment.start_from:
        place = prepared.setup.settings.get("start_from", experiment.start_from)
        model = prepared.first_batch.model
        load_first_weights(model, experiment, place, earlier, prepared.setup.info)


def _find_leaks(
    earlier: StoredRun | None,
    experiment: Experiment,
    dataset: Mapping[str, object],
    data: LoadedData,
    prepared: Prepared,
    warns_of_leaks: bool,
) -> dict[str, Leak]:
    """Warns where the scores would be too good. `earlier` has trained the first weights."""
    leaks.warn_of_repeats(experiment, data)
    if not earlier:
        return {}
    found = leaks.find_leaks(earlier, experiment, dict(dataset), data, prepared.splits)
    if warns_of_leaks:
        for leak in found.values():
            warn(leak.warning)
    return found


def _trace(
    experiment: Experiment, data: LoadedData, prepared: Prepared, earlier: StoredRun | None
) -> Trace:
    return Trace(
        trained_rows=leaks.trained_rows(data, prepared.splits, experiment.trains, earlier),
        steady_fingerprint=data.steady_fingerprint,
        label_digests=label_digests(data, prepared.setup.info),
    )
