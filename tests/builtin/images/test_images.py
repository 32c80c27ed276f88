import os
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import gpurun
from gpurun_builtin.images import pictures


def save(path, image, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **settings)
    return path


def fill(root, count=5, classes=("cat", "dog"), size=(8, 6)):
    """Red tells the class, and green the number."""
    for label, name in enumerate(classes):
        for number in range(count):
            save(root / name / f"{number:03}.png", Image.new("RGB", size, (label, number, 9)))
    return root


def stacked(dataset):
    inputs, targets = zip(*dataset.__getitems__(range(len(dataset))), strict=True)
    return torch.stack(inputs), torch.stack(targets)


def test_a_flat_folder_is_split_by_class_and_seed(build, tmp_path):
    root = fill(tmp_path / "pets", 20)
    for stray in ("cat/Thumbs.db", "cat/._000.png", "notes.txt", ".git/x.png", "empty/a.txt"):
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_text("not an image")
    data, again, other = (build("image-folder", path=root, seed=seed) for seed in (0, 0, 1))
    assert data.classes == ["cat", "dog"] and data.train[0].shape == (32, 3, 6, 8)
    assert data.test[1].tolist() == data.test[0][:, 0, 0, 0].tolist() == [0] * 4 + [1] * 4
    assert len(torch.cat([data.train[0], data.test[0]]).unique(dim=0)) == 40
    assert torch.equal(data.test[0], again.test[0]) and not torch.equal(data.test[0], other.test[0])
    assert data.fingerprint == again.fingerprint != other.fingerprint


def test_split_folders(build, tmp_path):
    fill(tmp_path / "set/Train", 3)
    fill(tmp_path / "set/val", 2)
    fill(tmp_path / "set/test", 1, classes=["DOG"])
    data = build("image-folder", path=tmp_path / "set", seed=None)  # The seed must not be needed.
    assert [len(split[0]) for split in (data.train, data.validation)] == [6, 4]
    assert data.test[1].tolist() == [1]
    fill(tmp_path / "set/test", 1, classes=["dogs"])
    with pytest.raises(gpurun.InputError, match="Did you mean 'dog'"):
        build("image-folder", path=tmp_path / "set")


def test_train_may_be_a_class(build, tmp_path):
    root = fill(tmp_path / "set", classes=["car", "train"])
    assert build("image-folder", path=root).classes == ["car", "train"]


def test_modes_sizes_and_rotation(build, read, tmp_path):
    palette = Image.new("P", (7, 7), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    sideways = Image.new("RGB", (40, 20))
    sideways.paste((255, 0, 0), (0, 0, 20, 20))
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view: the left half becomes the top.
    root = tmp_path / "set"
    save(root / "a/1.PNG", Image.new("L", (3, 9), 77))
    save(root / "a/2.gif", palette)
    save(root / "a/3.png", Image.new("RGBA", (5, 5), (9, 9, 9, 0)))
    save(root / "a/4.png", Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)))
    save(root / "a/5.tif", Image.new("CMYK", (4, 4), (0, 255, 255, 0)))
    save(root / "b/deeper/6.JPEG", sideways, exif=exif, quality=100)
    data = build("image-folder", path=root, test_fraction=0, size=[10, 4])
    pixels = data.train[0]
    expected = [[77] * 3, [10, 20, 30], [255] * 3, [100] * 3, [255, 0, 0]]
    assert pixels.shape == (6, 3, 10, 4) and pixels[:5, :, 0, 0].tolist() == expected
    assert pixels[5, 0, 0].min() > 240 and pixels[5, 0, -1].max() < 15
    assert torch.equal(read("image-folder", data, root).inputs, pixels)


@pytest.mark.parametrize("max_memory_mb", [0, 100])
@pytest.mark.parametrize("keep_bytes", [0, 50])
def test_a_broken_image_is_named_before_training(build, tmp_path, max_memory_mb, keep_bytes):
    broken = fill(tmp_path / "set") / "dog/003.png"
    broken.write_bytes(broken.read_bytes()[:keep_bytes])
    with pytest.raises(gpurun.InputError, match=r"003\.png is not a readable image"):
        build("image-folder", path=tmp_path / "set", max_memory_mb=max_memory_mb)


def test_wrong_folders_and_huge_images(build, tmp_path, monkeypatch):
    root = fill(tmp_path / "set")
    with pytest.raises(gpurun.InputError, match="can't be listed"):
        build("image-folder", path=root / "bird")
    with pytest.raises(gpurun.InputError, match="at least two folders"):
        build("image-folder", path=root / "cat")
    monkeypatch.setattr(pictures, "MAX_PIXELS", 40)
    with pytest.raises(gpurun.InputError, match="limit of 40 pixels"):
        build("image-folder", path=root)


def test_the_cache_spares_decoding_and_notices_changes(build, tmp_path, monkeypatch):
    options = {"path": tmp_path / "set", "test_fraction": 0}
    changed = save(fill(tmp_path / "set") / "cat/0.bmp", Image.new("RGB", (8, 6), (1, 2, 3)))
    first = build("image-folder", **options)
    with monkeypatch.context() as patch:
        patch.delattr(pictures, "convert")
        assert torch.equal(build("image-folder", **options).train[0], first.train[0])

    before = changed.stat()
    save(changed, Image.new("RGB", (8, 6), (4, 5, 6)))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = build("image-folder", **options)
    assert second.train[0][0, :, 0, 0].tolist() == [4, 5, 6]
    assert second.fingerprint != first.fingerprint

    [entry] = (tmp_path / "data/image-cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:200])
    assert torch.equal(build("image-folder", **options).train[0], second.train[0])
    unwritable = build("image-folder", data_dir=changed, **options)
    assert torch.equal(unwritable.train[0], second.train[0])


def test_a_streamed_copy_has_the_same_rows_and_fingerprint(build, tmp_path):
    held = build("image-folder", path=fill(tmp_path / "set"))
    copy = shutil.copytree(tmp_path / "set", tmp_path / "copy", copy_function=shutil.copy)
    streamed = build("image-folder", path=copy, max_memory_mb=0)
    inputs, targets = stacked(streamed.train)
    assert torch.equal(inputs, held.train[0])
    assert torch.equal(targets, held.train[1]) and torch.equal(streamed.train.targets, targets)
    assert (streamed.fingerprint, streamed.state) == (held.fingerprint, held.state)


def test_streaming_keeps_no_pixels(build, tmp_path):
    root = fill(tmp_path / "set", 100)
    build("image-folder", path=root)  # Imports are not what is measured.
    tracemalloc.start()
    try:
        data = build("image-folder", path=root, size=128, max_memory_mb=1)
        data.train.__getitems__(range(100))
        # pathlib interns each name, and now and then Python's whole table of those is copied.
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*pathlib*")])
        assert sum(trace.size for trace in kept.traces) < 200 * 3 * 128 * 128 / 10
    finally:
        tracemalloc.stop()


def test_torchvision_by_name(build, tmp_path, idx_bytes):
    images = np.random.default_rng(0).integers(0, 256, (10, 28, 28), np.uint8)
    raw = tmp_path / "data/KMNIST/raw"
    raw.mkdir(parents=True)
    for prefix, count in (("train", 10), ("t10k", 3)):
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(idx_bytes(images[:count]))
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(idx_bytes(range(count)))
    data = build("torchvision", source="k-mnist")
    assert np.array_equal(data.train[0][:, 0], images) and data.test[1].tolist() == [0, 1, 2]
    assert data.classes[:2] == ["o", "ki"]


def test_torchvision_set_of_files_is_split_and_streamed(build, tmp_path):
    fill(tmp_path / "root/eurosat/2750", classes=["Forest", "River"])
    data = build("torchvision", source="EuroSAT", root=tmp_path / "root", max_memory_mb=0)
    inputs, targets = stacked(data.test)
    assert inputs[:, 0, 0, 0].tolist() == targets.tolist() == [0, 1]
    assert data.classes == ["Forest", "River"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source": "CIFAR1"}, "Did you mean 'CIFAR10'"),
        ({"source": "cifar-10"}, "GPURUN_OFFLINE"),
        ({"source": "EMNIST"}, r"dataset\.arguments.*split"),
        ({"source": "SVHN", "arguments": {"download": True}}, "can't set download"),
    ],
)
def test_torchvision_errors(build, options, cause):
    with pytest.raises(gpurun.InputError, match=cause):
        build("torchvision", **options)


def test_torchvision_download_failure(build, monkeypatch, capsys):
    def fail(self):
        print("Trying")
        raise OSError("no route")

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", fail)
    with pytest.raises(gpurun.RunError, match="no route"):
        build("torchvision", source="CIFAR10", offline=False)
    assert capsys.readouterr().out == ""


def test_a_torchvision_set_of_small_images_is_enlarged_by_the_batch(build, tmp_path):
    fill(tmp_path / "root/eurosat/2750", classes=["Forest", "River"])
    data = build("torchvision", source="EuroSAT", root=tmp_path / "root", size=32, fit="crop")
    assert data.train[0].shape[1:] == (3, 6, 8) and data.resize.size == (32, 32)
