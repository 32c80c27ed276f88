import codecs
import json

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import gpurun
from gpurun.cli import common
from gpurun.components.registry import discover
from gpurun.config.files import open_source
from gpurun.config.resolve import resolve
from gpurun.config.source import parse_settings
from real_data import skip_or_fail
from support import EXPERIMENTS, XOR, cli, cli_json, experiment, run, runs_dir, write

REGISTRY = discover()
TEXT = XOR.read_text()


def resolved(source, **overrides):
    return resolve(open_source(source).overridden(overrides), REGISTRY).document()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
    ],
)
def test_encodings_and_line_endings_read_alike(tmp_path, save):
    (path := tmp_path / "données 数字.toml").write_bytes(save(TEXT))
    assert resolved(path) == resolved(XOR) | {"name": "données 数字"}


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("é€", "cp1252"), ("é€", "utf_16"), ("é", "utf_8"), ("★★★ 🎉🎉", "utf_8"), ("%", "utf_8")],
)
def test_text_is_read_as_written_and_any_encoding_but_utf_8_is_named(tmp_path, name, encoding):
    (path := tmp_path / "a.toml").write_bytes(f'name = "{name}" # coding=cp1252'.encode(encoding))
    source = open_source(path)
    assert source.document == {"name": name}
    expected = [] if encoding == "utf_8" else [f"a.toml is not UTF-8: read as {encoding}."]
    assert list(source.notes) == expected


def test_bytes_in_no_known_encoding_are_refused(tmp_path):
    (path := tmp_path / "a.toml").write_bytes(b'name = "\x81 \x98"')
    assert "Save it as UTF-8" in cli("exp", path, status=2).stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('start_from = "C:\\Users\\me"', "single quotes"),
        ("deterministic = True", "lower case"),
        ("seed = 0,5", "with a point"),
        ("name = xor", "quotes"),
        ("seed =\xa01", "no-break"),
        ("\xa0seed = 1", "no-break"),
        ("seed = 1\u202f", "no-break"),
        ("\xa0", "no-break"),
        ("```toml", "Markdown fence"),
        ("\u3000# wide", "no-break"),
        ("\ufeffseed = 1", "no-break"),
        ("deterministic = tr\u200bue", "no-break"),
        ('name = "a\\tb"\u2009', "no-break"),
        ("name = xor # a\xa0b", "quotes"),
        ("name = \u201cxor\u201d", "typographic"),
    ],
)
def test_broken_toml_names_the_line_and_the_way_out(tmp_path, line, expected):
    (path := tmp_path / "bad.toml").write_text(f"# one\n{line}\n{TEXT}", encoding="utf-8")
    message = cli("exp", path, status=2).stderr
    assert "bad.toml, line 2" in message
    assert expected in message
    assert not runs_dir().exists()


def test_a_windows_path_that_happens_to_parse_gets_the_hint(tmp_path):
    (path := tmp_path / "a.toml").write_text(
        'model = "mlp"\n[dataset]\nname = "csv"\ntarget = "y"\npath = "C:\\temp\\new.csv"'
    )
    assert "single quotes" in cli("exp", path, status=2).stderr


def test_all_problems_come_at_once_with_suggestions():
    document = experiment(
        sead=1,
        model={"name": "mlp", "widht": [3]},
        dataset={"name": "mnsit"},
        optimizer={"name": "adam", "lr": "0.1", "epochs": 3},
        train={"batch_size": 0, "shuffle": 1, "loss": "msee", "early_stop": {"patiense": 1}},
    )
    with pytest.raises(gpurun.InputError) as caught:
        resolved(document)
    for expected in (
        "has 9 problems",
        "sead: unknown key. Did you mean 'seed'?",
        "model.widht: unknown key. Did you mean 'widths'?",
        "Did you mean 'mnist'?",
        'optimizer.lr: should be a valid number, not "0.1"',
        "optimizer.epochs: unknown key here. It belongs in [train]",
        "train.batch_size: should be greater than or equal to 1, not 0",
        "train.shuffle: should be a valid boolean",
        "Did you mean 'mse'?",
        "Did you mean 'patience'?",
    ):
        assert expected in str(caught.value)


def test_an_optimizer_without_train_is_an_error():
    with pytest.raises(gpurun.InputError, match=r"optimizer: needs \[train\]"):
        resolved({"model": "mlp", "dataset": "xor", "optimizer": {"name": "sgd"}})


def test_paths_follow_the_file_and_overrides_the_current_folder(here):
    (here / "lab").mkdir()
    dataset = {"name": "csv", "path": "a.csv", "target": "y"}
    path = write(here / "lab", experiment(dataset=dataset))
    found = resolved(path, **{"dataset.test_path": "b.csv"})["dataset"]
    assert (found["path"], found["test_path"]) == (str(here / "lab" / "a.csv"), str(here / "b.csv"))


def test_another_component_leaves_the_old_ones_options_behind_but_not_typos():
    assert resolved(XOR, **{"model.name": "mlp"})["model"]["widths"] == [128, 128]
    assert resolved(XOR, **{"optimizer.name": "adam"})["optimizer"]["lr"] == 0.1
    with pytest.raises(gpurun.InputError, match=r"model\.hidden: unknown key"):
        resolved(XOR, **{"model.name": "mlp", "model.hidden": 3})


@pytest.mark.parametrize(
    ("table", "name", "expected"),
    [
        ({"lr": 0.5, "betas": [0.1, 0.2]}, "sgd", {"lr": 0.5, "momentum": 0}),
        ({"betas": [0.1, 0.2]}, "adamw", {"betas": [0.1, 0.2]}),
        ({"name": "torch.optim:Adadelta", "lr": 0.5, "rho": 0.1}, "sgd", {"lr": 0.5}),
    ],
)
def test_the_default_optimizer_and_own_code_leave_theirs_behind_too(table, name, expected):
    found = resolved(experiment(optimizer=table), **{"optimizer.name": name})["optimizer"]
    assert found.items() >= expected.items()
    assert resolved(experiment(optimizer=table), optimizer=name)["optimizer"]["name"] == name


@pytest.mark.parametrize(
    ("name", "kept"), [("torch.optim:AdamW", {"betas": [0.1, 0.2]}), ("torch.optim:SGD", {})]
)
def test_a_class_in_place_of_the_files_optimizer_gets_the_options_that_it_has(name, kept):
    loss = {"name": "cross-entropy", "label_smoothing": 0.1, "class_weights": "balanced"}
    document = experiment(optimizer={"lr": 0.5, "betas": [0.1, 0.2]}, train={"loss": loss})
    names = {"optimizer.name": name, "train.loss.name": "torch.nn:CrossEntropyLoss"}
    stored = run(document, **names).record["experiment"]
    assert stored["optimizer"] == {"name": name, "lr": 0.5, **kept}
    assert stored["train"]["loss"].keys() == {"name", "label_smoothing"}


def test_an_own_model_is_told_what_it_is_not_given():
    source = open_source(experiment()).overridden({"model.name": "torch.nn:Identity"})
    assert resolve(source, REGISTRY).notes == (
        "model.widths is the file's model's, so torch.nn:Identity is not given it.",
    )


def test_a_loss_and_a_scheduler_leave_theirs_behind_too():
    loss = {"name": "cross-entropy", "label_smoothing": 0.1, "ignore_index": 2}
    document = experiment(train={"loss": loss}, scheduler={"name": "step", "gamma": 0.5})
    found = resolved(document, **{"train.loss.name": "nll", "scheduler.name": "cosine"})
    assert found["train"]["loss"] == {"name": "nll", "ignore_index": 2}
    assert found["scheduler"] == {"name": "cosine", "min_lr": 0}


@pytest.mark.parametrize("name", ["cpu", "auto"])
def test_a_backend_leaves_its_options_behind_too(install, name):
    install(
        "card",
        "import gpurun\n"
        "class Options(gpurun.Options):\n"
        "    lanes: int = 1\n"
        "@gpurun.hookimpl\n"
        "def gpurun_backends():\n"
        "    return [gpurun.Component(name='card', summary='', build='a:b', options=Options)]\n",
    )
    source = open_source(experiment(device={"name": "card:1", "lanes": 2, "threads": 1}))

    def device(name):
        return resolve(source.overridden({"device.name": name}), discover()).document()["device"]

    assert device(name) == {"name": name, "threads": 1}
    assert device("card:0")["lanes"] == 2


def test_values_with_no_key_to_type_them_are_toml_or_else_text():
    values = {"1": 1, "1e-3": 0.001, "true": True, "[1, 2]": [1, 2], '"1"': "1"}
    for text, value in (values | {text: text for text in ("cuda:1", "a=b", "nan")}).items():
        assert parse_settings([f"key={text}"]) == {"key": value}


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.rglob("*.toml")), ids=lambda path: path.name)
def test_a_resolved_file_resolves_to_itself_and_both_fit_the_schema(path):
    document = resolved(path)
    assert resolved(document) == document
    validator = schema_validator()
    validator.validate(document)
    validator.validate(open_source(path).document)


def schema_validator():
    try:
        import jsonschema
    except ImportError:
        skip_or_fail("jsonschema is not installed")
    return jsonschema.Draft202012Validator(cli_json("schema"))


def test_the_schema_refuses_what_gpurun_refuses():
    validator = schema_validator()
    validator.check_schema(validator.schema)
    assert validator.is_valid(experiment())
    for wrong in (
        experiment(model={"name": "mlp", "hidden": 3}),
        experiment(model={"name": "nothing"}),
        experiment(train={"epochs": -1}),
        experiment(scheduler={"name": "step", "gamma": "x"}),
        experiment(extra=1),
    ):
        assert not validator.is_valid(wrong)


def test_a_huge_file_is_refused(tmp_path):
    (path := tmp_path / "data.toml").write_bytes(b"#" * (2**20 + 1))
    assert "at most 1 MiB" in cli("exp", path, status=2).stderr


KEYS = st.sampled_from(
    "name seed model dataset train optimizer scheduler device preprocess trackers start_from "  # noqa: SIM905
    "sweep loss metrics objective early_stop normalize mean std path lr betas direction "
    "class_weights threads epochs widths nesterov x".split()
)
WORDS = st.sampled_from(
    ["mlp", "csv", "sgd", "nll", "a.py:B", "os:path", ":", "~nobody/x", "cuda:9"]
)
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | WORDS | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
DOTTED = st.lists(KEYS, min_size=1, max_size=3).map(".".join)


def resolves_or_explains(make_source):
    try:
        document = resolve(make_source(), REGISTRY).document()
    except gpurun.InputError as error:
        assert len(str(error)) > 10
    else:
        json.dumps(document, allow_nan=False)
        assert resolved(document) == document
        tomli_w.dumps(document)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.dictionaries(DOTTED, VALUES, max_size=2))
def test_any_values_give_a_result_or_a_clear_error(overrides):
    resolves_or_explains(lambda: open_source(XOR).overridden(overrides))


@settings(max_examples=200)
@given(
    st.text(max_size=12)
    | st.builds("{}={}".format, DOTTED, st.text("[]{}=,.'\"\\ 1ea\n", max_size=9))
)
def test_any_set_flag_gives_a_result_or_a_clear_error(assignment):
    resolves_or_explains(lambda: open_source(XOR).overridden(common.overrides([assignment])))


@settings(max_examples=200)
@given(st.integers(0, len(TEXT)), st.integers(0, 30), st.binary(max_size=6))
def test_any_bytes_give_a_result_or_a_clear_error(tmp_path, at, cut, junk):
    raw = TEXT.encode()
    (path := tmp_path / "a.toml").write_bytes(raw[:at] + junk + raw[at + cut :])
    resolves_or_explains(lambda: open_source(path))


def test_a_run_names_an_encoding_that_is_not_utf_8(tmp_path):
    text = 'name = "Größe"\nmodel = "threshold-net"\ndataset = "preferences"\n'
    (path := tmp_path / "old.toml").write_bytes(text.encode("cp1252"))
    result = gpurun.run(path, quiet=True)
    assert result.name == "Größe"
    assert "old.toml is not UTF-8: read as cp1252." in result.record["notes"]
