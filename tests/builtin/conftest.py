import json
import pkgutil
import struct

import numpy as np
import pytest

import gpurun
from gpurun_builtin import datasets, images, tables

COMPONENTS = {
    component.name: component
    for plugin in (datasets, images, tables)
    for component in plugin.gpurun_datasets()
}
IDX_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}


@pytest.fixture
def build(tmp_path):
    """Build a data set by name, with options validated the way an experiment file's are."""

    def build(name, *, seed=0, offline=True, data_dir=tmp_path / "data", resumes=None, **options):
        component = COMPONENTS[name]
        valid = component.options.model_validate_json(json.dumps(options, default=str), strict=True)
        context = gpurun.Context(
            seed=seed, data_dir=data_dir, offline=offline, state=resumes, restoring=bool(resumes)
        )
        return pkgutil.resolve_name(component.build)(valid, context)

    return build


@pytest.fixture
def read():
    """Read inputs for `predict`, from the state as a run would store it."""

    def read(name, data, *inputs):
        state = json.loads(json.dumps(data.state, allow_nan=False))
        items = [item if isinstance(item, list) else str(item) for item in inputs]
        return pkgutil.resolve_name(COMPONENTS[name].read)(state, items)

    return read


@pytest.fixture
def idx_bytes():
    def idx_bytes(values, dtype="u1"):
        array = np.asarray(values, f">{dtype}")
        header = struct.pack(f">HBB{array.ndim}I", 0, IDX_CODES[dtype], array.ndim, *array.shape)
        return header + array.tobytes()

    return idx_bytes


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def load(build, write):
    def load(content, **options):
        return build("csv", path=write(content), **{"target": "kind", "test_fraction": 0} | options)

    return load
