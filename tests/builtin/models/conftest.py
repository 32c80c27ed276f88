import pytest

import gpurun
from gpurun_builtin.models import gpurun_models

COMPONENTS = {component.name: component for component in gpurun_models()}


@pytest.fixture
def build(tmp_path):
    def build(name, shape, outputs=10, **options):
        data = gpurun.DataInfo(input_shape=shape, outputs=outputs)
        context = gpurun.Context(seed=0, data_dir=tmp_path, offline=True)
        more = [context] if name == "torchvision" else []
        return COMPONENTS[name].build(COMPONENTS[name].options(**options), data, *more)

    return build
