"""On a real card: graph against eager against the CPU, every precision, and memory."""

import pytest
import torch

import gpurun
from support import (
    TESTS,
    assert_resumes_exactly,
    built,
    callback,
    cli_json,
    experiment,
    given,
    history,
    resume,
    run,
    stepping,
    stopped_at,
    toy,
    weights,
    write,
)

pytestmark = pytest.mark.gpu

MLP = {"model": {"name": "mlp", "widths": [32, 32]}}
CNN = {"model": {"name": "cnn", "channels": [4], "hidden": 8}, "dataset": toy("pictures")}
SGD = {"name": "sgd", "lr": 0.05, "momentum": 0.9}


def on_cuda(**changes):
    train = {"epochs": 6, **changes.pop("train", {})}
    return experiment(device="cuda", deterministic=True, train=train, **changes)


@pytest.mark.parametrize(
    "changes",
    [
        MLP,
        MLP | {"optimizer": SGD, "scheduler": "cosine", "train": {"clip_norm": 0.5}},
        CNN | {"optimizer": SGD, "preprocess": {"flip": True, "crop": 1, "normalize": True}},
    ],
)
def test_graph_eager_and_the_cpu_agree(changes):
    document = on_cuda(**changes)
    graph = run(document)
    assert (graph.engine, graph.device["backend"]) == ("graph", "cuda"), graph.record["notes"]
    for other in ({"train.engine": "eager"}, {"device.name": "cpu"}):
        wanted = weights(run(document, **other).path)
        torch.testing.assert_close(weights(graph.path), wanted, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("engine", ["graph", "eager"])
@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16", "fp64"])
def test_every_precision_ends_near_fp32(engine, precision):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bf16")
    document = on_cuda(optimizer=SGD, train={"engine": engine, "epochs": 20}, **MLP)
    full, other = run(document), run(document, **{"train.precision": precision})
    assert other.engine == engine, other.record["notes"]
    assert other.metrics["train_loss"] == pytest.approx(full.metrics["train_loss"], abs=0.05)


@pytest.mark.parametrize("engine", ["graph", "eager"])
def test_a_deterministic_run_repeats_and_resumes_bit_for_bit(engine):
    document = on_cuda(model=toy("Everything"), dataset=toy("pictures"), train={"engine": engine})
    whole, folder = run(document), stopped_at(document, 10)
    assert run(document).weights_sha256 == whole.weights_sha256
    assert resume(folder)["weights_sha256"] == whole.weights_sha256
    assert history(folder) == history(whole.path)


@pytest.mark.parametrize(
    ("names", "engine"), [(["Sampler"], "graph"), (["Averaged", "Meddler"], "eager")]
)
def test_a_run_with_callbacks_resumes_bit_for_bit(names, engine):
    callbacks = [callback(name) for name in names]
    document = on_cuda(model=toy("Everything"), dataset=toy("pictures"), callbacks=callbacks)
    whole = run(document)
    assert whole.engine == engine, whole.record["notes"]
    assert resume(stopped_at(document, 10))["weights_sha256"] == whole.weights_sha256


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_convolutions_are_channels_last_where_the_backend_says_so(precision):
    with built(on_cuda(train={"precision": precision}, **CNN)) as training:
        assert training.learner.model[0].weight.is_contiguous() == (precision == "fp32")


def test_doctor_finds_that_the_card_computes_right():
    found = [f["detail"] for f in cli_json("doctor") if f["check"] == "training"]
    assert found[0].startswith("cuda:0 trains an MLP and a CNN as the CPU does")


def test_a_checkpoint_moves_to_the_cpu():
    record = resume(stopped_at(on_cuda(**MLP), 10), **{"device.name": "cpu"})
    assert (record["status"], record["engine"]) == ("finished", "dense")


def test_a_host_read_sends_a_forced_graph_back_to_eager(here):
    (here / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) * (1 if x.sum() > 0 else 2)\n"
    )
    document = on_cuda(model={"name": "net.py:Net", "in_features": 4, "out_features": 3})
    result = run(document, **{"train.engine": "graph"})
    assert result.engine == "eager"
    assert result.weights_sha256 == run(document).weights_sha256


def test_memory_is_the_cards_and_too_much_is_an_error():
    memory = run(on_cuda(model={"name": "mlp", "widths": [2048, 2048]})).memory
    assert memory["peak_bytes"] > memory["allocated_bytes"] > 3 * 4 * 2048**2
    with pytest.raises(gpurun.InputError, match="memory"):
        run(on_cuda(model={"name": "mlp", "widths": [10**6, 10**6]}))


def test_stacked_seeds_match_a_solo_run(here):
    document = on_cuda(optimizer=SGD, train={"validation": 0.2}, **MLP)
    trial = cli_json(
        "show", cli_json("sweep", write(here, document), "--seeds", 4)["trials"][3]["id"]
    )
    assert trial["engine"] == "stacked"
    wanted = weights(run(document, seed=3).path)
    torch.testing.assert_close(weights(trial["path"]), wanted, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_own_step_with_a_state_two_optimizers_and_an_average_resumes(precision):
    train = {"step_function": stepping("remembering_step"), "shuffle": False}
    document = on_cuda(
        model=stepping("TwoParts"),
        train=train | {"precision": precision, "clip_norm": 1.0},
        optimizers={"head": SGD},
        callbacks=["ema"],
    )
    assert_resumes_exactly(document, [5])


@pytest.mark.parametrize("dataset", [given("noisy"), given("Sharded")], ids=["rows", "stream"])
def test_workers_pin_their_batches_and_resume(dataset):
    assert_resumes_exactly(on_cuda(dataset=dataset, train={"workers": 2}, **MLP), [8])


@pytest.mark.parametrize(
    "changes",
    [
        CNN | {"preprocess": {"resized_crop": 0.5, "color_jitter": 0.2, "resize": 12}},
        {"model": f"{TESTS / 'toy_frozen.py'}:Frozen", "callbacks": ["unfreeze"]},
    ],
)
def test_augmented_images_and_kept_features_resume_exactly(changes):
    assert_resumes_exactly(on_cuda(**changes), steps=[2, 7])


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16", "fp64"])
def test_a_cards_run_passes_its_check_on_the_cpu(precision, capsys):
    folder = stopped_at(on_cuda(**CNN, train={"precision": precision}), 9)
    gpurun.load(folder)
    assert resume(folder)["status"] == "finished"
    gpurun.load(folder)
    assert "Nothing shows" not in capsys.readouterr().err
