"""A plugin with a loss, a metric, an optimizer, a scheduler and a callback."""

import gpurun


class FocalOptions(gpurun.Options):
    gamma: float = 2.0
    """How much the easy rows are discounted."""


def focal(options, data):
    from torch.nn import functional as F

    def loss(output, target):
        each = F.cross_entropy(output, target, reduction="none")
        return ((1 - (-each).exp()) ** options.gamma * each).mean()

    return loss


def top_2(options, data):
    return lambda outputs, targets: (
        (outputs.topk(2).indices == targets[:, None]).any(1).float().mean()
    )


class RmspropOptions(gpurun.Options):
    lr: float = 0.01


def rmsprop(options, parameters):
    import torch

    return torch.optim.RMSprop(parameters, lr=options.lr)


def inverse_root(options, plan):
    return lambda step, base: base / (1 + step / plan.steps_per_epoch) ** 0.5


class UnitRows(gpurun.Callback):
    def __init__(self, options):
        pass

    def on_step(self, run):
        for weight in run.model.parameters():
            if weight.ndim > 1:
                weight.detach().renorm_(2, 0, 1.0)


@gpurun.hookimpl
def gpurun_losses():
    return [
        gpurun.Component(
            name="focal", summary="For rare classes", options=FocalOptions, build=focal
        )
    ]


@gpurun.hookimpl
def gpurun_metrics():
    return [
        gpurun.Component(name="top-2", summary="Right in two tries", direction="max", build=top_2)
    ]


@gpurun.hookimpl
def gpurun_optimizers():
    return [
        gpurun.Component(name="rmsprop", summary="RMSprop", options=RmspropOptions, build=rmsprop)
    ]


@gpurun.hookimpl
def gpurun_schedulers():
    return [gpurun.Component(name="inverse-root", summary="A slow decay", build=inverse_root)]


@gpurun.hookimpl
def gpurun_callbacks():
    return [gpurun.Component(name="unit-rows", summary="Caps each unit's weights", build=UnitRows)]
