"""A project whose trials write down each step, and crawl until a test lets them go."""

from pathlib import Path

from support import experiment, run, wait_until, write

STEPS = 400

CODE = """
import os, signal, time
from pathlib import Path
import torch
import gpurun

def rows(random=False):
    generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)) if random else 0)
    inputs = torch.randn(30, 4, generator=generator)
    return inputs, (inputs[:, 0] > 0).long()

class Net(torch.nn.Sequential):
    def __init__(self, width=8):
        super().__init__(torch.nn.Linear(4, width), torch.nn.Dropout(), torch.nn.Linear(width, 2))

class Pace(gpurun.Callback):
    def __init__(self, signs, fatal_width=0, token=""):
        self.signs, self.fatal_width = Path(signs), fatal_width

    def on_step(self, run):
        width = run.model[0].out_features
        with (self.signs / str(width)).open("a") as file:
            print(run.step, os.environ.get("SLURM_JOB_ID", "-"), file=file)
        if width == self.fatal_width:
            os.kill(os.getpid(), signal.SIGKILL)
        if (self.signs / "hold").exists():
            time.sleep(0.5)
"""


class PacedProject:
    """Its settings are told apart by the model's width."""

    def __init__(self, folder, checkpoint_every_seconds=600, random=False, **options):
        self.signs = Path(folder, "signs")
        self.signs.mkdir()
        (self.signs / "hold").touch()
        Path(folder, "paced_net.py").write_text(CODE)
        train = {"steps": STEPS, "checkpoint_every_seconds": checkpoint_every_seconds}
        document = experiment(
            model={"name": "paced_net.py:Net"},
            dataset={"name": "paced_net.py:rows", "random": random},
            callbacks=[{"name": "paced_net.py:Pace", "signs": str(self.signs), **options}],
            train=train | {"engine": "eager"},
        )
        self.file = write(folder, document)

    def release(self):
        (self.signs / "hold").unlink()

    def _lines(self, width):
        file = self.signs / str(width)
        text = file.read_text() if file.exists() else ""
        return [line.split() for line in text.split("\n")[:-1]]

    def steps(self, width):
        """Every step that was taken, by any process, in order."""
        return [int(step) for step, _ in self._lines(width)]

    def slurm_jobs(self, width):
        return list(dict.fromkeys(job for _, job in self._lines(width)))

    def wait_for_steps(self, width, process=None, count=2):
        before = len(self.steps(width))
        wait_until(lambda: len(self.steps(width)) >= before + count, process)

    def local_weights(self, width):
        """This takes steps too, so it comes after they have been looked at."""
        return run(self.file, **{"model.width": width, "device.threads": 1}).weights_sha256
