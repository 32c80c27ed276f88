import importlib

import pytest

from gpurun.usercode.libraries import is_compiled


@pytest.mark.parametrize(("package", "wanted"), [("numpy", True), ("click", False), ("os", False)])
def test_a_package_is_compiled_if_any_of_its_modules_is(package, wanted):
    importlib.import_module(package)
    assert is_compiled(package) == wanted
