import pytest

import gpurun
from gpurun_builtin.models import gpurun_models

COMPONENTS = {component.name: component for component in gpurun_models()}


@pytest.fixture
def build():
    def build(name, shape, outputs=10, **options):
        data = gpurun.DataInfo(input_shape=shape, outputs=outputs)
        return COMPONENTS[name].build(COMPONENTS[name].options(**options), data)

    return build
