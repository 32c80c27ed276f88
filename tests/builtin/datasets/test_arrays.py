import contextlib
import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpurun
from gpurun_builtin.datasets import npz

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 4, 5), np.uint8)
LABELS = np.arange(20) % 2


def test_truth_tables(build, read):
    xor = build("xor")
    assert (
        [[int(a) ^ int(b)] for a, b in xor.test[0]] == xor.test[1].tolist() == [[0], [1], [1], [0]]
    )
    inputs, targets = build("preferences").train
    assert len(inputs.unique(dim=0)) == 8
    assert inputs[targets[:, 0] == 1].tolist() == [[0, 0, 1], [0, 1, 1], [1, 0, 1]]
    assert (inputs.dtype, targets.dtype) == (torch.float32, torch.float32)
    assert read("xor", xor, ["1", " 0"], ["0", "0"]).inputs.tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize("cells", [["1"], ["1", "x"], ["1", "nan"], []])
def test_wrong_values_are_refused(build, read, cells):
    with pytest.raises(gpurun.InputError, match="a row of values"):
        read("xor", build("xor"), cells)


@pytest.mark.parametrize("text", ["1,0\n0,1\n", "a;b\n1;0\n0;1\n"])
def test_predicting_from_a_table_of_numbers(build, read, tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    assert read("xor", build("xor"), tmp_path / "rows.csv").inputs.tolist() == [[1, 0], [0, 1]]


@pytest.fixture
def build_idx(build, tmp_path, idx_bytes):
    def build_idx(inputs, targets=None, **options):
        (tmp_path / "x").write_bytes(inputs)
        (tmp_path / "y").write_bytes(targets or idx_bytes(LABELS))
        return build("idx", train_inputs=tmp_path / "x", train_targets=tmp_path / "y", **options)

    return build_idx


@pytest.mark.parametrize(
    "pack", [bytes, gzip.compress, lambda b: gzip.compress(b[:9]) + gzip.compress(b[9:]) + b"\0"]
)
def test_idx_images(build_idx, idx_bytes, pack):
    data = build_idx(pack(idx_bytes(PIXELS)), idx_bytes(LABELS + 1), test_fraction=0)
    assert np.array_equal(data.train[0], PIXELS[:, None])
    assert data.train[1].tolist() == LABELS.tolist()
    assert (data.classes, data.divisor, data.test) == (["1", "2"], 255, None)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "f4", "f8"])
def test_idx_numbers_are_big_endian(build_idx, idx_bytes, dtype):
    values = np.arange(-20, 20).reshape(20, 2)
    assert build_idx(idx_bytes(values, dtype), test_fraction=0).train[0].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda b: b[:-1], "cut short"),
        (lambda b: b + b"x", "holds more"),
        (lambda b: b[:10], "inside its header"),
        (lambda b: gzip.compress(b)[:-6], "cut short"),
        (lambda b: gzip.compress(b)[:-8] + bytes(8), "corrupt"),
        (lambda b: b"<html>" + b, "not an IDX file"),
        (lambda b: b[:4] + struct.pack(">III", 2**31, 28, 28), "The limit is"),
        (lambda b: b[:4] + struct.pack(">III", 10, 8, 5) + b[16:], "has 10 rows, but"),
    ],
)
def test_damaged_idx(build_idx, idx_bytes, tmp_path, damage, cause):
    with pytest.raises(gpurun.InputError, match=cause) as caught:
        build_idx(damage(idx_bytes(PIXELS)))
    assert str(tmp_path / "x") in str(caught.value)


def test_a_gzip_bomb_is_not_unpacked(build_idx, idx_bytes):
    bomb = gzip.compress(idx_bytes(PIXELS)) + gzip.compress(bytes(2**24)) * 64
    tracemalloc.start()
    try:
        with pytest.raises(gpurun.InputError, match="holds more"):
            build_idx(bomb)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@seeded
@given(
    edits=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 255)), max_size=3),
    length=st.none() | st.integers(0, 200),
    dtype=st.sampled_from(["u1", "f4", "f8"]),
    packed=st.booleans(),
    as_targets=st.booleans(),
)
def test_any_idx_file_gives_rows_or_a_clear_error(
    build_idx, idx_bytes, edits, length, dtype, packed, as_targets
):
    sound = idx_bytes(PIXELS[:, 0, :2], dtype)
    content = bytearray(gzip.compress(sound, mtime=0) if packed else sound)
    for place, value in edits:
        content[place] = value
    with contextlib.suppress(gpurun.InputError):
        data = build_idx(sound, content[:length]) if as_targets else build_idx(content[:length])
        assert len(data.train[0]) == len(data.train[1]) > 0


@pytest.fixture
def build_npz(build, tmp_path):
    def build_npz(arrays, **options):
        np.savez_compressed(tmp_path / "set.npz", **arrays)
        return build("npz", path=tmp_path / "set.npz", **options)

    return build_npz


def test_npz_with_its_own_splits_and_channels_last(build_npz, read, tmp_path):
    images = np.stack([PIXELS, PIXELS // 2, PIXELS // 3], axis=-1)
    parts = {"train": slice(12), "val": slice(12, 16), "test": slice(16, 20)}
    data = build_npz(
        {f"{split}_images": images[part] for split, part in parts.items()}
        | {f"{split}_labels": LABELS[part, None] for split, part in parts.items()}
    )
    assert np.array_equal(data.validation[0][:, 1], PIXELS[12:16] // 2)
    assert data.test[1].tolist() == [0, 1, 0, 1]
    np.save(tmp_path / "many.npy", images[16:19])
    np.save(tmp_path / "one.npy", images[19])
    rows = read("npz", data, tmp_path / "many.npy", tmp_path / "one.npy")
    assert torch.equal(rows.inputs, data.test[0]) and rows.inputs.dtype == torch.uint8
    np.save(tmp_path / "scaled.npy", images / 255)
    with pytest.raises(gpurun.InputError, match="0 to 255"):
        read("npz", data, tmp_path / "scaled.npy")


@pytest.mark.parametrize(
    ("targets", "classes"),
    [
        (np.array(["cat", "dog"])[LABELS], ["cat", "dog"]),
        (np.array([b"cat", b"dog"])[LABELS], ["cat", "dog"]),
        (LABELS * 2.0 - 1, ["-1", "1"]),
        (LABELS.astype(bool), ["0", "1"]),
        (np.eye(2)[LABELS], ["0", "1"]),
    ],
)
def test_npz_labels(build_npz, targets, classes):
    data = build_npz({"X": np.arange(20), "y": targets})
    assert data.classes == classes
    assert sorted(data.test[1].tolist()) == [0, 0, 1, 1]
    for inputs, labels in (data.train, data.test):
        assert torch.equal(inputs[:, 0].long() % 2, labels)


def test_npz_regression_from_named_arrays(build_npz):
    arrays = {"a": np.arange(20.0), "b": np.arange(20) / 7}
    data = build_npz(arrays, train_inputs="a", train_targets="b")
    assert data.task == "regression"
    assert torch.equal(data.test[0].double() / 7, data.test[1])


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        ({"a": PIXELS, "b": LABELS}, {}, r"dataset\.train_inputs.*a, b"),
        ({"x": PIXELS, "y": LABELS}, {"train_inputs": "X"}, "Did you mean 'x'"),
        ({"x": PIXELS, "data": PIXELS, "y": LABELS}, {}, "each of x, data"),
        ({"x": np.array([{}] * 20), "y": LABELS}, {}, "Object arrays"),
        ({"x": np.where(LABELS, np.nan, 0), "y": LABELS}, {}, "NaN or infinity in row 1"),
        ({"x": PIXELS, "y": LABELS, "x_test": PIXELS / 255, "y_test": LABELS}, {}, "float64 rows"),
    ],
)
def test_wrong_npz(build_npz, arrays, options, cause):
    with pytest.raises(gpurun.InputError, match=cause):
        build_npz(arrays, **options)


def test_npz_past_the_limit(build_npz, monkeypatch):
    monkeypatch.setattr(npz, "MAX_BYTES", 10_000)
    with pytest.raises(gpurun.InputError, match="The limit is 10,000"):
        build_npz({"x": np.zeros((20, 1000)), "y": LABELS})


def test_npz_that_lies_about_its_shape(build, tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (10**8, 10**8)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "lie.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    with pytest.raises(gpurun.InputError, match=r"lie\.npz is not a readable"):
        build("npz", path=tmp_path / "lie.npz")
