import csv
import importlib.util
import json
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tomli_w
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gpurun
from gpurun.cli import cli
from gpurun.testing import check_plugin

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
FILE = {
    "model": {"name": "transformer", "checkpoint": "./tiny"},
    "dataset": {"name": "text", "path": "reviews.csv"},
    "device": "cpu",
    "train": {"epochs": 2, "batch_size": 16},
}


def run(**overrides):
    keys = {key.replace("__", "."): value for key, value in overrides.items()}
    return gpurun.run(FILE, keys, quiet=True)


def finished(*arguments, status=0):
    done = CliRunner().invoke(cli, list(map(str, arguments)))
    assert done.exit_code == status, done.stderr
    return done


def in_a_new_process(*arguments, status=0):
    """This one has read the hub's address already, and may hold a checkpoint in memory."""
    call = [sys.executable, "-m", "gpurun", *map(str, arguments)]
    done = subprocess.run(call, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done


def command(*arguments):
    return json.loads(finished(*arguments, "--json").stdout)


def rows():
    with Path("reviews.csv").open(newline="") as file:
        return [(row["text"], row["label"]) for row in csv.DictReader(file)]


def test_it_keeps_the_contract(checkpoint):
    folder = checkpoint()
    options = {
        "transformer": {"checkpoint": folder},
        "text": {"path": "reviews.csv", "checkpoint": folder},
    }
    batch = torch.tensor([[0, 5, 6, 2], [0, 7, 2, 1]]), torch.tensor([0, 1])
    data = gpurun.DataInfo(input_shape=(4,), outputs=2)
    check_plugin("gpurun-transformers", options=options, data=data, batch=batch)


def test_it_trains_as_a_plain_loop_does(checkpoint):
    folder = checkpoint(kind=AutoModelForSequenceClassification, **NO_DROPOUT)
    result = run(dataset__test_fraction=0, train__shuffle=False, train__precision="fp64")

    model = AutoModelForSequenceClassification.from_pretrained(folder).double().train()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-5)
    for start in [0, 16, 32, 48] * 2:
        texts, labels = zip(*rows()[start : start + 16], strict=True)
        batch = tokenizer(list(texts), padding=True, return_tensors="pt")
        optimizer.zero_grad()
        model(
            **batch, labels=torch.tensor([label == "sad" for label in labels]).long()
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    trained = load_file(result.path / "model.safetensors")
    torch.testing.assert_close(trained, model.state_dict(), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "gpt2", "t5"])
def test_padding_changes_no_answer_in_any_family(checkpoint, family, freeze):
    folder = checkpoint(family)
    result, tokenizer = run(model__freeze=freeze), AutoTokenizer.from_pretrained(folder)
    assert any("body runs once" in note for note in result.record["notes"]) == freeze
    shutil.rmtree(folder)
    model = gpurun.load(result)
    short, long = (torch.tensor(tokenizer(text).input_ids) for text in ("bad", "a very good plot"))
    padded = torch.nn.utils.rnn.pad_sequence([short, long], True, model.config.pad_token_id)
    alone, together = (getattr(out := model(ids), "logits", out) for ids in (short[None], padded))
    torch.testing.assert_close(alone[0], together[0])


def test_kept_features_give_the_same_head_and_unfreeze_trains_the_body(checkpoint):
    original = load_file(checkpoint() / "model.safetensors")
    name = "encoder.layer.0.output.dense.weight"
    for callbacks in ([], ["unfreeze"]):
        kept, plain = (
            load_file(
                run(
                    model__freeze=True,
                    train__cache=cache,
                    train__precision="fp64",
                    callbacks=callbacks,
                ).path
                / "model.safetensors"
            )
            for cache in ("auto", False)
        )
        torch.testing.assert_close(kept, plain, rtol=1e-6, atol=1e-8)
        assert torch.equal(kept[f"base_model.{name}"].float(), original[name]) == (not callbacks)


@pytest.mark.slow
def test_a_run_needs_nothing_of_its_checkpoint(checkpoint, folder):
    original = checkpoint()
    whole, first = run(train__epochs=3), run(train__epochs=1)
    tokenizer = AutoTokenizer.from_pretrained(original)
    shutil.rmtree(original)
    moved = shutil.move(first.path, folder / "moved")

    longer = in_a_new_process("resume", moved, "--set", "train.epochs=3", "--json").stdout
    assert json.loads(longer)["weights_sha256"] == whole.weights_sha256

    sentence = "a good film , the plot is " + "very " * 80
    answers = command("predict", moved, sentence, "reviews.csv")
    assert [each["input"] for each in answers[:2]] == [sentence, "reviews.csv:2"]
    texts = [sentence, *(text for text, _ in rows())]
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    logits = gpurun.load(whole)(**batch).logits
    chances = torch.tensor([each["probabilities"]["sad"] for each in answers])
    torch.testing.assert_close(chances, logits.softmax(1)[:, 1])

    command("export", moved, "-o", "model.pt2")
    exported = torch.export.load("model.pt2").module()
    torch.testing.assert_close(exported(batch.input_ids), logits)

    scored = run(start_from=str(moved), train__epochs=0)
    assert scored.metrics["test_loss"] == pytest.approx(whole.metrics["test_loss"])


def test_a_frozen_run_is_a_start_for_the_whole_model(checkpoint):
    checkpoint()
    frozen = run(model__freeze=True)
    scored = run(start_from=frozen.id, train__epochs=0)
    assert scored.metrics["test_loss"] == pytest.approx(frozen.metrics["test_loss"])


def test_a_head_that_knows_the_classes_keeps_their_meaning(checkpoint):
    folder = checkpoint(kind=AutoModelForSequenceClassification, id2label={0: "SAD", 1: "GLAD"})
    ids = torch.tensor([[0, 5, 6, 2]])
    own = AutoModelForSequenceClassification.from_pretrained(folder)(ids).logits
    torch.testing.assert_close(gpurun.load(run(train__epochs=0))(ids).logits, own.flip(1))


def test_the_report_shows_the_worst_texts_as_text(checkpoint):
    checkpoint()
    Path("test.csv").write_text("text,label\n<b> good,glad\n<b> good,SAD\n" + "bad,sad\n" * 20)
    result = run(dataset__test_path="test.csv")
    command("report", result.id, "-o", "report.html")
    assert "&lt;b&gt; good</p>" in Path("report.html").read_text()

    held_out = run(dataset__test_fraction=0, train__validation=0.3)
    part = json.loads((held_out.path / "evaluation.json").read_text())
    assert part["mistakes"]
    assert all((m["text"], part["classes"][m["target"]]) in rows() for m in part["mistakes"])


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_weights(checkpoint):
    checkpoint()
    lines = ["Reviews 2024", "Label;Text", *(f"{label.title()} ;{text}" for text, label in rows())]
    Path("saved.csv").write_text("\r\n".join([*lines, ";no class", ";"]), encoding="utf-16")
    saved = run(dataset__path="saved.csv")
    assert saved.weights_sha256 == run().weights_sha256
    assert any("Dropped 1 of" in note for note in saved.record["notes"])


def test_quotes_between_tabs_and_commas_in_a_lone_column_are_text(folder):
    texts = ['"a good film', "the plot", 'is very bad"', '"good" is poor', "a, b"]
    lines = [f"{text}\t{number % 2}" for number, text in enumerate(texts)]
    (folder / "a.tsv").write_text(
        "\n".join(["# reviews", "text\tlabel", *lines, '"a ""fine"" b"\t1'])
    )
    table = gpurun.read_table(folder / "a.tsv", ["text"], labels=["label"])
    assert table.columns["text"] == [*texts, 'a "fine" b']
    (folder / "one.csv").write_text('text\na, b\n"c,\nd"\nTotal\n')
    assert gpurun.read_table(folder / "one.csv", ["text"]).columns["text"] == [
        "a, b",
        "c, d",
        "Total",
    ]


def test_predict_reads_another_dialect_and_tells_a_missing_file_from_a_text(checkpoint):
    checkpoint()
    lines = ["text;label", *(f"{text};{label}" for text, label in rows())]
    Path("semicolons.csv").write_text("\n".join(lines))
    result = run(dataset__path="semicolons.csv", dataset__delimiter=";")
    assert len(command("predict", result.id, "reviews.csv", "Hmm...okay")) == 61
    refused = finished("predict", result.id, "my reviews.csv", status=2)
    assert "give it as a row of values" in refused.stderr


def test_another_checkpoints_tokenizer_is_noticed(checkpoint, folder):
    other = shutil.copytree(checkpoint(), folder / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace('"good"', '"nice"'))
    with pytest.raises(gpurun.InputError, match=r"other is not that of .*tiny"):
        run(dataset__checkpoint="./other")
    swapped = run(start_from=run().id, dataset__checkpoint="./other")
    assert "the tokenizer is another" in " ".join(swapped.record["notes"])


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_a_whole_model_can_be_frozen_afterwards(checkpoint, family):
    checkpoint(family)
    later = run(start_from=run().id, model__freeze=True)
    assert "runs at every step" in " ".join(later.record["notes"])


def test_a_text_may_spell_a_special_token_and_padding_stays_on_the_right(checkpoint):
    folder = checkpoint("t5")
    AutoTokenizer.from_pretrained(folder, padding_side="left").save_pretrained(folder)
    Path("more.csv").write_text(Path("reviews.csv").read_text() + "60,a [SEP] b,sad\n")
    result = run(dataset__path="more.csv", dataset__test_fraction=0.1)
    assert json.loads((result.path / "data.json").read_text())["state"]["padding_side"] == "right"
    assert all(
        (row["input"][0], row["target"]) in [*rows(), ("a [SEP] b", "sad")]
        for row in result.predictions
    )


def test_an_own_model_takes_the_ids(checkpoint):
    checkpoint()
    Path("bag.py").write_text(
        "from torch import nn\n"
        "def bag(data):\n"
        "    tokens, padding = data.extra['tokens'], data.extra['padding_id']\n"
        "    return nn.EmbeddingBag(tokens, 2, padding_idx=padding)\n"
    )
    own = {"model": "bag.py:bag", "optimizer.lr": 0.3, "train.epochs": 20}
    result = gpurun.run(FILE, own | {"dataset.checkpoint": "./tiny"}, quiet=True)
    assert result.metrics["test_accuracy"] > 0.9
    with pytest.raises(gpurun.InputError, match=r"dataset\.checkpoint: is required"):
        gpurun.run(FILE, own, quiet=True)


def test_a_folder_is_relative_to_the_file_and_long_texts_are_counted(checkpoint, monkeypatch):
    checkpoint()
    (file := Path("here.toml").absolute()).write_text(tomli_w.dumps(FILE))
    cut = sum(len(text.split()) + 2 > 8 for text, _ in rows())
    monkeypatch.chdir("tiny")
    result = gpurun.run(file, {"dataset.max_tokens": 8, "dataset.test_fraction": 0}, quiet=True)
    assert f"{cut} of the 60 train texts are cut to 8" in " ".join(result.record["notes"])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model__checkpoint": "some/model"}, "GPURUN_OFFLINE.*hf download some/model"),
        ({"model__checkpoint": "./tinny"}, "no folder .*tinny"),
        ({"dataset__text": "txt"}, "Did you mean 'text'"),
        ({"dataset__target": "id"}, "60 different values"),
        ({"dataset__max_tokens": 25}, "at most 24"),
    ],
)
def test_errors(checkpoint, overrides, cause):
    checkpoint()
    with pytest.raises(gpurun.InputError, match=cause):
        run(**overrides)


@pytest.mark.slow
def test_offline_asks_the_hub_nothing_and_a_failed_download_says_what_to_fetch(folder, monkeypatch):
    asked = []

    class EmptyHub(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            asked.append(self.path)

    Path("hub.toml").write_text(tomli_w.dumps(FILE).replace("./tiny", "some/model"))
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(folder / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "GPURUN_OFFLINE forbids" in in_a_new_process("exp", "hub.toml", status=2).stderr
        assert not asked
        monkeypatch.delenv("GPURUN_OFFLINE")
        assert "hf download some/model" in in_a_new_process("exp", "hub.toml", status=1).stderr
        assert asked
        hub.shutdown()


def test_the_models_positions_limit_a_tokenizer_that_allows_more(checkpoint):
    checkpoint("roberta", max_position_embeddings=10)
    assert "cut to 8 tokens" in " ".join(run().record["notes"])


def test_an_incomplete_checkpoint_is_refused(checkpoint):
    folder = checkpoint()
    transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2).save_pretrained(folder)
    with pytest.raises(gpurun.InputError, match=r"lacks 16 of the weights"):
        run()
    for file in checkpoint().glob("tokenizer*"):
        file.unlink()
    with pytest.raises(gpurun.InputError, match="tokenizer"):
        run()


class AsOnACard(gpurun.Callback):
    """Has transformers choose kernels for CUDA, at each switch to training or evaluation."""

    def on_start(self, run):
        for module in run.model.modules():
            module._kernels_device = torch.device("cuda")


@pytest.mark.parametrize("freeze", [False, True])
def test_no_kernel_is_asked_of_the_hub(checkpoint, monkeypatch, freeze):
    asked = []

    def refuse(repository):
        asked.append(repository)
        raise FileNotFoundError

    # The oldest transformers does not bring this package, and then has no way to ask.
    if importlib.util.find_spec("kernels"):
        monkeypatch.setattr("kernels.LayerRepository.load", refuse)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    checkpoint()
    settings = {"model__freeze": freeze, "callbacks": [AsOnACard], "train__cache": False}
    whole = run(**settings)
    resumed = gpurun.resume(run(train__epochs=1, **settings), {"train.epochs": 2}, quiet=True)
    assert asked == []
    assert resumed.weights_sha256 == whole.weights_sha256


@pytest.mark.parametrize(
    "attention", ["kernels-community/flash-attn2", "flash_attention_2", "eager"]
)
def test_a_checkpoints_choice_of_kernel_changes_neither_a_new_nor_a_resumed_run(
    checkpoint, attention
):
    file = checkpoint() / "config.json"
    usual = run()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attn_implementation": attention}))
    resumed = gpurun.resume(run(train__epochs=1), {"train.epochs": 2}, quiet=True)
    assert run().weights_sha256 == usual.weights_sha256
    assert resumed.weights_sha256 == usual.weights_sha256


@pytest.mark.parametrize("kind", ["copies", "authors"])
def test_texts_that_belong_together_stay_on_one_side(checkpoint, kind):
    checkpoint()
    with Path("reviews.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label", "author_id"])
        for number in range(140):
            unit = number % 20
            is_copy = kind == "copies"
            text = f"review {unit if is_copy else number}"
            writer.writerow([text, "ab"[unit % 2], number if is_copy else unit])
    result = run(train__epochs=1, train__validation=0.25)
    assert result.record["data"]["rows"] == {"train": 84, "validation": 28, "test": 28}
    said = "120 copies" if kind == "copies" else "4 of 20 groups"
    assert said in " ".join(result.record["notes"])
