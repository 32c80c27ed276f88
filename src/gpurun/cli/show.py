from gpurun.cli import common
from gpurun.contract.errors import InputError


@common.command
@common.run_argument()
@common.csv_option
def command(call: common.Call, run: str, as_csv: bool) -> None:
    """Inspect RUN: an id, the start of one, a folder, or `last`.

    With --csv: a run's metrics at each step, or a sweep's trials.
    """
    from gpurun.store import catalog, history
    from gpurun.store.folder import RunFolder
    from gpurun.store.records import SweepRecord
    from gpurun.views import runs, sweeps
    from gpurun.views.history import csv_pieces

    folder = catalog.find(call.runs_dir, run)
    record = catalog.read(folder)
    if isinstance(record, SweepRecord):
        call.result(
            record.as_json(),
            lambda: sweeps.trials_csv(record) if as_csv else sweeps.view(record).as_text(),
        )
    elif as_csv:
        pieces = csv_pieces(history.lines(RunFolder(folder).history_file))
        if not (header := next(pieces, None)):
            raise InputError(f"{record.id} has logged nothing yet")
        call.stdout.write(header)
        call.stdout.writelines(pieces)
        call.stdout.flush()
    else:
        call.result(record.as_json(), lambda: runs.details(record))
