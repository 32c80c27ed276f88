from pathlib import Path

import gpurun
from gpurun.testing import check_plugin


def test_plugin_keeps_the_contract() -> None:
    check_plugin("gpurun-example")


def test_experiment_learns(tmp_path: Path) -> None:
    result = gpurun.run("spirals", runs_dir=tmp_path)
    assert (result.metrics["test_accuracy"] or 0) > 0.95
