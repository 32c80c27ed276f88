import pytest

from gpurun.components.registry import discover
from gpurun.config.files import open_source
from gpurun.config.resolve import resolve
from support import experiment, write

PLUGIN = """
import dataclasses, pathlib, gpurun

class Inner(gpurun.Options):
    file: pathlib.Path

@dataclasses.dataclass
class Plain:
    file: pathlib.Path

class Options(gpurun.Options):
    one: Inner
    many: list[Inner]
    named: dict[str, Inner]
    files: dict[str, pathlib.Path]
    plain: Plain

@gpurun.hookimpl
def gpurun_models():
    return [gpurun.Component(name="nested", summary="", build="a:b", options=Options)]
"""
EITHER = ["pretrained_model_name_or_path", "name_or_path", "repo_or_dir", "path_or_repo_id"]


@pytest.fixture
def lab(here):
    (here / "lab" / "saved" / "model").mkdir(parents=True)
    return here / "lab"


def argument(lab, name, value):
    path = write(lab, experiment(model={"name": "torch.nn:Identity", name: value}))
    return resolve(open_source(path), discover()).model.arguments[name]


@pytest.mark.parametrize("name", EITHER)
def test_a_hub_id_stays_and_a_folder_becomes_absolute(lab, name):
    for text in ("org/model", "bert-base-uncased", "pytorch/vision:v0.10.0", "x" * 300):
        assert argument(lab, name, text) == text
    assert argument(lab, name, "saved/model") == str(lab / "saved" / "model")
    assert argument(lab, name, "./missing") == str(lab / "missing")


@pytest.mark.parametrize("name", ["path", "root", "test_path", "out_dir", "file_or_folder"])
def test_a_path_need_not_exist_and_empty_text_is_none(lab, name):
    assert argument(lab, name, "org/model") == str(lab / "org" / "model")
    assert argument(lab, name, "") == ""


def test_a_plugins_nested_paths_are_absolute(install, here, lab):
    install("nested", PLUGIN)

    def model(file, other):
        inner = {"file": file}
        nested = {"one": inner, "many": [inner], "named": {"a": inner}, "plain": inner}
        return {"name": "nested", **nested, "files": {"a": file, "b": other}}

    source = open_source(write(lab, experiment(model=model("x", "x"))))
    found = resolve(source.overridden({"model.files.b": "y"}), discover())
    assert found.model.options.many[0].file == lab / "x"
    assert found.document()["model"] == model(str(lab / "x"), str(here / "y"))
