"""Callbacks as users write them, for experiments to name."""

import os
import random
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

import gpurun


class Averaged(gpurun.Callback):
    """Scores and saves a running average of the weights."""

    def __init__(self):
        self.average = {}

    def on_start(self, run):
        if not self.average:
            self.average = {i: p.detach().clone() for i, p in enumerate(run.model.parameters())}

    def on_step(self, run):
        for i, parameter in enumerate(run.model.parameters()):
            self.average[i].lerp_(parameter.detach(), 0.25)

    @contextmanager
    def scoring(self, run):
        live = [p.detach().clone() for p in run.model.parameters()]
        for i, parameter in enumerate(run.model.parameters()):
            parameter.detach().copy_(self.average[i])
        yield
        for parameter, kept in zip(run.model.parameters(), live, strict=True):
            parameter.detach().copy_(kept)

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class Sampler(gpurun.Callback):
    """Draws from every generator, and runs the model."""

    reads_only = True

    def on_step(self, run):
        run.log(draw=torch.rand(()) + random.random() + np.random.rand())

    def on_evaluation(self, run):
        inputs, _ = next(run.batches("test"))
        run.log(spread=run.model(inputs).std())
        run.log_text("<b>keys</b>", f"<script>{sorted(run.metrics)}</script>")
        run.log_images("samples/noise", torch.rand(5, 3, 4, 6))

    def on_finish(self, run):
        run.log(last_step=run.step)


class Meddler(gpurun.Callback):
    """Changes the weights, the optimizer and the layers' modes, and says so only once."""

    def on_step(self, run):
        first = next(run.model.parameters())
        first.detach().add_(torch.randn(first.shape).to(first.device), alpha=1e-3)
        if run.step == 2:
            run.optimizers["default"].param_groups[0].update(lr=0.003, weight_decay=0.1)
        if run.step == 4:
            run.model.body[1].eval()
            run.model.head.requires_grad_(False)

    def on_evaluation(self, run):
        run.model.eval()


class HalvesTheRate(gpurun.Callback):
    def on_evaluation(self, run):
        group = run.optimizers["default"].param_groups[0]
        group["lr"] /= 2
        if "momentum" in group:
            group["momentum"] = 0.5


class Stops(gpurun.Callback):
    reads_only = True

    def __init__(self, step, rank="0"):
        self.step, self.rank = step, rank

    def on_step(self, run):
        if run.step == self.step and os.environ.get("RANK", "0") == self.rank:
            run.stop("seen enough")


class Raises(gpurun.Callback):
    """In one method, at one step, while the variable RAISE is set to this rank."""

    reads_only = True

    def __init__(self, method, step):
        self.method, self.step = method, step

    def attempt(self, method, run):
        is_this_rank = os.environ.get("RAISE") == os.environ.get("RANK", "0")
        if (method, run.step) == (self.method, self.step) and is_this_rank:
            raise KeyError("a typo")

    def on_start(self, run):
        self.attempt("on_start", run)

    def on_step(self, run):
        self.attempt("on_step", run)

    def on_evaluation(self, run):
        self.attempt("on_evaluation", run)

    def scoring(self, run):
        self.attempt("scoring", run)
        yield

    def on_finish(self, run):
        self.attempt("on_finish", run)


class KillsOnce(gpurun.Callback):
    reads_only = True

    def __init__(self, step, mark_path):
        self.step, self.mark = step, Path(mark_path)

    def on_step(self, run):
        if run.step == self.step and not self.mark.exists():
            self.mark.touch()
            signal.raise_signal(signal.SIGKILL)
