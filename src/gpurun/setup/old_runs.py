"""Migrates a run of release 0.2.0 or earlier, which stored only a ModelSetup, when it is resumed.

It is not in store/migrations.py, since it needs the data and the model. It draws the held-out rows
again, with the splitters of those releases. `predict` needs none of this.
"""

from gpurun.config.experiment import Experiment
from gpurun.data.loading import LoadedData
from gpurun.runtime.runtime import Runtime
from gpurun.setup.deciding import Prepared, batch_settings, finish
from gpurun.setup.first_model import Draft
from gpurun.setup.sharing import Shared
from gpurun.setup.stored import ResumedRun
from gpurun.setup.task import decide_problem
from gpurun.setup.validation import draw_validation_rows, with_validation


def migrate(
    resumed: ResumedRun, experiment: Experiment, runtime: Runtime, loaded: LoadedData
) -> Prepared:
    """Completes the run's Setup. Its preprocessing stays as it was stored."""
    settings = batch_settings(experiment, loaded.splits["train"])
    problem = decide_problem(experiment, loaded, None, runtime.context.registry)
    validation = draw_validation_rows(experiment, loaded.splits, problem.info)
    draft = Draft(
        settings=settings,
        problem=problem,
        validation=validation,
        splits=with_validation(loaded.splits, validation),
        spec=resumed.setup.preprocess,
        files=resumed.model_files(experiment.model),
        may_flatten=False,
        earlier_decoder=resumed.setup.decoder,
    )
    return finish(draft, experiment, runtime, loaded, Shared())
