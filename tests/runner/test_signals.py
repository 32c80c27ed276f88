import signal

import pytest

import gpurun
import keystrokes
from gpurun.process import signals
from gpurun.process.workers import Worker
from support import experiment, posix_only, run, runs_dir

pytestmark = pytest.mark.windows


@pytest.mark.parametrize("second", sorted(signals.FROM_KEYBOARD))
@pytest.mark.parametrize("first", sorted(signals.FROM_KEYBOARD))
def test_a_second_keystroke_does_not_wait(first, second):
    with signals.deferred() as stop:
        signal.raise_signal(first)
        assert stop.signal_number == first
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(second)


@pytest.mark.cold
@pytest.mark.parametrize("name", ["SIGINT", "SIGBREAK"])
def test_a_worker_leaves_a_keystroke_to_its_parent(tmp_path, monkeypatch, name):
    keystrokes.give_posix_a_break_signal(tmp_path, monkeypatch)
    worker = Worker()
    try:
        worker.call(exec, f"import signal; signal.raise_signal(signal.{name})", {})
        assert worker.call(abs, -1) == 1
    finally:
        Worker.stop([worker])


@posix_only
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2"])
def test_a_schedulers_warning_saves_and_the_callers_handler_comes_back(name):
    number = getattr(signal, name)
    document = experiment(train={"engine": "eager"})

    class Warns(gpurun.Callback):
        def on_step(self, run):
            if run.step == 3:
                signal.raise_signal(number)

    def own_handler(*_):
        raise AssertionError("the run did not handle the signal")

    earlier = signal.signal(number, own_handler)
    try:
        with pytest.raises(gpurun.Interrupted, match="saved at step 3") as stopped:
            run(document | {"callbacks": [Warns()]})
        assert signal.getsignal(number) is own_handler
    finally:
        signal.signal(number, earlier)
    assert stopped.value.signal_number == number
    (folder,) = runs_dir().iterdir()
    record = gpurun.resume(folder, callbacks=[Warns()], quiet=True)
    assert record.weights_sha256 == run(document).weights_sha256
