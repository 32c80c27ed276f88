"""Seeds that do not vary what they should."""

import pytest

from support import cli_json, experiment, run, toy, write

MODELS = """
import torch

torch.manual_seed(1)
instance, body = torch.nn.Linear(4, 3), torch.nn.Linear(4, 4)

def reseeding():
    torch.manual_seed(1)
    return torch.nn.Linear(4, 3)

def fresh_head():
    return torch.nn.Sequential(body, torch.nn.Linear(4, 3))
"""


def sweep(here, document):
    (here / "net.py").write_text(MODELS)
    flags = ["--vary", "optimizer.lr=0.0,0.05", "--seeds", 5, "--set", "sweep.metric=train_loss"]
    return cli_json("sweep", write(here, document), *flags)


@pytest.mark.parametrize("name", ["instance", "reseeding"])
def test_no_lead_is_claimed_from_one_set_of_first_weights(here, name):
    result = sweep(here, experiment(model=f"net.py:{name}"))
    assert len(set(result["best"]["values"])) == 5
    assert result["ahead"] is None
    assert "share their first weights" in result["verdict"]


def test_a_shared_body_with_a_fresh_head_is_judged(here):
    assert sweep(here, experiment(model="net.py:fresh_head", train={"epochs": 8}))["ahead"]


@pytest.mark.parametrize(("batch_size", "ahead"), [(16, True), (50, None)])
def test_start_from_is_judged_if_the_seeds_vary_the_order_of_rows(here, batch_size, ahead):
    document = experiment(dataset=toy("blobs", rows=50), train={"batch_size": batch_size})
    result = sweep(here, document | {"start_from": run(document).id})
    assert result["ahead"] is ahead
    assert ("The seeds vary nothing" in result["verdict"]) == (not ahead)
