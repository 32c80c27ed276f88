import pytest
import torch
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as vision

import gpurun
from gpurun.config.settings import Preprocess
from gpurun.data import augmentation
from support import assert_resumes_exactly, built, experiment, run, toy

EVERYTHING = {"flip": True, "crop": 1, "resized_crop": 0.5, "color_jitter": 0.3}


def test_flip_and_crop_match_slicing_one_image_at_a_time():
    images = torch.randint(256, (4, 3, 5, 7), dtype=torch.uint8)
    draws = torch.tensor([[0, 0, 0], [4, 1, 1], [2, 2, 1], [1, 4, 0]])
    for image, found, (top, left, mirrored) in zip(
        images, augmentation.shifted(images, draws, 2), draws, strict=True
    ):
        wanted = F.pad(image, (2, 2, 2, 2))[:, top : top + 5, left : left + 7]
        assert torch.equal(found, wanted.flip(2) if mirrored else wanted)


def test_a_zoom_is_torchvisions_resized_crop():
    images = torch.rand(3, 3, 20, 40, generator=torch.Generator().manual_seed(0)).double()
    boxes = [(0, 0, 20, 40), (2, 8, 10, 25), (5, 20, 15, 20)]
    shares = torch.tensor(boxes).double() / torch.tensor([20, 40, 20, 40])
    zoomed = augmentation.zoomed(images, *shares.unbind(1))
    for image, found, box in zip(images, zoomed, boxes, strict=True):
        wanted = vision.resized_crop(image, *box, [20, 40], antialias=False)
        # At the box's edge, torchvision no longer has the pixels beyond it.
        torch.testing.assert_close(found[:, 1:-1, 1:-1], wanted[:, 1:-1, 1:-1])
    assert augmentation.zoomed(torch.ones_like(images), *shares.unbind(1)).min() > 1 - 1e-12


def test_boxes_lie_within_the_image_and_span_the_areas():
    fractions = torch.rand(5000, 4, generator=torch.Generator().manual_seed(0)).double()
    top, left, height, width = augmentation.boxes(fractions, 0.3)
    assert min(top.min(), left.min()) >= 0 and max((top + height).max(), (left + width).max()) <= 1
    quartiles = (height * width).quantile(torch.tensor([0, 0.25, 0.5, 1]).double())
    assert quartiles.tolist() == pytest.approx([0.3, 0.475, 0.65, 1], abs=0.015)
    assert [(width / height).min(), (width / height).max()] == pytest.approx([3 / 4, 4 / 3], 0.01)


@pytest.mark.parametrize("channels", [1, 3])
def test_jitter_is_torchvisions(channels):
    images = torch.rand(3, channels, 6, 5, generator=torch.Generator().manual_seed(0)).double()
    factors = torch.tensor([[1, 1, 1], [1.4, 0.6, 1.3], [0.7, 1.5, 0.2]]).double()
    jittered = augmentation.jittered(images * 255, factors, 255) / 255
    for image, found, (b, c, s) in zip(images, jittered, factors.tolist(), strict=True):
        contrasted = vision.adjust_contrast(vision.adjust_brightness(image, b), c)
        torch.testing.assert_close(found, vision.adjust_saturation(contrasted, s))


def test_the_new_draws_leave_those_of_flip_and_crop_alone():
    wanted = Preprocess(flip=True, crop=1), Preprocess(**EVERYTHING)
    old, new = (augmentation.draw(9, each, torch.Generator().manual_seed(0)) for each in wanted)
    assert torch.equal(old, new[:, :3])


@pytest.mark.parametrize("key", ["resized_crop", "color_jitter"])
def test_each_changes_the_batches_and_keeps_their_scale(key):
    def first_batch(**preprocess):
        with built(experiment(dataset=toy("pictures"), preprocess=preprocess)) as training:
            return training.batch_source.batches(0)[0].data[0]

    plain, changed = first_batch(), first_batch(**{key: 0.5})
    assert changed.shape == plain.shape and 0 <= changed.min() <= changed.max() <= 1 + 1e-6
    assert (changed != plain).flatten(1).any(1).all()
    assert abs(changed.mean() - plain.mean()) < 0.1


def test_an_augmented_run_resumes_exactly():
    document = experiment(model="cnn", dataset=toy("pictures"), preprocess=EVERYTHING)
    assert_resumes_exactly(document, steps=[1, 4])


def test_jitter_refuses_normalized_pixels(here):
    (here / "own.py").write_text(
        "import torch\ndef data():\n    return torch.randn(8, 3, 4, 4), torch.arange(8) % 2\n"
    )
    with pytest.raises(
        gpurun.InputError, match=r"color_jitter.*from 0 to 1.*preprocess\.normalize"
    ):
        run(experiment(dataset="own.py:data", preprocess={"color_jitter": 0.1}))
