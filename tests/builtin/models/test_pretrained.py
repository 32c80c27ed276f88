"""`timm` and `torchvision` from weights in their caches, here random ones."""

import json
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision import models
from torchvision.transforms.functional import to_tensor

import gpurun
from gpurun_builtin.images import pictures
from gpurun_builtin.models import torchvision as torchvision_model
from support import (
    assert_same_run,
    built,
    cli,
    cli_json,
    finish,
    resume,
    run,
    spawn,
    stopped_at,
    weights,
    write,
)

TIMM = {"name": "timm", "architecture": "test_resnet.r160_in1k", "pretrained": True}
TORCHVISION = {"name": "torchvision", "architecture": "shufflenet_v2_x0_5", "pretrained": True}
SIZES = [(90, 61), (61, 90), (300, 211), (224, 224), (333, 500), (160, 160)]


def photo(size, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture
def cache(here, monkeypatch):
    """Puts a model's weights where its library would have downloaded them."""
    for name in ("TORCH_HOME", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(here / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(here / "cache"))
    for number, size in enumerate(SIZES):
        (folder := here / "pics" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        photo(size, number).save(folder / f"{number}.png")

    def cache(model):
        name = model["architecture"]
        torch.manual_seed(0)
        if model["name"] == "timm":
            original = timm.create_model(name)
            repository = here / "cache" / f"models--timm--{name}"
            (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
            (repository / "refs").mkdir()
            (repository / "refs/main").write_text(snapshot.name)
            save_file(original.state_dict(), snapshot / "model.safetensors")
            config = timm.data.resolve_data_config(model=original)
            return original, timm.data.create_transform(**config)
        default, original = models.get_model_weights(name).DEFAULT, models.get_model(name)
        (folder := here / "cache/hub/checkpoints").mkdir(parents=True, exist_ok=True)
        torch.save(original.state_dict(), folder / default.url.rpartition("/")[2])
        return original, default.transforms()

    return cache


def on_pictures(model, **changes):
    dataset = {"name": "image-folder", "path": "pics", "test_fraction": 0}
    train = {"epochs": 2, "batch_size": 3}
    return {"model": model, "dataset": dataset, "device": "cpu", "train": train, **changes}


def files(here):
    return sorted((here / "pics").glob("*/*.png"))


def first_rows(document):
    with built(document) as training:
        return training.batch_source.sample(6)[0], " ".join(training.inbox.texts("note"))


@pytest.mark.slow
@pytest.mark.parametrize("model", [TIMM, TORCHVISION])
def test_a_finished_run_prepares_images_as_the_library_does_without_its_weights(cache, here, model):
    original, transform = cache(model)
    wanted = torch.stack([transform(Image.open(file)) for file in files(here)])
    document = on_pictures(model | {"freeze": True})
    torch.testing.assert_close(first_rows(document)[0], wanted)
    whole, stopped = run(document), stopped_at(document, 1)
    before, after = original.state_dict(), weights(whole.path)
    assert {key for key in before if not before[key].equal(after[key])} == {"fc.weight", "fc.bias"}
    shutil.rmtree(here / "cache")

    assert_same_run(resume(stopped), whole)
    original.fc = torch.nn.Linear(original.fc.in_features, 2)
    original.load_state_dict(weights(whole.path))
    logits = original.eval()(wanted)
    answers = [each["probabilities"]["b"] for each in cli_json("predict", whole.id, "pics")]
    torch.testing.assert_close(torch.tensor(answers), logits.softmax(1)[:, 1])

    loaded, seen = gpurun.load(whole), []
    loaded.conv1.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    loaded(to_tensor(Image.open(files(here)[1]))[None])
    # Pillow rounds to whole levels after each direction.
    torch.testing.assert_close(seen[0][0], wanted[1], atol=1.5 / 255 / 0.22, rtol=0)

    assert "keep the centre" in cli("export", whole.id, "-o", "net.pt2").stdout
    transform = transform if model is TORCHVISION else transform.transforms[-1]
    mean, std = (torch.as_tensor(each).view(3, 1, 1) for each in (transform.mean, transform.std))
    torch.testing.assert_close(torch.export.load("net.pt2").module()(wanted * std + mean), logits)


def test_every_torchvision_classifiers_preparation_is_its_weights_own():
    for name in models.list_models(module=models):
        options = torchvision_model.TorchvisionOptions(architecture=name, pretrained=True)
        asked = torchvision_model.defaults(options)
        image, scale = photo((97, 130)), asked["preprocess"]["normalize"]
        pixels = torch.from_numpy(pictures.convert(image, gpurun.Resize(**asked["dataset"])))
        mean, std = (torch.tensor(scale[key]).view(3, 1, 1) for key in ("mean", "std"))
        wanted = models.get_model_weights(name).DEFAULT.transforms()(image)
        torch.testing.assert_close((pixels / 255 - mean) / std, wanted, msg=name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The default weight init", "ignore:auxiliary heads")
def test_googlenet_is_the_same_net_without_its_file(cache, here):
    cache(model := TORCHVISION | {"architecture": "googlenet"})
    document = on_pictures(model, train={"epochs": 0})
    with built(document) as training:
        images = training.batch_source.sample()[0]
        wanted = training.learner.model.eval()(images)
    result = run(document)
    shutil.rmtree(here / "cache")
    torch.testing.assert_close(gpurun.load(result, preprocess=False)(images), wanted)


def test_small_grey_arrays_are_enlarged_on_the_way(cache, here):
    _, transform = cache(TIMM)
    digits = np.stack([np.array(photo((28, 28), seed).convert("L")) for seed in range(6)])
    np.savez("digits.npz", x=digits, y=np.arange(6) % 2)
    dataset = {"name": "npz", "path": "digits.npz", "test_fraction": 0}
    document = on_pictures(TIMM | {"freeze": True}, dataset=dataset)
    wanted = torch.stack([transform(Image.fromarray(each).convert("RGB")) for each in digits])
    torch.testing.assert_close(first_rows(document)[0], wanted, atol=2 / 255 / 0.22, rtol=0)
    assert cli_json("export", run(document).id, "-o", "net.pt2")["largest_difference"] < 1e-5
    kept_small, _ = first_rows(document | {"preprocess": {"resize": False}})
    assert kept_small.shape == (6, 1, 28, 28)


def test_the_file_has_the_last_word(cache):
    cache(TIMM)
    document = on_pictures(TIMM, preprocess={"normalize": False})
    document["dataset"] |= {"size": 32, "fit": "stretch", "crop_fraction": False}
    rows, _ = first_rows(document)
    wanted = photo(SIZES[0]).resize((32, 32), Image.Resampling.BILINEAR)
    torch.testing.assert_close(rows[0], to_tensor(wanted))


def test_an_own_dataset_only_gets_a_note(cache, here):
    cache(TIMM)
    (here / "own.py").write_text(
        "import torch\ndef data():\n    return torch.ones(6, 3, 32, 32), torch.arange(6) % 2\n"
    )
    rows, notes = first_rows(on_pictures(TIMM, dataset="own.py:data"))
    assert torch.equal(rows, torch.ones(6, 3, 32, 32))
    assert "left as they are" in notes and "preprocess.normalize = {mean = [" in notes


def test_a_run_from_before_keeps_its_preparation(cache, here):
    cache(TORCHVISION)
    plain = {"size": False, "fit": False, "crop_fraction": False, "interpolation": False}
    document = on_pictures(TORCHVISION, preprocess={"normalize": False, "resize": False})
    document["dataset"] |= plain | {"channels": False}
    whole, stopped = run(document), stopped_at(document, 1)
    for folder in (whole.path, stopped):
        file, data = folder / "experiment.toml", json.loads((folder / "data.json").read_text())
        file.write_text(file.read_text().replace("normalize = false\nresize = false\n", ""))
        del data["state"]["resize"]
        (folder / "data.json").write_text(json.dumps(data))
    assert_same_run(resume(stopped), whole)
    rows, _ = first_rows(on_pictures(TORCHVISION, start_from=whole.id))
    stretched = photo(SIZES[0]).resize((64, 64), Image.Resampling.BILINEAR)
    torch.testing.assert_close(rows[0], to_tensor(stretched))


def test_start_from_takes_the_runs_preparation_and_no_download(cache, here):
    cache(TIMM)
    document = on_pictures(TIMM)
    document["dataset"]["size"] = 48
    first, (wanted, _) = run(document), first_rows(document)
    shutil.rmtree(here / "cache")
    assert torch.equal(first_rows(on_pictures(TIMM, start_from=first.id))[0], wanted)


@pytest.mark.parametrize(
    "model", [TIMM, TORCHVISION, TIMM | {"architecture": "test_vit.r160_in1k"}]
)
def test_two_stages_end_as_without_kept_features(cache, model):
    cache(model)
    document = on_pictures(model | {"freeze": True}, callbacks=["unfreeze"], optimizer="sgd")
    document["dataset"] |= {"size": 32, "max_memory_mb": 0}
    kept, plain = (
        run(document, **{"train.cache": cache, "train.precision": "fp64"})
        for cache in ("auto", False)
    )
    assert "body runs once" in " ".join(kept.record["notes"])
    torch.testing.assert_close(weights(kept.path), weights(plain.path), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("optimizer", [{}, "adamw", "torch.optim:NAdam"])
def test_the_whole_model_trains_slowly_with_any_optimizer(cache, optimizer):
    cache(TIMM)
    with built(on_pictures(TIMM, optimizer=optimizer)) as training:
        assert training.experiment.optimizer.arguments["lr"] == 1e-4


def test_unfreezing_at_the_heads_rate_is_warned_of(cache):
    cache(TIMM)
    document = on_pictures(TIMM | {"freeze": True}, callbacks=["unfreeze"])
    assert "optimizers.fc.lr = 0.001" in " ".join(run(document).record["notes"])
    advised = run(document, **{"optimizer.lr": 5e-5, "optimizers.fc.lr": 1e-3})
    assert "wipe out" not in " ".join(advised.record["notes"])


@pytest.mark.slow
def test_a_sweep_may_vary_what_prepares_the_images(cache, here):
    cache(TIMM)
    file = write(here, on_pictures(TIMM, train={"epochs": 1, "validation": 0.34}))
    record = cli_json("sweep", file, "--vary", "model.pretrained=true,false", "--seeds", "2")
    assert len({trial["fingerprint"] for trial in record["trials"]}) == 2
    assert "data changed" not in record["verdict"]


def test_an_image_smaller_than_a_patch_is_not_blamed_on_flat_rows(cache):
    document = on_pictures({"name": "timm", "architecture": "test_vit"})
    with pytest.raises(gpurun.InputError, match=r"first batch of \(3, 3, 8, 8\)"):
        run(document, **{"dataset.size": 8})


def test_augmentation_keeps_no_features(cache):
    cache(TIMM)
    _, notes = first_rows(on_pictures(TIMM | {"freeze": True}, preprocess={"color_jitter": 0.1}))
    assert "every step, since the images are augmented" in notes


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        ("resnet81", "Did you mean 'resnet18'"),
        ("resnet18.a1_in2k", "Did you mean 'resnet18.a1_in1k'"),
        ("timm/resnet18.a1_in1k", r"GPURUN_OFFLINE.*hf download timm/resnet18\.a1_in1k"),
    ],
)
def test_errors(cache, architecture, cause):
    with pytest.raises(gpurun.InputError, match=cause):
        run(on_pictures(TIMM | {"architecture": architecture}))


@pytest.mark.slow
@pytest.mark.cold
def test_a_failed_download_says_what_to_fetch(cache, here, monkeypatch):
    monkeypatch.delenv("GPURUN_OFFLINE")
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as empty_hub:
        threading.Thread(target=empty_hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{empty_hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(here / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        _, errors = finish(spawn("exp", write(here, on_pictures(TIMM))), status=1)
        empty_hub.shutdown()
    assert "hf download timm/test_resnet.r160_in1k" in " ".join(errors.split())


def test_a_damaged_file_is_named(cache, here):
    cache(TIMM)
    next((here / "cache").rglob("model.safetensors")).write_bytes(b"cut short")
    with pytest.raises(gpurun.InputError, match=r"cannot be loaded.*--force-download"):
        run(on_pictures(TIMM))
