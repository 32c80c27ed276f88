"""Migrates a run of release 0.2.0 or earlier, which stored only a ModelSetup, when it is resumed.

It is not in store/migrations.py, since it needs the data and the model. It draws the held-out rows
again, by the rules of those releases. `predict` needs none of this.
"""

from gpurun.config.experiment import Experiment
from gpurun.data.loading import LoadedData
from gpurun.runtime.runtime import Runtime
from gpurun.setup.deciding import Prepared, batch_settings, finish
from gpurun.setup.first_model import Decisions
from gpurun.setup.sharing import Shared
from gpurun.setup.stored import ResumedRun
from gpurun.setup.task import decide_problem
from gpurun.setup.validation import draw_held_out_rows, with_held_out


def migrate(
    resumed: ResumedRun, experiment: Experiment, runtime: Runtime, loaded: LoadedData
) -> Prepared:
    """Completes the run's Setup. Its preprocessing stays as it was stored."""
    settings = batch_settings(experiment, loaded.splits["train"])
    problem = decide_problem(experiment, loaded, None, runtime.context.registry)
    held_out = draw_held_out_rows(experiment, loaded, loaded.splits, problem.info)
    decided = Decisions(
        settings=settings,
        problem=problem,
        held_out=held_out,
        given_splits=loaded.splits,
        splits=with_held_out(loaded.splits, held_out),
        spec=resumed.setup.preprocess,
        files=resumed.model_files(experiment.model),
        may_flatten=False,
        earlier_decoder=resumed.setup.decoder,
    )
    return finish(decided, experiment, runtime, loaded, Shared())
