"""`extends` and variants: each gives the run of the file that has it all written out."""

import shutil
import textwrap

import pytest
import tomli

import gpurun
from support import cli, cli_json, table

BASE = """
    tags = ["paper"]
    model = {name = "mlp", widths = [8], dropout = 0.5}
    dataset = "xor"
    train = {epochs = 3, batch_size = 2}
    optimizer = {name = "sgd", lr = 0.1, momentum = 0.9}
"""


@pytest.fixture
def save(here):
    def write(name, text):
        path = here / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text))

    write("base.toml", BASE)
    return write


def resolved(*arguments):
    return tomli.loads(cli("exp", *arguments, "--dry-run").stdout)


def error_of(*arguments):
    return cli("exp", *arguments, "--dry-run", status=2).stderr


def test_the_layers_apply_in_order_and_tables_merge_by_key(save):
    save(
        "child.toml",
        """
        extends = "base.toml"
        model = "mlp"
        train.batch_size = 4
        optimizer.lr = 0.2
        [variants.quick]
        model.dropout = 0
        optimizer.lr = 0.3
        optimizer.momentum = 0.8
        """,
    )
    save(
        "whole.toml",
        """
        name = "child-quick"
        tags = ["paper"]
        model = {name = "mlp", widths = [8], dropout = 0}
        dataset = "xor"
        train = {epochs = 3, batch_size = 4}
        optimizer = {name = "sgd", lr = 0.3, momentum = 0.7}
        """,
    )
    flags = ["--variant", "quick", "--set", "optimizer.momentum=0.7"]
    assert resolved("child.toml", *flags) == resolved("whole.toml")
    plain = cli("exp", "child.toml", "--dry-run")
    assert tomli.loads(plain.stdout)["optimizer"]["lr"] == 0.2
    assert "No variant is used. --variant picks one of quick" in plain.stderr


@pytest.mark.parametrize("start", ['extends = "base.toml"', f"{BASE}\n[variants.v]"])
def test_another_component_or_a_rival_key_drops_only_what_is_below(save, start):
    save("a.toml", f"{start}\noptimizer = {{name = 'adam', eps = 0.5}}\ntrain.steps = 7\n")
    flags = ["--variant", "v"] * ("variants" in start)
    document = resolved("a.toml", *flags)
    assert (document["optimizer"]["lr"], document["optimizer"]["eps"]) == (0.001, 0.5)
    assert (document["train"]["steps"], document["train"]["batch_size"]) == (7, 2)
    assert "epochs" not in document["train"]


def test_options_of_no_component_are_kept_and_the_default_optimizers_are_not(save):
    save("low.toml", "model.dropout = 0.25\ndevice.threads = 1\noptimizer.lr = 0.5\ntrain = {}")
    names = "model = 'mlp'\ndataset = 'xor'\ndevice = 'cpu'"
    save("a.toml", f"extends = 'low.toml'\n{names}\nvariants.v.optimizer = 'sgd'")
    document = resolved("a.toml", "--variant", "v")
    assert (document["model"]["dropout"], document["device"]["threads"]) == (0.25, 1)
    assert document["optimizer"] == resolved("a.toml", "--set", "optimizer=sgd")["optimizer"]
    assert document["optimizer"]["lr"] != 0.5


def test_a_file_that_two_extend_does_not_undo_the_first(save):
    save("long.toml", "extends = 'base.toml'\ntrain.epochs = 9\noptimizer.lr = 0.4")
    save("slow.toml", "extends = 'base.toml'\noptimizer.lr = 0.01")
    save("both.toml", "extends = ['long.toml', 'slow.toml']")
    document = resolved("both.toml")
    assert (document["name"], document["train"]["epochs"]) == ("both", 9)
    assert document["optimizer"]["lr"] == 0.01


def test_a_path_is_relative_to_its_own_file_and_the_run_needs_no_other_file(save, here):
    rows = table(x=range(40), y=[0, 1] * 20)
    for name in ("rows.csv", "shared/rows.csv", "shared/more.csv"):
        save(name, rows)
    save("shared/net.py", "import torch\ndef Net(n):\n    return torch.nn.Linear(1, n)\n")
    save(
        "shared/base.toml",
        """
        model = {name = "net.py:Net", n = 5}
        dataset = {name = "table", path = "rows.csv", target = "y"}
        train.epochs = 1
        variants.more.dataset.path = "more.csv"
        variants.near.dataset.path = "more.csv"
        """,
    )
    save(
        "a.toml",
        "extends = 'shared/base.toml'\nmodel.n = 2\nvariants.near.dataset.path = 'rows.csv'",
    )
    assert resolved("a.toml")["dataset"]["path"] == str(here / "shared/rows.csv")
    assert resolved("a.toml", "--variant", "more")["dataset"]["path"] == str(
        here / "shared/more.csv"
    )
    run = cli_json("exp", "a.toml", "--variant", "near")
    assert run["experiment"]["dataset"]["path"] == str(here / "rows.csv")
    assert (run["name"], run["variant"]) == ("a-near", "near")
    shutil.rmtree(here / "shared")
    (here / "a.toml").unlink()
    assert cli_json("resume", run["id"], "--set", "train.epochs=2")["epochs"] == 2


@pytest.mark.parametrize(
    ("base", "child", "message"),
    [
        ("train.epoch = 1", "", "b.toml: train.epoch: unknown key"),
        ("model = 'mpl'", "", "b.toml: model.name: there is no model"),
        ("train.shuffle = true", "train.shuffle = 3", "a.toml: train.shuffle: should"),
        ("variants.v.model.dropout = 'x'", "", "b.toml: variants.v.model.dropout: should"),
        ("", "variants.v.extends = 'b.toml'", "a.toml: variants.v.extends: unknown key here"),
        ("", "variants.v.'model.dropout' = 0", "without the quotes"),
        ("train.early_stop.metric = 'f'", "", "b.toml: train.early_stop.metric: there is no"),
        ("dataset = {name = 'npz', path = 'x.npz'}", "", "a.toml with base.toml, b.toml: "),
        ("variants = ['v']", "", "b.toml: variants: should be a table"),
        ("", "[variants.lr-0.01]", 'in quotes: [variants."lr-0.01"]'),
        ("train = [", "", "b.toml, line 2: not valid TOML"),
    ],
)
def test_an_error_names_the_file_that_holds_the_key(save, base, child, message):
    save("b.toml", f"extends = 'base.toml'\n{base}")
    save("a.toml", f"extends = 'b.toml'\nvariants.v.seed = 1\n{child}")
    assert message in error_of("a.toml", "--variant", "v")
    with pytest.raises(gpurun.InputError) as raised:
        gpurun.run("a.toml", variant="v")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("extends", "message"),
    [
        ("'a.toml'", "circle: a.toml extends b.toml extends a.toml"),
        ("'./b.toml'", "circle: a.toml extends b.toml extends b.toml"),
        (
            "'bse.toml'",
            "b.toml: extends: bse.toml: there is no such file. Did you mean 'base.toml'",
        ),
        ("3", "b.toml: extends: should be a file's name"),
    ],
)
def test_a_circle_or_a_missing_file_is_refused(save, extends, message):
    save("a.toml", "extends = 'b.toml'")
    save("b.toml", f"extends = {extends}")
    assert message in error_of("a.toml")


def test_an_unknown_variant_and_a_flag_for_a_variant_are_refused(save):
    save("a.toml", "extends = 'base.toml'\n[variants.no-dropout]")
    assert "Did you mean 'no-dropout'?" in error_of("a.toml", "--variant", "no_dropout")
    assert "It has no [variants.NAME]" in error_of("base.toml", "--variant", "x")
    assert "unknown key" in error_of("a.toml", "--set", "variants.no-dropout.seed=1")


def test_an_error_in_a_grid_names_the_file_that_has_the_grid(save):
    save("b.toml", "extends = 'base.toml'\nsweep.optimizer.lr = [1, -2]")
    save("a.toml", "extends = 'b.toml'")
    assert "b.toml: optimizer.lr: should" in cli("sweep", "a.toml", status=2).stderr


def test_a_dict_extends_a_file(save):
    result = gpurun.run({"extends": "base.toml", "train": {"epochs": 1}}, quiet=True)
    assert (result.steps, result.record["tags"]) == (2, ["paper"])
