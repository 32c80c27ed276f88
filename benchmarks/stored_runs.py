"""What it costs to keep enough to check a run, and what a run with frozen weights writes."""

import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import gpurun
from timing import EXPERIMENTS, timed

CHECKPOINT = "distilbert/distilgpt2"
TURNS = 5


def keeping_seconds():
    """Prints the time that mnist.toml spends on rows, answers, attributes, versions and secrets."""
    from gpurun.checks import answers
    from gpurun.config.experiment import Experiment
    from gpurun.contract import secrets
    from gpurun.model import attributes
    from gpurun.store import frozen_weights, provenance

    spent = []

    def count(owner, name):
        function = getattr(owner, name)

        @functools.wraps(function)
        def counted(*arguments, **keywords):
            began = time.perf_counter()
            result = function(*arguments, **keywords)
            spent.append(time.perf_counter() - began)
            return result

        setattr(owner, name, counted)

    count(answers, "choose_rows")
    count(answers.Probe, "record")
    count(attributes, "_slots")
    count(Experiment, "snapshot")
    count(frozen_weights, "set_apart")
    count(provenance, "versions")
    count(secrets, "masked")
    gpurun.run(EXPERIMENTS / "mnist.toml", quiet=True)
    print(sum(spent))


class Lora(nn.Module):
    def __init__(self, frozen, rank=8):
        super().__init__()
        inputs, outputs = frozen.weight.shape
        self.frozen = frozen
        self.down = nn.Parameter(torch.randn(inputs, rank) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(rank, outputs))

    def forward(self, x):
        return self.frozen(x) + x @ self.down @ self.up


def adapted():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT).requires_grad_(False)
    for block in model.transformer.h:
        block.attn.c_attn = Lora(block.attn.c_attn)
    return model


def next_token_loss(model, batch):
    return model(batch[0], labels=batch[0]).loss


def megabytes(files):
    return sum(file.stat().st_size for file in files if file.is_file()) / 1e6


def lora_sizes():
    """Trains LoRA for three steps with a save after each, and prints what each save wrote."""
    with tempfile.TemporaryDirectory() as root:
        seen = {}

        class Watch(gpurun.Callback):
            reads_only = True

            def on_step(self, run):
                files = {file: file.stat().st_mtime_ns for file in Path(root).rglob("*")}
                new = [file for file, changed in files.items() if seen.get(file) != changed]
                new = [file for file in new if "previous" not in file.name]
                print(f"written before step {run.step}: {megabytes(new):.1f} MB")
                seen.update(files)

        tokens = torch.utils.data.TensorDataset(torch.randint(50_000, (16, 64)))
        train = {"steps": 4, "batch_size": 4, "objective": next_token_loss}
        job = {"model": adapted, "dataset": tokens, "callbacks": [Watch()], "train": train}
        overrides = {"train.checkpoint_every_seconds": 1e-9}
        result = gpurun.run(job, overrides, runs_dir=root, quiet=True)
        whole = megabytes(result.path.rglob("*"))
        weights = megabytes([result.path / "model.safetensors"])
        print(f"finished: {whole:.1f} MB, {whole / weights:.3f} times its model.safetensors")
        gpurun.load(result)


def main():
    runs = [timed([sys.executable, __file__, "keeping"]) for _ in range(TURNS)]
    spent = statistics.median(run.result for run in runs)
    total = statistics.median(run.seconds for run in runs)
    print(f"keeping in mnist.toml: {spent * 1e3:.0f} ms of {total:.1f} s, {spent / total:.1%}")
    lora_sizes()


if __name__ == "__main__":
    if sys.argv[1:] == ["keeping"]:
        keeping_seconds()
    else:
        main()
