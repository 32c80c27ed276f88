"""Pictures as people save them give what their 8-bit twins give, or an error that says why."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, features

import gpurun
from support import cli, run

RANDOM = np.random.default_rng(0)
GREYS = {
    f"{kind}/{number}": RANDOM.integers(0, 220, (8, 8)).astype(np.uint8)
    for kind in "ab"
    for number in range(5)
}


def save(path, pixels, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **settings)
    return path


def folder(root, suffix=".png", change=lambda grey: grey, **settings):
    for name, grey in GREYS.items():
        save(root / f"{name}{suffix}", change(grey), **settings)
    return root


def save_png_of_48_bits(path, pixels):
    def chunk(content):
        size, checksum = len(content) - 4, zlib.crc32(content)
        return struct.pack(">I", size) + content + struct.pack(">I", checksum)

    height, width, _ = pixels.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0)
    chunks = map(chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.fixture
def images(build):
    return lambda path, **options: build(
        "image-folder", path=path, **{"test_fraction": 0} | options
    )


TWIN = torch.from_numpy(np.stack(list(GREYS.values()))[:, None])


@pytest.mark.parametrize(
    ("suffix", "change"),
    [
        (".png", lambda grey: grey.astype(np.uint16)),
        (".png", lambda grey: grey.astype(np.uint16) * 4),
        (".tif", lambda grey: grey.astype(np.uint16) * 257),
        (".tif", lambda grey: grey.astype(np.uint16) + 29_952),
        (".tif", lambda grey: grey.astype(np.int32) * 2**16),
        (".tif", lambda grey: grey.astype(np.int32) - 1024),
        (".tif", lambda grey: grey.astype(np.float32) / 255),
    ],
)
def test_deep_images_keep_their_contrast(images, read, tmp_path, suffix, change):
    root = folder(tmp_path / "set", suffix, change)
    data = images(root)
    assert torch.equal(data.train[0], TWIN)
    streamed = images(root, max_memory_mb=0)
    assert torch.equal(streamed.train[3][0], TWIN[3]) and streamed.state == data.state
    # A dim image stays dim, since the scale is training's.
    dim = save(tmp_path / f"dim{suffix}", change(GREYS["a/0"] // 4))
    assert torch.equal(read("image-folder", data, dim).inputs[0], TWIN[0] // 4)


def test_deep_colour_keeps_its_contrast(images, tmp_path):
    for name, grey in GREYS.items():
        colour = np.dstack([grey, grey.T, grey[::-1]])
        save(tmp_path / f"plain/{name}.png", colour)
        save_png_of_48_bits(tmp_path / f"deep/{name}.png", colour.astype(np.uint16) * 4)
    assert torch.equal(images(tmp_path / "deep").train[0], images(tmp_path / "plain").train[0])


def test_colour_planes_that_pillow_would_garble_are_refused(images, read, tmp_path):
    path = save(tmp_path / "planes.tif", np.zeros((8, 8, 3), np.uint8))
    interleaved, in_planes = (struct.pack("<HHIH", 284, 3, 1, value) for value in (1, 2))
    content = path.read_bytes().replace(interleaved, in_planes)
    path.write_bytes(content.replace(struct.pack("<3H", 8, 8, 8), struct.pack("<3H", 16, 16, 16)))
    with pytest.raises(gpurun.InputError, match="separate planes"):
        read("image-folder", images(folder(tmp_path / "set")), path)


def test_a_hot_pixel_and_nan_do_not_darken_the_rest(images, tmp_path):
    def spoil(grey):
        values = grey.astype(np.float32)
        values[0, :2] = 65_535, np.nan
        return values

    pixels = images(folder(tmp_path / "set", ".tif", spoil)).train[0]
    assert pixels[:, 0, 0, :2].unique(dim=0).tolist() == [[255, 0]]
    assert pixels[:, :, 1:].max() > 100


@pytest.mark.parametrize("fill", [-9999, -3.4e38])
def test_a_patch_of_no_data_does_not_flatten_the_rest(images, tmp_path, fill):
    def spoil(grey):
        values = grey.astype(np.float32) / 255
        values[:3, :3] = fill
        return values

    pixels = images(folder(tmp_path / "set", ".tif", spoil)).train[0]
    assert not pixels[..., :3, :3].any() and torch.equal(pixels[..., 3:], TWIN[..., 3:])


def test_the_scale_is_fitted_on_the_training_images_alone(images, tmp_path):
    root = folder(tmp_path / "set", change=lambda grey: grey.astype(np.uint16))
    before = images(root, test_fraction=0.2)
    held_out = next(
        name for name, grey in GREYS.items() if (before.test[0][0].numpy() == grey).all()
    )
    save(root / f"{held_out}.png", GREYS[held_out].astype(np.uint16) * 2)
    assert images(root).state["range"] != before.state["range"]
    after = images(root, test_fraction=0.2)
    assert torch.equal(after.train[0], before.train[0]) and after.test[0].max() == 255


def test_a_run_that_saw_only_8_bits_scales_a_deep_image_by_itself(images, read, tmp_path):
    deep = save(tmp_path / "deep.png", GREYS["a/0"].astype(np.uint16) * 16)
    assert torch.equal(
        read("image-folder", images(folder(tmp_path / "set")), deep).inputs, TWIN[:1]
    )


def shapes(shade):
    return lambda grey: np.dstack([np.full((8, 8, 3), shade, np.uint8), grey])


def test_shapes_on_a_transparent_ground_stay_visible(images, tmp_path):
    assert torch.equal(
        images(folder(tmp_path / "w", change=shapes(255)), channels=1).train[0], TWIN
    )
    black = images(folder(tmp_path / "b", change=shapes(0)), channels=1)
    assert torch.equal(black.train[0], 255 - TWIN)


def stacks(root):
    for name, grey in GREYS.items():
        save(root / f"{name}.tif", 255 - grey, save_all=True, append_images=[Image.fromarray(grey)])
    return root


def test_a_tiff_of_several_pages_needs_a_choice(images, read, tmp_path):
    root = stacks(tmp_path / "set")
    for options in ({}, {"page": 3}):
        with pytest.raises(gpurun.InputError, match=r"^\S+0\.tif has 2 pages.*dataset\.page"):
            images(root, **options)
    assert torch.equal(images(root, page=1).train[0], 255 - TWIN)
    data = images(root, page=2)
    assert torch.equal(data.train[0], TWIN)
    assert torch.equal(read("image-folder", data, root).inputs, TWIN)
    with pytest.raises(gpurun.InputError, match="has 2 pages"):
        read("image-folder", images(folder(tmp_path / "plain")), root / "a/0.tif")


def test_links_are_followed_once_and_never_upwards(images, read, tmp_path):
    root = folder(tmp_path / "set")
    for kind in "ab":
        (elsewhere := tmp_path / "elsewhere" / kind).mkdir(parents=True)
        for number in (3, 4):
            (root / f"{kind}/{number}.png").rename(elsewhere / f"{number}.png")
        for name, goal in {"more": elsewhere, "same": elsewhere, "up": root, "own": "."}.items():
            (root / kind / name).symlink_to(goal, target_is_directory=True)
        (elsewhere / "back").symlink_to(root / kind, target_is_directory=True)
    data = images(root)
    assert torch.equal(data.train[0], TWIN)
    assert torch.equal(read("image-folder", data, root / "a", root / "b").inputs, TWIN)


def test_what_pillow_reads_is_read_and_the_rest_named(images, read, tmp_path):
    root = folder(tmp_path / "set", ".tga")
    if "avif" in features.get_supported():
        save(root / "b/9.avif", GREYS["a/0"])
    count = len(list(root.glob("*/*")))
    (root / "a/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (root / "a/plot.eps").write_text("%!PS-Adobe-3.0 EPSF-3.0")
    data = images(root, channels=1)
    rows = read("image-folder", data, root)
    assert len(rows.inputs) == count and torch.equal(rows.inputs, data.train[0])
    assert "Ignored 2 files of other types: .eps, .heic." in set(data.notes) & set(rows.notes)


def labelled(tmp_path, cells):
    lines = [f'{name},"{cells[number % len(cells)]}"' for number, name in enumerate(GREYS)]
    (path := tmp_path / "labels.csv").write_text("\n".join(["image,labels", *lines]))
    return {"path": folder(tmp_path / "set"), "labels": path}


def flags_by_image(data):
    pairs = zip(data.train[0].numpy(), data.train[1].tolist(), strict=True)
    by_pixels = {pixels.tobytes(): flags for pixels, flags in pairs}
    return [by_pixels[grey.tobytes()] for grey in GREYS.values()]


@pytest.mark.parametrize(
    "cells",
    [
        ["rust", "scab", "rust scab", "Scab  rust"],
        ["rust", "scab", "rust;scab", "scab; rust"],
        ["['rust']", "['scab']", "['rust', 'scab']", "['rust', 'scab']"],
        ["leaf rust", "scab", "leaf rust|scab", "leaf rust|scab"],
    ],
)
def test_several_labels_in_a_cell(images, tmp_path, cells):
    options = labelled(tmp_path, cells)
    with pytest.raises(gpurun.InputError, match=r'dataset\.task.*"multi-label"'):
        images(**options)
    assert len(images(**options, task="classification").classes) == len(set(cells))
    data = images(**options, task="multi-label")
    assert (data.task, data.target_names[1:]) == ("multi-label", ["scab"])
    assert flags_by_image(data) == ([[1, 0], [0, 1], [1, 1], [1, 1]] * 3)[:10]


@pytest.mark.parametrize(
    "cells",
    [
        ["rust", "scab", "leaf spot", "root rot"],
        ["collie", "border collie", "tumor", "no tumor"],
        ["positive", "negative", "very positive", "very negative", "neutral"],
        ["T-shirt/top", "tench, Tinca tinca", "ankle boot"],
        [f"{colour} {shape}" for colour in ("red", "blue", "pink") for shape in ("o", "x", "t")],
    ],
)
def test_classes_of_several_words_are_classes(images, tmp_path, cells):
    assert set(images(**labelled(tmp_path, cells)).classes) == set(cells)


def test_a_row_for_each_label(images, tmp_path):
    options = labelled(tmp_path, ["leaf spot", "root rot"])
    options["labels"].write_text(options["labels"].read_text() + "\na/0,root rot")
    data = images(**options, task="multi-label")
    assert data.target_names == ["leaf spot", "root rot"]
    assert flags_by_image(data)[:3] == [[1, 1], [0, 1], [1, 0]]


@pytest.mark.parametrize("max_memory_mb", [0, 100])
def test_a_multi_label_run_learns_and_predicts_each_label(here, max_memory_mb):
    options = labelled(here, ["rust", "scab", "rust scab"]) | {"max_memory_mb": max_memory_mb}
    dataset = {"name": "image-folder", "task": "multi-label", "test_fraction": 0, **options}
    run({"model": "mlp", "dataset": dataset, "train": {"epochs": 100}, "optimizer": {"lr": 0.01}})
    cli("predict", "last", "set/a", "-o", "answers.csv")
    lines = [line.split(",")[-2:] for line in (here / "answers.csv").read_text().split()]
    assert lines[:4] == [["rust", "scab"], ["1", "0"], ["0", "1"], ["1", "1"]]


def test_a_run_of_release_0_2_keeps_its_files_and_pixels(images, read, tmp_path):
    root = stacks(tmp_path / "set")
    save(root / "b/deep.png", GREYS["a/0"].astype(np.uint16) * 16)
    save(root / "b/white.png", shapes(255)(GREYS["a/0"]))
    files = sorted(root.glob("*/*"))
    save(root / "b/other.tga", GREYS["a/0"])
    (root / "b/more").symlink_to(folder(tmp_path / "elsewhere"), target_is_directory=True)
    expected = torch.cat([255 - TWIN, TWIN[:1] // 16, torch.full_like(TWIN[:1], 255)])
    images(root, page=1, channels=1)  # Its entry in the cache must not serve.
    old = images(root, reading=1, channels=1)
    state = {key: old.state[key] for key in ("shape", "image", "light_on_dark", "resize")}
    resumed = images(root, resumes=state)
    assert torch.equal(resumed.train[0], expected) and resumed.fingerprint == old.fingerprint
    stored = gpurun.Data(train=old.train, state=state)
    assert torch.equal(read("image-folder", stored, *files).inputs, expected)
