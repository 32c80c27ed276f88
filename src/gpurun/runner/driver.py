"""Consumes the loops: one run's, or in turn those of the seeds in a stack."""

import time
from collections.abc import Callable, Sequence

from gpurun.explain import explain
from gpurun.runner.session import Session, saving_together
from gpurun.signals import Stop
from gpurun.training.loop import fit


def drive(sessions: Sequence[Session], stop: Stop) -> None:
    """Until each session has finished, failed, or been saved as interrupted."""
    first = sessions[0].training
    clock, ranks = first.placement.clock, first.feed.ranks
    period = first.settings.checkpoint_every_seconds
    active = {session: fit(session.training) for session in sessions}

    def attempt(session: Session, action: Callable[..., None], *arguments: str) -> None:
        try:
            action(*arguments)
        except (Exception, SystemExit) as error:
            session.fail(explain(error))
            active.pop(session, None)

    def now() -> float:
        try:
            return clock()
        except Exception as error:
            # A device reports a queued step's fault only when it is waited for.
            for session in active:
                session.fail(explain(error))
            active.clear()
            return time.perf_counter()

    def share_time() -> None:
        seconds = (now() - since) / max(1, len(active))
        for session in active:
            session.add_time(seconds)

    since = now()
    save_at = time.monotonic() + period
    while active:
        done = []
        for session, loop in list(active.items()):
            try:
                if event := next(loop, None):
                    session.observe(event)
                # At once: in a stack, the next round would move its weights again.
                if session.training.is_done:
                    done.append(session)
            except (Exception, SystemExit) as error:
                session.add_time((time.perf_counter() - since) / len(active))
                session.fail(explain(error))
                del active[session]
        if not active:
            break
        stops, saves = ranks.largest(stop.signal_number, time.monotonic() >= save_at)
        if not (done or stops or saves):
            continue
        stop.signal_number = stops or stop.signal_number
        share_time()
        with saving_together(sessions[0].assembly.experiment, len(active)):
            for session in list(active):
                if session in done:
                    attempt(session, session.finish)
                    active.pop(session, None)
                elif stops:
                    attempt(session, session.save, "interrupted")
                    active.pop(session, None)
                elif saves:
                    attempt(session, session.save)
        since = now()
        if saves:
            save_at = time.monotonic() + period
