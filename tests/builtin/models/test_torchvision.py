import numpy as np
import pytest
import torch
from torchvision import models

import gpurun


@pytest.fixture
def weights_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("GPURUN_OFFLINE", "1")
    name = models.get_model_weights("shufflenet_v2_x0_5").DEFAULT.url.rpartition("/")[2]
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    return tmp_path / "hub/checkpoints" / name


@pytest.mark.parametrize(
    "architecture", ["resnet18", "MobileNet_V3_Small", "squeezenet1_1", "googlenet", "densenet121"]
)
def test_families_fit_one_channel_and_ten_classes(build, architecture):
    model = build("torchvision", (1, 28, 28), architecture=architecture)
    assert model(torch.rand(2, 1, 28, 28)).shape == (2, 10)


@pytest.mark.parametrize(
    "architecture", ["alexnet", "vgg11", "convnext_tiny", "swin_t", "vit_b_16"]
)
def test_large_families_fit_small_oblong_images(build, architecture):
    # Shapes need no values, and drawing this many weights takes seconds.
    with torch.device("meta"):
        model = build("torchvision", (1, 20, 28), architecture=architecture)
        assert model(torch.rand(2, 1, 20, 28)).shape == (2, 10)


def test_squeezenet_can_give_a_negative_logit(build):
    model = build("torchvision", (3, 32, 32), 1, architecture="squeezenet1_1")
    torch.nn.init.constant_(model.classifier[1].bias, -100)
    assert model(torch.rand(1, 3, 32, 32)) < 0


def test_pretrained_weights_see_grey_as_its_colour_copy(build, weights_file):
    original = models.shufflenet_v2_x0_5().eval()
    torch.save(original.state_dict(), weights_file)
    model = build("torchvision", (1, 32, 32), architecture="shufflenet_v2_x0_5", pretrained=True)
    grey = torch.rand(2, 1, 32, 32)
    torch.testing.assert_close(model.eval().conv1(grey), original.conv1(grey.repeat(1, 3, 1, 1)))
    assert torch.equal(model.conv5[0].weight, original.conv5[0].weight)
    assert model.fc.out_features == 10


def test_training_changes_only_the_head_of_a_frozen_model(weights_file, tmp_path):
    original = models.shufflenet_v2_x0_5().state_dict()
    torch.save(original, weights_file)
    images = np.random.default_rng(0).integers(0, 256, (20, 16, 16, 3), np.uint8)
    np.savez(tmp_path / "a.npz", x=images, y=np.arange(20) % 2)
    model = {"architecture": "shufflenet_v2_x0_5", "pretrained": True, "freeze": True}
    experiment = {
        "model": {"name": "torchvision", **model},
        "dataset": {"name": "npz", "path": str(tmp_path / "a.npz")},
        "device": {"name": "cpu", "threads": 1},
    }
    states = [
        gpurun.load(gpurun.run(experiment | train, runs_dir=tmp_path, quiet=True)).state_dict()
        for train in ({}, {"train": {"epochs": 1, "batch_size": 8}})
    ]
    changed = {key for key in original if not torch.equal(states[0][key], states[1][key])}
    assert changed == {"fc.weight", "fc.bias"}
    assert all(torch.equal(states[1][key], original[key]) for key in original.keys() - changed)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((3, 8, 8), {"architecture": "resnet81"}, "Did you mean 'resnet18'"),
        ((784,), {}, "takes .* images"),
        ((3, 8, 8), {"pretrained": True}, r"GPURUN_OFFLINE.*checkpoints.resnet18"),
    ],
)
def test_errors(build, weights_file, shape, options, cause):
    with pytest.raises(gpurun.InputError, match=cause):
        build("torchvision", shape, **options)


def test_a_damaged_weights_file_is_named(build, weights_file):
    weights_file.write_bytes(b"PK cut short")
    with pytest.raises(gpurun.InputError, match=f"{weights_file.name}.*Delete"):
        build("torchvision", (3, 8, 8), architecture="shufflenet_v2_x0_5", pretrained=True)
