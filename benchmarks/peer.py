"""The scripts that gpurun is measured against: python peer.py KIND WORKLOAD DEVICE DATA EPOCHS

plain      DataLoader + ToTensor, and the default optimizer
lightning  the same under Lightning's Trainer
tuned      the data held as tensors, a fused optimizer, and no host read in a step
compiled   tuned, under torch.compile

Each imports only what it needs, and scores the test rows as often as the experiment does.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from workloads import WORKLOADS

XOR = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([[0.0], [1], [1], [0]])


def make_model(work):
    if not work.widths:
        return nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
        )
    layers = [
        part for pair in itertools.pairwise(work.widths) for part in (nn.Linear(*pair), nn.ReLU())
    ]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def make_optimizer(work, model, **options):
    return getattr(torch.optim, work.optimizer)(model.parameters(), lr=work.lr, **options)


def loss_of(work):
    return F.cross_entropy if work.data else F.mse_loss


def hits(output, target):
    return ((output.argmax(1) if output.shape[1] > 1 else output >= 0.5) == target).sum()


def loaders(work, root):
    from torch.utils.data import DataLoader, TensorDataset

    sets = [TensorDataset(*XOR)] * 2
    if work.data:
        from torchvision import datasets, transforms

        kind = getattr(datasets, work.data)
        sets = [kind(root, train, transforms.ToTensor()) for train in (True, False)]
    return DataLoader(sets[0], work.batch, work.shuffle), DataLoader(sets[1], work.batch)


def tensors(work, root, prefix, device):
    if not work.data:
        return [tensor.to(device) for tensor in XOR]
    images, labels = (
        torch.frombuffer(
            bytearray(Path(root, work.data, "raw", f"{prefix}-{name}-ubyte").read_bytes()),
            dtype=torch.uint8,
            offset=offset,
        ).to(device)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.view(-1, 1, 28, 28).float().div_(255), labels.long()


def clock(device):
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def loop(work, model, optimizer, train_batches, test_batches, device, epochs):
    loss, training = loss_of(work), 0.0
    for epoch in range(1, epochs + 1):
        if epoch % work.evaluate_every == 1 or work.evaluate_every == 1:
            began = clock(device)
        for inputs, target in train_batches():
            optimizer.zero_grad()
            loss(model(inputs.to(device)), target.to(device)).backward()
            optimizer.step()
        if epoch % work.evaluate_every == 0 or epoch == epochs:
            training += clock(device) - began
            right = rows = total = 0
            with torch.no_grad():
                for inputs, target in test_batches():
                    output, target = model(inputs.to(device)), target.to(device)
                    right, rows = right + hits(output, target), rows + len(target)
                    total += loss(output, target) * len(target)
            print(f"epoch {epoch}: test loss {total / rows:.4f}", file=sys.stderr)
    return training, float(right / rows)


def plain(work, device, root, epochs):
    train, test = loaders(work, root)
    model = make_model(work).to(device)
    return loop(
        work, model, make_optimizer(work, model), lambda: train, lambda: test, device, epochs
    )


def tuned(work, device, root, epochs, prepare=lambda model: model):
    (inputs, targets), test = (tensors(work, root, prefix, device) for prefix in ("train", "t10k"))
    model = make_model(work).to(device)

    def train_batches():
        if not work.shuffle:
            return zip(inputs.split(work.batch), targets.split(work.batch), strict=True)
        order = torch.randperm(len(targets), device=device)
        return ((inputs[index], targets[index]) for index in order.split(work.batch))

    def test_batches():
        return zip(
            *(tensor.split(500 if work.widths else work.batch) for tensor in test), strict=True
        )

    optimizer = make_optimizer(work, model, fused=True)
    return loop(work, prepare(model), optimizer, train_batches, test_batches, device, epochs)


def compiled(*arguments):
    return tuned(*arguments, prepare=torch.compile)


def lightning(work, device, root, epochs):
    import lightning as pl

    class Module(pl.LightningModule):
        evaluating = 0.0

        def __init__(self):
            super().__init__()
            self.model = make_model(work)

        def training_step(self, batch):
            return loss_of(work)(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            output = self.model(batch[0])
            self.log("loss", loss_of(work)(output, batch[1]))
            self.log("accuracy", hits(output, batch[1]) / len(output))

        def on_validation_start(self):
            self.evaluating -= clock(device)

        def on_validation_end(self):
            self.evaluating += clock(device)

        def configure_optimizers(self):
            return make_optimizer(work, self.model)

    module, data = Module(), loaders(work, root)
    trainer = pl.Trainer(
        accelerator=device.partition(":")[0],
        devices=1,
        max_epochs=epochs,
        check_val_every_n_epoch=min(epochs, work.evaluate_every),
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    began = clock(device)
    trainer.fit(module, *data)
    return clock(device) - began - module.evaluating, float(trainer.callback_metrics["accuracy"])


if __name__ == "__main__":
    kind, name, device, root, epochs = sys.argv[1:]
    torch.manual_seed(0)
    peers = {"plain": plain, "lightning": lightning, "tuned": tuned, "compiled": compiled}
    seconds, accuracy = peers[kind](WORKLOADS[name], device, root, int(epochs))
    print(json.dumps({"seconds": {"train": seconds}, "metrics": {"test_accuracy": accuracy}}))
