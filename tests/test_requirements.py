import tomllib

import pytest
from packaging.requirements import Requirement

from support import TESTS


@pytest.mark.parametrize(("name", "version"), [("pandas", "2.2.2"), ("psutil", "5.9.5")])
def test_installing_keeps_what_colab_has(name, version):
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    (wanted,) = [r for r in map(Requirement, project["dependencies"]) if r.name == name]
    assert version in wanted.specifier
