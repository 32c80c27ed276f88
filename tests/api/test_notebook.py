"""In a real kernel."""

import os
import sysconfig

import pytest

import real_data
from support import TESTS, logged_steps, runs_dir, wait_until

try:
    import nbformat
    from jupyter_client.manager import start_new_kernel
    from nbclient import NotebookClient
except ImportError:
    nbformat = None


@pytest.fixture(autouse=True)
def needs_jupyter():
    if not nbformat:
        real_data.skip_or_fail("nbclient is not installed")


@pytest.mark.slow
def test_the_bar_updates_in_place_and_an_interrupt_saves_the_run():
    manager, client = start_new_kernel(kernel_name="python3")
    messages = []

    def execute(cell):
        reply = client.execute_interactive(cell, timeout=120, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]

    def of_kind(kind):
        return [each["content"] for each in messages if each["msg_type"] == kind]

    def interrupt_once_it_has_updated(message):
        messages.append(message)
        if message["msg_type"] == "update_display_data" and len(of_kind(message["msg_type"])) == 1:
            wait_until(lambda: logged_steps(next(runs_dir().iterdir())))
            manager.interrupt_kernel()

    try:
        execute("import gpurun, torch")
        execute(
            "class Net(torch.nn.Module):\n"
            "    def __init__(self):\n"
            "        super().__init__()\n"
            "        self.a, self.b = torch.nn.Linear(2, 32), torch.nn.Linear(32, 1)\n"
            "    def forward(self, x):\n"
            "        return self.b(torch.relu(self.a(x)))\n"
            "job = {'model': Net, 'dataset': 'xor', 'device': 'cpu', 'train': {'epochs': 10**8}}"
        )
        client.execute_interactive(
            "gpurun.run(job)", timeout=120, output_hook=interrupt_once_it_has_updated
        )
        ((error,), (bar,)) = of_kind("error"), of_kind("display_data")
        assert len(error["traceback"]) == 1
        assert 'To go on:\n  gpurun.resume("' in error["traceback"][0]
        assert {each["transient"]["display_id"] for each in of_kind("update_display_data")} == {
            bar["transient"]["display_id"]
        }
        assert {each["name"] for each in of_kind("stream")} == {"stdout"}
        execute("longer = {'train.epochs': gpurun.show('last').epochs + 5}")
        execute("resumed = gpurun.resume('last', longer); resumed")
        assert "<table>" in of_kind("execute_result")[0]["data"]["text/html"]
        execute("whole = gpurun.run(job, longer | {'model': '__main__:Net'})")
        execute("assert (whole.weights_sha256, whole.engine) == (resumed.weights_sha256, 'dense')")
        execute("assert type(gpurun.load(whole.id)).__name__ == 'Net'")
        execute("assert type(gpurun.load(whole.id, model=Net)) is Net")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
@pytest.mark.real_data
def test_the_tour_runs(here, monkeypatch):
    for name in ("MNIST", "FashionMNIST"):
        (here / name).symlink_to(real_data.find(name))
    monkeypatch.setenv("GPURUN_DATA_DIR", str(here))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    tour = nbformat.read(TESTS.parent / "docs" / "tour.ipynb", as_version=4)
    NotebookClient(tour, timeout=240, kernel_name="python3").execute()
    outputs = [output for cell in tour.cells for output in cell.get("outputs", ())]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1
    assert len(list(runs_dir().iterdir())) == 5
