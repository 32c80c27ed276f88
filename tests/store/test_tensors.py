import hashlib
import json
import sys

import pytest
import safetensors.torch
import torch

from gpurun.contract.errors import InputError
from gpurun.store import tensor_format, tensors
from remote_memory import DEVICE, RemoteMemory
from stand_ins import Remote, watching
from support import finish, spawn


def assorted():
    draw = torch.Generator().manual_seed(0)
    grid = torch.randn(7, 5, generator=draw)
    images = torch.randn(1, 3, 4, 5, generator=draw)
    types = torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16
    return {
        **{str(dtype): grid.abs().to(dtype) for dtype in (*types, torch.float8_e5m2, torch.double)},
        "grid": grid,
        "tied": grid,
        "transposed": grid.T,
        "column": grid[:, 2],
        "one": grid[2:3, 1],
        "expanded": grid[0].expand(3, 5),
        "channels last": images.contiguous(memory_format=torch.channels_last),
        "learned": torch.nn.Parameter(grid * 2),
        "scalar": torch.tensor(2.5),
        'empty "猫"': torch.zeros(3, 0),
    }


def raw(tensor):
    return bytes(tensor.detach().clone(memory_format=torch.contiguous_format).untyped_storage())


def described(found):
    return {name: (tensor.dtype, tensor.shape, raw(tensor)) for name, tensor in found.items()}


@pytest.mark.parametrize("piece_bytes", [8, 50, 1 << 20])
def test_the_library_reads_what_is_saved(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(tensor_format, "_PIECE_BYTES", piece_bytes)
    given, path, values = assorted(), tmp_path / "a.safetensors", {"note": "?" * 64}
    expected = hashlib.sha256(json.dumps(values).encode())
    for name, (dtype, shape, content) in sorted(described(given).items()):
        expected.update(f"{name}:{dtype}:{tuple(shape)}".encode() + content)
    assert tensors.save(path, given, values) == expected.hexdigest()
    assert described(safetensors.torch.load_file(path)) == described(given)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {
            "format": "pt",
            "gpurun_format": "3",
            "sha256": expected.hexdigest(),
            "values": json.dumps(values),
        }
    (plain := tmp_path / "plain").touch()
    assert set(tmp_path.iterdir()) == {path, plain}
    assert path.stat().st_mode == plain.stat().st_mode


def test_what_the_library_saved_is_read(tmp_path):
    given = {k: t.clone(memory_format=torch.contiguous_format) for k, t in assorted().items()}
    safetensors.torch.save_file(given, path := tmp_path / "a.safetensors")
    assert described(tensors.load(path).tensors) == described(given)


@pytest.mark.parametrize("odd", [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.complex128)])
def test_a_tensor_that_the_format_cannot_hold_is_named(tmp_path, odd):
    with pytest.raises(InputError, match="cannot save odd"):
        tensors.save(tmp_path / "a", {"odd": odd})
    assert not list(tmp_path.iterdir())


def test_a_device_hands_over_each_byte_once_and_in_small_pieces(tmp_path):
    copied = []

    def see(operation, args, kwargs):
        if "copy_" in str(operation) or "clone" in str(operation):
            copied.append(args[0].nbytes)
        return NotImplemented

    with RemoteMemory(Remote(None)):
        large = torch.ones(3000, 2000).to(DEVICE)
        with watching(see):
            tensors.save(tmp_path / "a", {"large": large})
    assert sum(copied) == large.nbytes and max(copied) < large.nbytes / 5


UNDER_A_CAP = """
import resource, sys, psutil, torch
from pathlib import Path
from gpurun.process.explain import explain
from gpurun.store import tensors

def allow(count):
    cap = psutil.Process().memory_info().data + count
    resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))

path, images = Path(sys.argv[1]), torch.ones(1, 16, 1024, 1024)
given = {"a": images, "tied": images, "turned": images.permute(0, 2, 3, 1)}
allow(images.nbytes // 2)
checksum = tensors.save(path, given)
try:
    tensors.load(path)
except Exception as error:
    print(explain(error))
allow(images.nbytes * 7 // 2)
assert tensors.sha256(tensors.load(path).tensors) == checksum
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_saving_and_loading_need_no_second_copy_and_want_of_memory_is_no_damage(tmp_path):
    output, _ = finish(spawn("-c", UNDER_A_CAP, path := tmp_path / "a", program=[sys.executable]))
    path.unlink()
    assert output.startswith("out of memory")
