"""Scripts that call .cuda() or read a global `device`, on a machine that has a card."""

import shutil

import pytest

from support import TESTS, cli_json

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["top_level", "functions", "with_argparse", "tensors", "reshape"])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_script_runs_on_either_device(here, name, device):
    shutil.copy(TESTS / "drafting" / "scripts" / f"{name}.py", here)
    record = cli_json("exp", f"{name}.py", "--device", device)
    assert record["device"]["id"].startswith(device)
    assert max(value for key, value in record["metrics"].items() if "accuracy" in key) > 0.85
