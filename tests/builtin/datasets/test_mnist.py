import dataclasses
import gzip
import hashlib
import http.server
import logging.handlers
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pooch
import pytest
import torch
from PIL import Image, ImageOps

import gpurun
import real_data
from gpurun_builtin.common import download
from gpurun_builtin.datasets import mnist
from gpurun_builtin.datasets.options import MnistOptions

DIGITS = np.pad(np.random.default_rng(0).integers(0, 256, (10, 20, 20), np.uint8), 4)[4:-4]


@pytest.fixture
def sets(monkeypatch, idx_bytes):
    """The files of ten-row stand-ins for both sets, whose checksums replace the real ones."""
    sets = {}
    for name, images, step in (("MNIST", DIGITS, 1), ("FASHION_MNIST", DIGITS // 2, -1)):
        labels = np.arange(10)[::step]
        contents = map(idx_bytes, (images, labels, images[:4], labels[:4]))
        sets[name] = dict(zip(mnist.FILES, contents, strict=True))
        checksums = {file: hashlib.sha256(c).hexdigest() for file, c in sets[name].items()}
        source = dataclasses.replace(
            getattr(mnist, name), checksums=checksums, system_folder=None, mirrors=("nowhere:",)
        )
        monkeypatch.setattr(mnist, name, source)
    return sets


def put(folder, contents, packed=True):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        path = folder / (f"{name}.gz" if packed else name)
        path.write_bytes(gzip.compress(content) if packed else content)
    return folder


@pytest.fixture
def mirror(sets, monkeypatch):
    """Serves the files, after playing the faults that a test queues."""
    state = SimpleNamespace(faults=[], requests=[])
    closing = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            fault = state.faults.pop(0) if state.faults else None
            if fault == "silence":
                closing.wait()
            elif isinstance(fault, int):
                self.send_error(fault)
            else:
                name = self.path.rpartition("/")[2].removesuffix(".gz")
                body = gzip.compress(sets["FASHION_MNIST" if fault == "other" else "MNIST"][name])
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body[:50] if fault == "cut" else body)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        yield state
        closing.set()
        server.shutdown()


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("layout", ["", "MNIST", "MNIST/raw"])
def test_layouts_are_read_without_writing(build, sets, tmp_path, layout, packed):
    put(tmp_path / "root" / layout, sets["MNIST"], packed)
    before = set(tmp_path.rglob("*"))
    for data in (
        build("mnist", root=tmp_path / "root"),
        build("mnist", data_dir=tmp_path / "root"),
    ):
        assert np.array_equal(data.train[0], DIGITS[:, None])
        assert data.test[1].tolist() == [0, 1, 2, 3] and data.test[1].dtype == torch.int64
    assert set(tmp_path.rglob("*")) == before


def test_one_set_is_never_taken_for_the_other(build, sets, tmp_path):
    root = put(tmp_path / "root", sets["FASHION_MNIST"])
    with pytest.raises(gpurun.InputError, match="belongs to Fashion-MNIST"):
        build("mnist", root=root)
    put(tmp_path / "data", sets["MNIST"])
    digits, clothes = build("mnist", root=root), build("fashion-mnist", root=root)
    assert np.array_equal(digits.train[0][:, 0], DIGITS) and "Fashion-MNIST" in digits.notes[0]
    assert clothes.classes[9] == "Ankle boot" and clothes.fingerprint != digits.fingerprint


@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda b: b[:-9], "cut short"), (lambda b: b[:-1] + b"x", "checksum")]
)
def test_a_damaged_file_in_root_is_named(build, sets, tmp_path, damage, cause):
    put(tmp_path / "data", sets["MNIST"])
    name = mnist.FILES[0]
    root = put(tmp_path / "root", sets["MNIST"] | {name: damage(sets["MNIST"][name])})
    with pytest.raises(gpurun.InputError, match=f"{name}.gz .*{cause}"):
        build("mnist", root=root)


def test_offline_says_which_files_to_put_where(build, mirror, tmp_path):
    with pytest.raises(gpurun.InputError, match="GPURUN_OFFLINE") as caught:
        build("mnist", mirrors=[mirror.url])
    for part in (*mnist.FILES, str(tmp_path / "data" / "MNIST" / "raw")):
        assert part in str(caught.value)
    assert not mirror.requests


def test_a_prefetch_is_picked_up_once(build, sets, tmp_path):
    folder = put(tmp_path / "data", sets["MNIST"])
    mnist.prefetch(MnistOptions(), gpurun.Context(seed=0, data_dir=folder))
    for thread in threading.enumerate():
        if thread.name.startswith("gpurun-mnist"):
            thread.join()
    folder.rename(tmp_path / "gone")
    assert len(build("mnist").train[0]) == 10
    with pytest.raises(gpurun.InputError):
        build("mnist")


@pytest.mark.parametrize("faults", [[], [503, "cut"], ["other"], ["silence"]], ids=str)
def test_download_survives_faults(build, mirror, monkeypatch, capsys, faults):
    if "silence" in faults:
        monkeypatch.setattr(download, "SILENCE_SECONDS", 0.5)
    mirror.faults += faults
    data = build("mnist", offline=False, mirrors=[mirror.url])
    assert np.array_equal(data.train[0][:, 0], DIGITS)
    assert torch.equal(build("mnist").train[0], data.train[0])
    output = capsys.readouterr()
    assert output.out == "" and "Downloading" in output.err and "bytes" in output.err


def test_download_moves_to_the_next_mirror(build, mirror):
    mirror.faults.append(404)
    build("mnist", offline=False, mirrors=[f"{mirror.url}/a", f"{mirror.url}/b/"])
    assert mirror.requests[:2] == [f"/a/{mnist.FILES[0]}.gz", f"/b/{mnist.FILES[0]}.gz"]


def test_every_mirror_is_tried_before_one_is_tried_again(build, mirror):
    mirror.faults += [503, 503]
    build("mnist", offline=False, mirrors=[f"{mirror.url}/a", f"{mirror.url}/b"])
    assert [path[:2] for path in mirror.requests[:3]] == ["/a", "/b", "/a"]


def test_pooch_logs_nothing_and_files_get_the_usual_permissions(build, mirror, tmp_path):
    logged = logging.handlers.BufferingHandler(100)
    pooch.get_logger().addHandler(logged)
    mirror.faults.append(503)
    try:
        build("mnist", offline=False, mirrors=[mirror.url])
    finally:
        pooch.get_logger().removeHandler(logged)
    assert not logged.buffer and not pooch.get_logger().disabled
    (tmp_path / "usual").touch()
    modes = {path.stat().st_mode for path in tmp_path.rglob("*.gz")}
    assert modes == {(tmp_path / "usual").stat().st_mode}


def test_the_other_sets_files_are_replaced_only_by_a_good_download(build, sets, mirror, tmp_path):
    folder = put(tmp_path / "data/MNIST/raw", sets["FASHION_MNIST"])
    mirror.faults.append(404)
    with pytest.raises(gpurun.RunError, match="404"):
        build("mnist", offline=False, mirrors=[mirror.url])
    assert np.array_equal(build("fashion-mnist", root=folder).train[0][:, 0], DIGITS // 2)
    build("mnist", offline=False, mirrors=[mirror.url])
    assert np.array_equal(build("mnist").train[0][:, 0], DIGITS)


@pytest.mark.parametrize(("fault", "tries"), [(404, 1), (500, 3), ("other", 3), ("cut", 3)])
def test_a_failed_download_is_bounded_and_leaves_no_file(build, mirror, tmp_path, fault, tries):
    mirror.faults += [fault] * 10
    with pytest.raises(gpurun.RunError, match="Put these files in"):
        build("mnist", offline=False, mirrors=[mirror.url])
    assert len(mirror.requests) == tries
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and p.suffix != ".lock"]


def test_simultaneous_runs_download_once(build, mirror):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: build("mnist", offline=False, mirrors=[mirror.url]), range(4)))
    assert len(mirror.requests) == 4


def test_a_data_folder_that_cannot_be_written(build, mirror, tmp_path):
    (tmp_path / "data").touch()
    with pytest.raises(gpurun.RunError, match="GPURUN_DATA_DIR"):
        build("mnist", offline=False, mirrors=[mirror.url])


def test_predict_converts_pictures_and_notices_dark_on_light(build, read, sets, tmp_path):
    data = build("mnist", root=put(tmp_path / "root", sets["MNIST"]))
    digit = Image.fromarray(DIGITS[3])
    digit.convert("RGB").save(tmp_path / "a.png")
    ImageOps.invert(digit).resize((90, 120)).save(tmp_path / "b.JPG")
    rows = read("mnist", data, tmp_path)
    assert rows.inputs.shape == (2, 1, 28, 28)
    assert torch.equal(rows.inputs[0], data.train[0][3])
    assert "b.JPG" in rows.notes[0] and "a.png" not in rows.notes[0]


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "folder", "first_labels", "mean"),
    [
        ("mnist", "MNIST", [5, 0, 4, 1, 9], 0.1307),
        ("fashion-mnist", "FashionMNIST", [9, 0, 0, 3, 0], 0.2860),
    ],
)
def test_the_real_sets(build, name, folder, first_labels, mean):
    data = build(name, root=real_data.find(folder))
    assert data.train[0].shape == (60_000, 1, 28, 28) and data.test[0].shape == (10_000, 1, 28, 28)
    assert data.train[1][:5].tolist() == first_labels
    assert data.train[0].numpy().mean() / 255 == pytest.approx(mean, abs=1e-4)
