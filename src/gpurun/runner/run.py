"""Takes one run from its checked experiment to its record."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from torch import nn

from gpurun.checks.first_evaluation import check_saving
from gpurun.config.experiment import Experiment
from gpurun.contract.errors import InputError, Interrupted
from gpurun.contract.messages import Inbox
from gpurun.engines.eager import Eager
from gpurun.engines.own_step import OwnStep
from gpurun.process import signals
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.process.ranks import Ranks
from gpurun.runner.recorder import Recorder
from gpurun.runner.resuming import check_same_run, reopen
from gpurun.runner.same_settings import advice
from gpurun.runner.summaries import new_record
from gpurun.runtime.runtime import open_runtime
from gpurun.start_from.weights import source_digest
from gpurun.store import ids
from gpurun.store.folder import RunFolder
from gpurun.store.hints import how_to_resume
from gpurun.store.records import Json, RunRecord
from gpurun.training.build import build
from gpurun.training.loop import fit
from gpurun.training.training import Training
from gpurun.training.user_parts import copy_of
from gpurun.usercode.live import LiveObjects


def run(
    experiment: Experiment,
    context: RunContext,
    origin: Json,
    profile: bool,
    choose_id: Callable[[], str] | None = None,
) -> RunRecord:
    """Builds a new run and trains it to its end. Without `choose_id`, its id is a random one."""
    with open_runtime(experiment, context, Ranks.from_environment()) as runtime:
        training = build(experiment, runtime, profile=profile)
        with signals.deferred() as stop, ExitStack() as claimed:
            path = None
            if choose_id and runtime.ranks.leads:
                path = claimed.enter_context(ids.claim(context.runs_dir, choose_id()))
            recorder = Recorder.create(training, origin, context.began, path)
            return run_to_end(recorder, stop)


def run_to_end(recorder: Recorder, stop: signals.Stop) -> RunRecord:
    """Trains until the run finishes. After a stop request, it saves and raises Interrupted."""
    with recorder.training.inbox, recorder:
        with recorder.heeding(stop):
            for event in fit(recorder.training):
                recorder.observe(event, stop)
                if recorder.stop_signal:
                    break
        record = recorder.close()
    if record.status == "interrupted":
        message = f"Stopped and saved at step {record.steps}. {how_to_resume(record)}"
        raise Interrupted(message, recorder.stop_signal)
    return record


def resume(experiment: Experiment, context: RunContext, folder: RunFolder) -> RunRecord:
    """Rebuilds a stored run and trains it on from its checkpoint."""
    with open_runtime(experiment, context, Ranks.from_environment()) as runtime:
        recorder = reopen(experiment, runtime, folder)
        with signals.deferred() as stop:
            return run_to_end(recorder, stop)


def verify(experiment: Experiment, context: RunContext, folder: RunFolder) -> None:
    """Refuses data or objects that are not a stored run's. Trains and writes nothing."""
    _require_same_start(experiment, context, folder.record())
    with open_runtime(experiment, context) as runtime:
        check_same_run(experiment, runtime, folder)


def _require_same_start(experiment: Experiment, context: RunContext, record: RunRecord) -> None:
    """Refuses other weights under start_from. The run can do without any that are gone."""
    try:
        digest = source_digest(experiment, context.runs_dir)
    except InputError:
        return
    if record.start_from_sha256 not in (None, digest):
        problem = f"its weights have changed since {record.id} began. {advice(record)}"
        raise InputError(problem, key="start_from")


def with_copied_modules(objects: LiveObjects) -> LiveObjects:
    """Returns a caller's objects with a copy in the place of each module."""
    copies = {
        name: copy_of(value)
        for name, value in objects.by_name.items()
        if isinstance(value, nn.Module)
    }
    return replace(objects, by_name=objects.by_name | copies)


def dry_run(experiment: Experiment, context: RunContext) -> RunRecord:
    """Returns the record that the run would have, with the length that it would reach."""
    with open_runtime(experiment, context) as runtime:
        training = build(experiment, runtime)
        record = new_record(training)
        if experiment.trains and experiment.may_have_odd_state:
            with explaining(InputError, experiment.label), Inbox():
                _check_saving_after_a_step(training)
    record.experiment = training.setup.document(experiment)
    record.steps = training.total_steps
    steps_per_epoch = training.batch_source.steps_per_epoch
    if steps_per_epoch:
        record.epochs = record.steps // steps_per_epoch
    record.notes = [message.text for message in training.inbox.take()]
    return record


def _check_saving_after_a_step(training: Training) -> None:
    """Takes a step first, since a model or an optimizer may create its state in one."""
    engine = training.engine
    if not isinstance(engine, OwnStep):
        engine = Eager(training.learner, training.batch_source)
    engine.step(0)
    check_saving(training.learner)
