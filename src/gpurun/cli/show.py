from gpurun.cli import common
from gpurun.contract.errors import InputError
from gpurun.views import text


@common.command
@common.run_argument()
@common.csv_option
def command(call: common.Call, run: str, as_csv: bool) -> None:
    """Inspect RUN: an id, the start of one, a folder, or `last`.

    With --csv: a run's metrics at each step, or a sweep's trials.
    """
    from gpurun.store import catalog
    from gpurun.store.folder import RunFolder
    from gpurun.store.records import SweepRecord
    from gpurun.views import runs, sweeps

    folder = catalog.find(call.runs_dir, run)
    record = catalog.read(folder)
    if isinstance(record, SweepRecord):
        call.result(
            record.as_json(),
            lambda: sweeps.trials_csv(record) if as_csv else sweeps.summary(record),
        )
    elif as_csv:
        if not (history := RunFolder(folder).history()):
            raise InputError(f"{record.id} has logged nothing yet")
        names = list(dict.fromkeys(name for line in history for name in line.metrics))
        rows = [[e.step, e.epoch, *map(e.metrics.get, names)] for e in history]
        call.result(None, lambda: text.as_csv(rows, ["step", "epoch", *names]))
    else:
        call.result(record.as_json(), lambda: runs.details(record))
