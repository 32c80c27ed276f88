import base64
import io
import re
import sys

import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import gpurun
import toys
from support import (
    TESTS,
    built,
    callback,
    cli,
    cli_json,
    experiment,
    finish,
    history,
    posix_only,
    resume,
    run,
    runs_dir,
    spawn,
    stopped_at,
    toy,
    two_ranks,
    wait_until,
    weights,
    write,
)

EVERYTHING = {"model": toy("Everything"), "dataset": toy("pictures")}
ALL = [callback("Averaged"), callback("Sampler"), callback("Meddler")]


def logged(folder):
    return {path.name: path.read_bytes() for path in folder.glob("logged/*")}


def inline(here, body, **changes):
    header = "import gpurun, torch\nclass Own(gpurun.Callback):\n"
    (here / "own.py").write_text(header + "".join(f"    {line}\n" for line in body.splitlines()))
    return experiment(callbacks=["own.py:Own"], **changes)


@pytest.mark.parametrize(
    ("name", "kind", "options"), [("adam", "Adam", {}), ("sgd", "SGD", {"momentum": 0.0})]
)
def test_averaging_and_a_changed_rate_match_a_plain_loop(name, kind, options):
    document = experiment(
        callbacks=[callback("Averaged"), callback("HalvesTheRate")],
        optimizer={"name": name, "lr": 0.1},
        train={"epochs": 3, "shuffle": False, "precision": "fp64"},
    )
    with built(document) as training:
        model = training.learner.model
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, **options)
    average = {name: p.detach().clone() for name, p in model.named_parameters()}
    data = toys.blobs()
    (inputs, labels), test = data.train, data.test
    for _ in range(3):
        for x, y in zip(inputs.double().split(16), labels.split(16), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            for key, parameter in model.named_parameters():
                average[key].lerp_(parameter.detach(), 0.25)
        optimizer.param_groups[0]["lr"] /= 2
        if options:
            optimizer.param_groups[0]["momentum"] = 0.5
    result = run(document)
    torch.testing.assert_close(weights(result.path), average)
    model.load_state_dict(average)
    wanted = F.cross_entropy(model(test[0].double()), test[1]).item()
    assert result.metrics["test_loss"] == pytest.approx(wanted)
    assert resume(stopped_at(document, 7))["weights_sha256"] == result.weights_sha256


@pytest.mark.parametrize(
    ("changes", "engine"),
    [({}, "dense"), (EVERYTHING, "eager"), (EVERYTHING | {"device": "recorder"}, "graph")],
)
def test_one_that_only_reads_changes_no_bit_on_any_engine(stand_in_backends, changes, engine):
    document = experiment(train={"epochs": 4}, **changes)
    watched, plain = run(document, callbacks=[callback("Sampler")]), run(document)
    assert (watched.engine, watched.weights_sha256) == (engine, plain.weights_sha256)
    draws = [line["metrics"]["draw"] for line in history(watched.path) if "draw" in line["metrics"]]
    assert len(set(draws)) == watched.steps
    assert watched.metrics.keys() - plain.metrics.keys() == {"spread", "last_step"}


def test_one_that_may_write_gets_the_eager_engine():
    document = experiment(callbacks=[callback("Averaged")])
    result = run(document)
    assert result.engine == "eager" and "reads_only" in " ".join(result.record["notes"])
    with pytest.raises(gpurun.InputError, match=r"dense cannot run this.*Averaged"):
        run(document, **{"train.engine": "dense"})


def test_stopped_at_any_step_a_run_with_callbacks_ends_the_same():
    train = {"epochs": 3, "validation": 0.2, "early_stop": {"patience": 5}}
    document = experiment(callbacks=ALL, train=train, **EVERYTHING)
    whole = run(document)
    for step in range(1, whole.steps):
        record = resume(folder := stopped_at(document, step))
        assert (record["weights_sha256"], record["metrics"]) == (
            whole.weights_sha256,
            whole.metrics,
        )
        assert (history(folder), logged(folder)) == (history(whole.path), logged(whole.path))
        assert record["notes"] == whole.record["notes"]


@posix_only
def test_after_a_real_kill_nothing_is_logged_twice_or_lost(tmp_path):
    train = {"epochs": 40, "checkpoint_every_seconds": 0.05}
    document = experiment(callbacks=ALL, train=train, **EVERYTHING)
    process = spawn("exp", write(tmp_path, document), "--quiet")
    (saved,) = wait_until(lambda: list(runs_dir().glob("*/checkpoint.previous.*s")), process)
    wait_until(lambda: len(list(saved.parent.glob("logged/*"))) > 12, process)
    process.kill()
    finish(process, -9)
    record, whole = resume(saved.parent), run(document)
    assert record["weights_sha256"] == whole.weights_sha256
    assert (history(saved.parent), logged(saved.parent)) == (
        history(whole.path),
        logged(whole.path),
    )


def test_a_state_comes_back_on_the_runs_device(stand_in_backends):
    document = experiment(callbacks=[callback("Averaged")], device="remote")
    assert resume(stopped_at(document, 3))["weights_sha256"] == run(document).weights_sha256


def test_the_best_weights_are_the_scored_ones():
    train = {"epochs": 30, "validation": 0.3, "early_stop": {"patience": 2}}
    result = run(experiment(callbacks=[callback("Averaged")], train=train), **{"optimizer.lr": 1.0})
    losses = [line["metrics"]["validation_loss"] for line in history(result.path)]
    assert result.record["best_epoch"] < result.epochs
    assert result.metrics["validation_loss"] == min(losses)


def test_what_on_start_does_to_the_model_is_not_done_twice(here):
    body = (
        "def on_start(self, run):\n"
        "    run.model[1].requires_grad_(False)\n"
        "    torch.nn.init.zeros_(run.model[3].bias)\n"
        "    run.optimizers['default'].param_groups[0]['lr'] /= 2\n"
        "def on_step(self, run):\n"
        "    if run.step == 3: run.model[1].requires_grad_(True)"
    )
    for optimizer in ("adam", "torch.optim:Adam"):
        document = inline(here, body, optimizer=optimizer)
        assert resume(stopped_at(document, 5))["weights_sha256"] == run(document).weights_sha256


@pytest.mark.parametrize(
    "change",
    [
        "run.model(next(run.batches('train'))[0]).sum().backward(); optimizer.step()",
        "[t.zero_() for state in optimizer.state.values() for t in state.values()]",
    ],
)
def test_what_on_start_does_to_torchs_optimizer_is_not_done_twice(here, change):
    body = f"def on_start(self, run): optimizer = run.optimizers['default']; {change}"
    document = inline(here, body, optimizer="torch.optim:Adam")
    assert resume(stopped_at(document, 5))["weights_sha256"] == run(document).weights_sha256


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("run.model.head = torch.nn.Linear(2, 2); 1 / 0", r"removed head,[\s\S]*ZeroDivision"),
        ("run.model[3].bias.data = torch.zeros(1)", "removed 3.bias,"),
        (
            "run.optimizers['default'].add_param_group({'params': [torch.ones(1)]})",
            "the optimizer's group 1,",
        ),
    ],
)
def test_a_rebuilt_model_or_optimizer_never_replaces_the_checkpoint(
    here, monkeypatch, change, words
):
    body = (
        "def on_step(self, run):\n"
        "    import os\n"
        f"    if run.step == 6 and 'CHANGE' in os.environ: {change}"
    )
    document = inline(here, body, optimizer="torch.optim:Adam")
    folder = stopped_at(document, 3)
    monkeypatch.setenv("CHANGE", "1")
    assert re.search(words, cli("resume", folder, status=1).stderr)
    monkeypatch.delenv("CHANGE")
    assert resume(folder)["weights_sha256"] == run(document).weights_sha256


def test_a_callback_is_not_blamed_for_a_buffer_that_the_model_makes(here):
    (here / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(4, 3); self.register_buffer('mean', None)\n"
        "    def forward(self, x):\n"
        "        if self.training and len(x) == 16: self.mean = x.mean(0)\n"
        "        return super().forward(x)"
    )
    document = inline(here, "def on_step(self, run): pass", model="net.py:Net")
    assert run(document).weights_sha256 == run(document, callbacks=[]).weights_sha256


def test_attributes_that_come_back_the_same_get_no_warning(here):
    body = (
        "def __init__(self): self.mask, self.steps, self.tree = torch.ones(3), [2, 4], {}\n"
        "def on_start(self, run):\n"
        "    self.tree['root'], self.model = self.tree, run.model\n"
        "    torch.nn.init.zeros_(run.model[3].bias)\n"
        "    self.loader = torch.utils.data.DataLoader(torch.utils.data.ChainDataset([0]))"
    )
    assert "forgotten" not in " ".join(resume(stopped_at(inline(here, body), 3))["notes"])


def test_a_state_may_wait_for_on_start_to_take_it_in(here):
    body = (
        "waiting = None\n"
        "def on_start(self, run):\n"
        "    self.swa = torch.optim.swa_utils.AveragedModel(run.model)\n"
        "    if self.waiting: self.swa.load_state_dict(self.waiting)\n"
        "def on_step(self, run): self.swa.update_parameters(run.model)\n"
        "def on_finish(self, run): run.log(norm=self.swa.module[1].weight.norm())\n"
        "def state_dict(self): return self.swa.state_dict()\n"
        "def load_state_dict(self, state): self.waiting = state"
    )
    record, whole = resume(stopped_at(inline(here, body), 5)), run(inline(here, body))
    assert (record["metrics"], record["notes"]) == (whole.metrics, whole.record["notes"])


def test_the_end_has_the_saved_weights_and_the_best_epochs_logged_numbers(here):
    body = (
        "def on_evaluation(self, run): run.log(seen_in=run.epoch)\n"
        "def on_finish(self, run): run.log(norm=run.model[1].weight.norm())"
    )
    train = {"epochs": 30, "validation": 0.3, "early_stop": {"patience": 2}}
    document = inline(here, body, train=train, optimizer={"lr": 1.0})
    result = run(document, callbacks=[callback("Averaged"), "own.py:Own"])
    assert result.metrics["seen_in"] == result.record["best_epoch"] < result.epochs
    assert result.metrics["norm"] == weights(result.path)["1.weight"].norm().item()


def test_weights_that_a_failed_scoring_left_in_the_model_are_not_saved(here):
    body = (
        "def scoring(self, run):\n"
        "    weight = run.model[1].weight.data.neg_()\n"
        "    yield\n"
        "    if run.step == 4: raise KeyError\n"
        "    weight.neg_()"
    )
    with pytest.raises(gpurun.RunError, match="The run is saved"):
        run(inline(here, body))
    resume(folder := next(runs_dir().glob("*")))
    plain = run(experiment(train={"engine": "eager"}))
    assert torch.equal(weights(folder)["1.weight"], -weights(plain.path)["1.weight"])


def test_a_failed_scoring_leaves_the_callbacks_own_tensors_alone(here):
    body = (
        "def __init__(self): self.own = torch.ones(8, 4)\n"
        "def scoring(self, run):\n"
        "    weight = run.model[1].weight\n"
        "    live, weight.data = weight.data, self.own\n"
        "    yield\n"
        "    if run.step == 4: raise KeyError\n"
        "    weight.data = live\n"
        "def state_dict(self): return {'own': self.own}\n"
        "def load_state_dict(self, state): self.own = state['own']"
    )
    with pytest.raises(gpurun.RunError, match="The run is saved"):
        run(inline(here, body))
    resume(folder := next(runs_dir().glob("*")))
    assert torch.equal(weights(folder)["1.weight"], torch.ones(8, 4))


def test_a_stop_in_mid_epoch_scores_the_weights_that_it_keeps():
    result = run(experiment(callbacks=[callback("Stops", step=6)]))
    assert (result.status, result.steps, result.record["stopped_by"]) == (
        "finished",
        6,
        "seen enough",
    )
    inputs, labels = toys.blobs().test
    loss = F.cross_entropy(gpurun.load(result)(inputs), labels).item()
    assert result.metrics["test_loss"] == pytest.approx(loss, rel=1e-5)
    assert "stopped by a callback: seen enough" in cli("show", "last").stdout
    assert "start_from" in cli("resume", "last", "--set", "train.epochs=5", status=2).stderr


@pytest.mark.parametrize(
    ("method", "step"),
    [("on_start", 0), ("on_step", 3), ("on_evaluation", 4), ("scoring", 4), ("on_finish", 12)],
)
def test_one_that_raises_fails_the_run_with_its_frames_after_saving(
    tmp_path, monkeypatch, method, step
):
    callbacks = [callback("Raises", method=method, step=step), callback("Averaged")]
    document = experiment(callbacks=callbacks, train={"epochs": 3})
    whole = run(document)
    monkeypatch.setenv("RAISE", "0")
    errors = cli("exp", write(tmp_path, document), status=1).stderr
    assert f"Raises failed in {method} at step {step}" in errors
    assert 'raise KeyError("a typo")' in errors and "gpurun/training" not in errors
    assert cli_json("show", "last")["status"] == "failed"
    monkeypatch.delenv("RAISE")
    resumed = cli("resume", "last")
    assert (f"from step {step}" in resumed.stderr) == bool(step)
    assert cli_json("show", "last")["weights_sha256"] == whole.weights_sha256


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ("def state_dict(self): return {}", gpurun.InputError, "both state_dict and load_"),
        (
            "def state_dict(self): return {'seen': {1}}\ndef load_state_dict(self, state): pass",
            gpurun.RunError,
            "at step 0: a checkpoint cannot hold seen, of type set",
        ),
        ("def on_step(self, run): run.log(test_loss=0)", gpurun.RunError, "run's own metrics"),
        ("def on_step(self, run): run.log(epoch=0)", gpurun.RunError, "run's own metrics"),
        (
            "def on_start(self, run): run.model[3] = torch.nn.Linear(8, 3)",
            gpurun.RunError,
            "replaced or removed 3,",
        ),
        ("def on_start(self, run): run.model[2] = torch.nn.Tanh()", gpurun.RunError, "removed 2,"),
        (
            "def on_start(self, run): run.model.register_buffer('mask', torch.ones(3))",
            gpurun.RunError,
            "removed mask,",
        ),
        (
            "def on_step(self, run): run.optimizers['default'].state.clear()",
            gpurun.RunError,
            "clear",
        ),
        (
            "def on_step(self, run): run.optimizers['default'].step()",
            gpurun.RunError,
            "torch.optim:",
        ),
        ("def on_step(self, run): run.log(x=torch.ones(2))", gpurun.RunError, "one number"),
        ("def on_step(self, run): run.log_text('', 'a')", gpurun.RunError, "no name"),
        (
            "def on_step(self, run): run.log_images('x', torch.ones(3, 8, 8))",
            gpurun.RunError,
            r"image\[None\]",
        ),
        ("def on_step(self, run): run.batches('validation')", gpurun.RunError, "no 'validation'"),
    ],
)
def test_misuse_is_named(here, body, error, words):
    with pytest.raises(error, match=words):
        run(inline(here, body))


def test_what_a_callback_unfreezes_is_trained_and_resumes(here):
    (here / "net.py").write_text(
        "import torch\nnet = torch.nn.Linear(4, 3)\nnet.bias.requires_grad_(False)"
    )
    document = inline(
        here,
        "def on_step(self, run): run.step == 3 and run.model.requires_grad_()",
        model="net.py:net",
    )
    result, frozen = run(document), run(experiment(model="net.py:net"))
    assert not torch.equal(weights(result.path)["bias"], weights(frozen.path)["bias"])
    for step in (3, 5):
        assert resume(stopped_at(document, step))["weights_sha256"] == result.weights_sha256


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("def on_epoch_end(self, run): pass", "never calls on_epoch_end"),
        (
            "def on_start(self, run): self.sums = [torch.zeros(())]\n"
            "def on_step(self, run): self.sums[0].add_(1)",
            "has forgotten sums",
        ),
        ("def on_start(self, run): self.teacher = torch.nn.Linear(1, 1)", "has forgotten teacher"),
        (
            "def __init__(self):\n"
            "    import collections, numpy\n"
            "    self.a, self.b, self.c = [], set(), numpy.ones(1)\n"
            "    self.d = collections.deque([0], 1)\n"
            "def on_step(self, run): self.a += [1]; self.b.add(1); self.c += 1; self.d += [1]",
            "has forgotten a, b, c, d,",
        ),
        (
            "def on_start(self, run): self.first = run.model[1].weight.norm().item()",
            "has forgotten first",
        ),
        (
            "def on_start(self, run): self.shadow = {run.model[1]: run.model[1].weight.clone()}",
            "has forgotten shadow",
        ),
        (
            "import enum; Phase = enum.Enum('Phase', 'warm cool')\n"
            "def __init__(self): self.phase = self.Phase.warm\n"
            "def on_step(self, run): self.phase = self.Phase.cool",
            "has forgotten phase",
        ),
        ("count = 0\ndef on_step(self, run): self.count += 1", "has forgotten count"),
        (
            "def on_start(self, run): self.count = 0\n"
            "def on_step(self, run): self.count += 1\n"
            "def state_dict(self): return {'count': self.count}\n"
            "def load_state_dict(self, state): self.count = state['count']",
            "changed the state that was just restored",
        ),
    ],
)
def test_what_would_go_wrong_in_silence_gets_a_warning(here, body, words):
    assert words in " ".join(resume(stopped_at(inline(here, body), 3))["notes"])


def test_the_report_shows_text_as_text_and_pictures(here):
    result = run(experiment(callbacks=[callback("Sampler")], train={"epochs": 9}))
    (result.path / "logged" / "00000001-secret.txt").symlink_to(TESTS / "toys.py")
    cli("report", "last", "-o", "page.html")
    page = (here / "page.html").read_text()
    assert "&lt;b&gt;keys" in page and "<script>" not in page and "secret" not in page
    assert "&lt;script&gt;[&#39;train_loss&#39;]" in page
    shown = re.findall(r'base64,([^"]+)" alt="samples/noise at step (\d+)"', page)
    assert (len(shown), shown[0][1], shown[-1][1]) == (6, "4", "36")
    stored = Image.open(result.path / "logged" / "00000036-samples%2Fnoise.png")
    assert Image.open(io.BytesIO(base64.b64decode(shown[-1][0]))).tobytes() == stored.tobytes()
    assert "has 6 more" in page


def test_logged_pictures_keep_their_pixels_and_repeats_are_all_kept(here):
    body = (
        "def on_step(self, run):\n"
        "    if run.step == 8: run.log_images('a', torch.tensor([[[[0, 128, 255]]]]).byte())\n"
        "def on_finish(self, run):\n"
        "    run.log_images('a', torch.tensor([0, 0.5, 1]).view(1, 1, 1, 3))\n"
        "    run.log_images('a', [torch.tensor([-1.0, 0, 1]).view(1, 1, 3)])"
    )
    files = sorted(run(inline(here, body)).path.glob("logged/*"))
    assert [Image.open(file).tobytes() for file in files] == [bytes([0, 128, 255])] * 3


def test_tensorboard_gets_the_texts_and_pictures():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = run(experiment(callbacks=[callback("Sampler")], trackers=["tensorboard"]))
    events = EventAccumulator(str(result.path / "tensorboard")).Reload()
    assert [image.step for image in events.Images("samples/noise")] == [4, 8]
    assert [text.step for text in events.Tensors("<b>keys</b>/text_summary")] == [4, 8]
    assert len(events.Scalars("draw")) == 8


@pytest.mark.slow
def test_stacked_seeds_stop_and_fail_each_on_their_own(here):
    body = (
        "reads_only = True\n"
        "def on_step(self, run):\n"
        "    draw = torch.rand(())\n"
        "    if run.step == 5 and draw < 0.3: run.stop('luck')\n"
        "    if run.step == 5 and draw > 0.7: raise ValueError('bad luck')"
    )
    path = write(here, inline(here, body, train={"precision": "fp64", "validation": 0.1}))
    sweep = cli_json("sweep", path, "--seeds", 12)
    assert {trial["engine"] for trial in sweep["trials"]} == {"stacked"}
    ends = set()
    for trial in sweep["trials"]:
        folder = runs_dir() / sweep["id"] / trial["id"]
        record = resume(folder)
        ends.add((trial["status"], record["steps"]))
        stop = [callback("Stops", step=record["steps"])]
        alone = run(folder / "experiment.toml", callbacks=stop, **{"train.engine": "eager"})
        torch.testing.assert_close(weights(folder), weights(alone.path))
    assert ends == {("finished", 5), ("finished", 6), ("failed", 6)}


def test_bench_runs_them(tmp_path):
    path = write(tmp_path, experiment(callbacks=[callback("Averaged"), callback("Sampler")]))
    (cell,) = cli_json("bench", path, "--contenders", "device.name=cpu", "--repeats", 2)["cells"]
    assert (cell["engine"], len(cell["samples"])) == ("eager", 2)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")
def test_under_two_ranks_one_logs_and_either_can_fail_or_stop_both(tmp_path, monkeypatch):
    callbacks = [
        callback("Sampler"),
        callback("Raises", method="on_step", step=3),
        callback("Stops", step=6, rank="1"),
    ]
    document = experiment(callbacks=callbacks, train={"precision": "fp64"})
    monkeypatch.setenv("RAISE", "1")
    _, errors = two_ranks("exp", write(tmp_path, document), status=1)
    assert "a typo" in errors and "a typo" in cli_json("show", "last")["error"]
    monkeypatch.delenv("RAISE")
    assert "from step 3" in two_ranks("resume", "last")[1]
    (folder,) = runs_dir().glob("*")
    alone = run(document, callbacks=[callback("Sampler"), callback("Stops", step=6)])
    torch.testing.assert_close(weights(folder), weights(alone.path))
    assert logged(folder) == logged(alone.path)
    assert [line["step"] for line in history(folder)] == [1, 2, 3, 4, 5, 6, 6]
