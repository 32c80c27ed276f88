"""Tiny random checkpoints and a made-up table, so that no test needs a network."""

import csv
import os
import random

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

WORDS = {"glad": ["good", "great", "fine"], "sad": ["bad", "dull", "poor"]}
FILLERS = ["a", "the", "film", "plot", "is", "very", ",", "<", "b", ">"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    import huggingface_hub.constants

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPURUN_RUNS_DIR", str(tmp_path / "runs"))
    monkeypatch.setenv("GPURUN_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    draw = random.Random(0)
    with (tmp_path / "reviews.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        for number in range(60):
            label = list(WORDS)[number % 2]
            words = [*draw.choices(FILLERS, k=draw.randint(0, 9)), draw.choice(WORDS[label])]
            writer.writerow([number, " ".join(words), label])
    return tmp_path


@pytest.fixture
def checkpoint(folder):
    """Saves one of this family in ./tiny, as `save_pretrained` lays any out."""
    import tokenizers
    import torch
    import transformers

    def checkpoint(family="bert", kind=transformers.AutoModel, **settings):
        special = {"unk_token": "[UNK]", "eos_token": "[SEP]", "cls_token": "[CLS]"}
        special |= {} if family == "gpt2" else {"pad_token": "[PAD]"}
        words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *FILLERS, *WORDS["glad"], *WORDS["sad"]]
        vocabulary = {word: code for code, word in enumerate(words)}
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        if family != "gpt2":
            inner.post_processor = tokenizers.processors.TemplateProcessing(
                "[CLS] $A [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
            )
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, model_max_length=24, **special
        ).save_pretrained(folder / "tiny")
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 16, "hidden_dim": 16, "d_ff": 16, "d_kv": 8}
        ids = {"eos_token_id": 2, "bos_token_id": 0, "decoder_start_token_id": 1}
        config = transformers.AutoConfig.for_model(
            family, vocab_size=len(words), **sizes, **ids, **settings
        )
        if family != "gpt2":
            config.pad_token_id = 1
        torch.manual_seed(0)
        kind.from_config(config).save_pretrained(folder / "tiny")
        return folder / "tiny"

    return checkpoint
