import pkgutil
import subprocess
import sys

import pytest

from gpurun_builtin.datasets import gpurun_datasets


def test_listing_and_prefetching_import_nothing_heavy(tmp_path):
    code = f"""
import pathlib, sys, gpurun
from gpurun_builtin.datasets import gpurun_datasets, mnist, options
gpurun_datasets()
context = gpurun.Context(seed=0, data_dir=pathlib.Path({str(tmp_path)!r}))
mnist.prefetch(options.MnistOptions(), context)
print(*{{"torch", "numpy", "pandas", "PIL", "rich", "urllib.request"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("component", gpurun_datasets(), ids=lambda component: component.name)
def test_every_set_can_be_built_and_read_and_explains_its_options(component):
    assert callable(pkgutil.resolve_name(component.build))
    assert callable(pkgutil.resolve_name(component.read))
    assert all(field.description for field in component.options.model_fields.values())
