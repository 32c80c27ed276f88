import shutil

import pytest
import torch

from real_data import skip_or_fail
from support import built, experiment, run, toy, weights

CNN = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(64, 3)

    def forward(self, x):
        return self.head(self.conv(x).relu().{flatten}(-1, 64))
"""


@pytest.mark.parametrize(("flatten", "converted"), [("reshape", True), ("view", False)])
def test_channels_last_is_used_where_it_works_and_changes_no_answer(here, flatten, converted):
    (here / "net.py").write_text(CNN.format(flatten=flatten))
    document = experiment(model="net.py:Net", dataset=toy("pictures"), train={"precision": "fp64"})
    with built(document) as training:
        assert training.learner.model.conv.weight.is_contiguous() != converted
        assert ("`.view` rejects it" in " ".join(training.inbox.texts("note"))) != converted
    auto, eager = run(document), run(document, **{"train.engine": "eager"})
    torch.testing.assert_close(weights(auto.path), weights(eager.path), rtol=1e-8, atol=1e-10)


@pytest.mark.slow
@pytest.mark.system
def test_the_compile_engine_trains_as_eager_does():
    if not shutil.which("g++"):
        skip_or_fail("torch.compile needs a C++ compiler")
    document = experiment(train={"batch_size": 25, "precision": "fp64"})
    compiled, eager = (run(document, **{"train.engine": name}) for name in ("compile", "eager"))
    assert compiled.engine == "compile"
    torch.testing.assert_close(weights(compiled.path), weights(eager.path), rtol=1e-8, atol=1e-10)
