"""On a real card: running out of memory, device-side asserts, waits, and too many ranks."""

import copy
import gc
import os
import socket
import warnings

import pytest
import torch

from gpurun.training.loop import fit, score
from support import (
    built,
    cli_json,
    experiment,
    finish,
    resume,
    run,
    runs_dir,
    spawn,
    stopped_at,
    torchrun,
    toy,
    write,
)

pytestmark = pytest.mark.gpu

FAULTS = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, fault):
        super().__init__(4, 3)
        self.fault = fault if torch.initial_seed() == 1 else "none"

    def forward(self, x):
        if self.training and self.fault == "memory":
            self.ballast = x.new_empty(2**28)
            x.new_empty(2**40)
        if self.training and self.fault == "assert":
            x = x[torch.full((len(x),), 10**6, device=x.device)]
        return super().forward(x)
"""
# Its activations take 256 MiB each, and all else little.
WIDE = {
    "model": {"name": "mlp", "widths": [2**15], "dropout": 0.1},
    "dataset": toy("blobs", rows=3 * 2048 + 2000),
    "train": {"batch_size": 2048, "epochs": 3},
}


def on_cuda(**changes):
    return experiment(device="cuda", deterministic=True, **changes)


def test_the_peak_counts_the_graphs_pool():
    gc.collect()
    eager = run(on_cuda(**WIDE), **{"train.engine": "eager"})
    graph = run(on_cuda(**WIDE))
    assert graph.engine == "graph", graph.record["notes"]
    assert 1.6 < graph.memory["peak_bytes"] / eager.memory["peak_bytes"] < 3


def test_a_model_that_fills_over_half_the_card_goes_on_without_its_graph(request):
    gc.collect()
    eager = run(on_cuda(**WIDE), **{"train.engine": "eager"})
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    share = 1.6 * eager.memory["peak_bytes"] / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(share)
    result = run(on_cuda(**WIDE))
    assert result.engine == "eager"
    assert "out of memory" in result.record["notes"][-1]
    assert result.weights_sha256 == eager.weights_sha256


@pytest.mark.parametrize(("fault", "error"), [("assert", "side assert"), ("memory", "of memory")])
def test_the_trial_after_a_failed_one_has_the_card_to_itself(here, fault, error):
    (here / "net.py").write_text(FAULTS)
    path = write(here, experiment(model={"name": "net.py:Net", "fault": fault}, device="auto"))
    trials = cli_json("sweep", path, "--seeds", 3)["trials"]
    assert [trial["status"] for trial in trials] == ["finished", "failed", "finished"], trials
    assert error in trials[1]["error"]
    first, last = (cli_json("show", trials[index]["id"]) for index in (0, 2))
    assert last["device"]["backend"] == "cuda"
    assert last["memory"]["peak_bytes"] < first["memory"]["peak_bytes"] + 2**26


@pytest.mark.parametrize(
    "changes",
    [
        {"train": {"loss": {"name": "cross-entropy", "class_weights": [1, 2, 3]}}},
        {"train": {"loss": "torch.nn:CrossEntropyLoss"}},
        {"train": {"loss": "mse"}, "model": toy("Fragile", after=10**6)},
    ],
)
def test_scoring_waits_no_more_often_for_more_batches(here, changes):
    def waits(rows):
        name = "numbers" if "model" in changes else "blobs"
        sizes = {"outputs": 3} if "model" in changes else {}
        document = experiment(device="cuda", dataset=toy(name, **sizes), **changes)
        document["train"]["batch_size"] = rows
        with built(document) as training, warnings.catch_warnings(record=True) as seen:
            score(training)
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                metrics = score(training)
            finally:
                torch.cuda.set_sync_debug_mode(0)
        return metrics, sum("called a synchronizing" in str(each.message) for each in seen)

    (metrics, few), (same, many) = waits(15), waits(2)
    assert 0 < few == many
    assert metrics == pytest.approx(same, rel=1e-4)


def test_a_graph_still_reads_the_models_buffers_after_a_restore():
    with built(on_cuda(model=toy("Scaled"), train={"epochs": 5})) as training:
        state = copy.deepcopy(training.state_dict())
        first = list(fit(training))
        training.learner.model.scale.zero_()
        training.load_state_dict(state)
        assert (list(fit(training)), training.engine.name) == (first, "graph")


@pytest.mark.parametrize(
    "train", [{"loss": "torch.nn:BCELoss"}, {"objective": toy("binary_objective")}]
)
def test_binary_cross_entropy_trains_in_mixed_precision(train):
    dataset = toy("numbers", outputs=1, binary=True)
    document = on_cuda(model=toy("yes_or_no"), dataset=dataset, train=train | {"epochs": 20})
    full, mixed = run(document), run(document, **{"train.precision": "fp16"})
    assert mixed.metrics["test_loss"] == pytest.approx(full.metrics["test_loss"], rel=0.05)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_an_rnn_resumes_exactly_unless_the_run_says_otherwise(dropout):
    document = on_cuda(model=toy("Recurrent", dropout=dropout))
    whole, resumed = run(document), resume(stopped_at(document, 2))
    assert ("no longer bit-identical" in " ".join(resumed["notes"])) == bool(dropout)
    assert (resumed["weights_sha256"] != whole.weights_sha256) == bool(dropout)


def test_more_ranks_than_cards_are_refused(here):
    path = write(here, experiment(device="cuda"))
    _, errors = torchrun("exp", path, ranks=torch.cuda.device_count() + 1, status=1)
    assert "would share cuda:0" in errors
    assert not runs_dir().exists()


def test_one_rank_does_not_fall_back_to_the_cpu_alone(here):
    with socket.create_server(("127.0.0.1", 0)) as free:
        both = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    both |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    path = write(here, experiment(device="auto"))
    ranks = [
        spawn("exp", path, env=os.environ | both | {"RANK": rank, "LOCAL_RANK": rank} | own)
        for rank, own in (("0", {}), ("1", {"CUDA_VISIBLE_DEVICES": ""}))
    ]
    for rank in ranks:
        assert "rank 0 is on cuda:0 and rank 1 on cpu" in finish(rank, 2)[1]
