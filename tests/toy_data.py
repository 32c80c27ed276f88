"""Data as scripts have it: loaders, samplers and streams, sound and faulty."""

import os
import random
import signal
import time
import types

import numpy as np
import torch
from torch import nn
from torch.utils import data as D

import gpurun


def rows(count=40):
    """Each row's first input is its number."""
    generator = torch.Generator().manual_seed(0)
    inputs, labels = torch.randn(count, 4, generator=generator), torch.arange(count) % 3
    inputs[:, 0] = torch.arange(count) / 64
    inputs[torch.arange(count), 1 + labels] += 2
    return inputs, labels


def numbers_in(batch):
    return (batch[0][:, 0] * 64).round().long().tolist()


class Rows(D.Dataset):
    def __init__(self, count=40, noise=0.0):
        (self.inputs, self.labels), self.noise = rows(count), noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = random.gauss(0, 1) + np.random.randn() + torch.randn(4) if self.noise else 0
        return self.inputs[index] + self.noise * noise, self.labels[index]


def noisy():
    return Rows(noise=0.1), Rows(20, noise=0.1)


class OwnGenerator(Rows):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(0)
        return self.inputs[index] + self.generator.random(), self.labels[index]


class FromFile(Rows):
    """Opens its file at the first read, and then seeks in it."""

    def __init__(self, path):
        super().__init__()
        self.path, self.file = path, None

    def __getitem__(self, index):
        self.file = self.file or open(self.path, "rb", buffering=0)  # noqa: SIM115, PTH123
        self.file.seek(16 * index)
        time.sleep(0.001)
        return torch.frombuffer(bytearray(self.file.read(16)), dtype=torch.float32), index % 3


class Noting(Rows):
    def __init__(self, path):
        super().__init__()
        self.file = open(path, "w+b", buffering=0)  # noqa: SIM115, PTH123

    def __getitem__(self, index):
        os.pwrite(self.file.fileno(), b"w" if D.get_worker_info() else b"-", index)
        return super().__getitem__(index)


class Faulty(Rows):
    """Goes wrong in a worker, for as long as the file `flag_path` exists."""

    def __init__(self, fault, flag_path):
        super().__init__()
        self.fault, self.flag_path, self.reads = fault, flag_path, 0

    def __getitem__(self, index):
        self.reads += bool(D.get_worker_info())
        if self.reads > 50 and os.path.exists(self.flag_path):  # noqa: PTH110
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hang":
                time.sleep(600)
            raise ValueError("the row is broken")
        return super().__getitem__(index)


class Backwards(D.Sampler):
    def __init__(self, dataset, skip=0):
        self.count = len(dataset) - skip

    def __iter__(self):
        return iter(range(self.count - 1, -1, -1))


class Uneven(D.Sampler):
    """Batches of any size, by a generator of its own, and so epochs of any length."""

    def __init__(self, dataset):
        self.count, self.generator = len(dataset), random.Random(1)

    def __iter__(self):
        left = self.generator.sample(range(self.count), self.count)
        while left:
            size = self.generator.randint(3, 14)
            yield left[:size]
            left = left[size:]


class Forever(D.Sampler):
    def __init__(self, labels):
        self.count = len(labels)

    def __iter__(self):
        while True:
            yield from torch.randperm(self.count).tolist()


class Doubling(D.DataLoader):
    def __iter__(self):
        return ((2 * inputs, labels) for inputs, labels in super().__iter__())


def _negated(items):
    inputs, labels = D.default_collate(items)
    return -inputs, labels


def _tag(worker):
    D.get_worker_info().dataset.inputs = D.get_worker_info().dataset.inputs + 1


def loader(kind, **options):
    dataset, (inputs, labels) = Rows(), rows()
    batches = D.BatchSampler(D.SequentialSampler(dataset), 7, drop_last=False)
    return {
        "plain": lambda: D.DataLoader(dataset, 7, **options),
        "tensors": lambda: D.DataLoader(D.TensorDataset(inputs, labels), 7, **options),
        "collate": lambda: D.DataLoader(dataset, 7, collate_fn=_negated),
        "sampler": lambda: D.DataLoader(dataset, 7, sampler=Backwards(dataset, 5), **options),
        "listed": lambda: D.DataLoader(D.TensorDataset(inputs, labels), 7, sampler=range(9, 30)),
        "batch_sampler": lambda: D.DataLoader(dataset, batch_sampler=Uneven(dataset), **options),
        "by_lists": lambda: D.DataLoader(dataset, None, sampler=batches, **options),
        "whole": lambda: D.DataLoader([dataset[each] for each in batches], None, **options),
        "subclass": lambda: Doubling(dataset, 7, **options),
        "init": lambda: D.DataLoader(dataset, 7, num_workers=1, worker_init_fn=_tag),
        "stream": lambda: D.DataLoader(Finite(), 7, **options),
        "sharded": lambda: D.DataLoader(Sharded(), 7, num_workers=2),
        "whole_stream": lambda: D.DataLoader(Finite(each=batches), None),
    }[kind]()


def loaders(kind, **options):
    return loader(kind, **options), loader(kind, **options)


def read_only_by_test_workers(path):
    return D.DataLoader(Rows(), 8), D.DataLoader(Noting(path), 8, num_workers=1)


def picked():
    """The usual way to validate: two samplers over one Dataset."""
    dataset = Rows()
    parts = (range(24), range(24, 34), range(34, 40))
    return tuple(D.DataLoader(dataset, 5, sampler=D.SubsetRandomSampler(p)) for p in parts)


class Finite(D.IterableDataset):
    def __init__(self, count=40, each=None):
        self.rows, self.each = Rows(count), each or range(count)

    def __iter__(self):
        return (self.rows[index] for index in self.each)


class Sharded(Finite):
    def __iter__(self):
        info = D.get_worker_info()
        own = self.each[info.id :: info.num_workers] if info else self.each
        return (self.rows[index] for index in own)


class Filtered(Finite):
    """Its epochs differ in length."""

    def __iter__(self):
        return (row for row in super().__iter__() if random.random() < 0.7)


class Shuffling(Finite):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return (self.rows[index] for index in self.generator.permutation(40))


class Counting(Finite):
    """The same at every look, until a pass has ended."""

    passes = 0

    def __len__(self):
        return 10**5

    def __iter__(self):
        yield from (
            (inputs + (index > 35) * self.passes, label)
            for index, (inputs, label) in enumerate(super().__iter__())
        )
        self.passes += 1


class Growing(Finite):
    """Each pass is longer than the last, and begins the same."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return (self.rows[index % 40] for index in range(40 * self.passes))


class Reshuffling(Finite):
    def __len__(self):
        return 10**5

    def __iter__(self):
        yield from super().__iter__()
        self.each = random.sample(self.each, 40)


class Endless(Finite):
    def __iter__(self):
        while True:
            yield self.rows[
                int(torch.randint(20, ())) + random.randrange(10) + np.random.randint(10)
            ]


class Unseeded(Finite):
    def __iter__(self):
        while True:
            yield self.rows[random.SystemRandom().randrange(40)]


class Positioned(Finite):
    """With `late`, its state is one row behind, as when a count follows the yield."""

    def __init__(self, late=False, log_path=None):
        super().__init__()
        self.late, self.log_path = late, log_path
        self.position, self.generator = 0, np.random.RandomState(0)

    def __iter__(self):
        while self.position < 40:
            if self.log_path:
                with open(self.log_path, "a") as log:  # noqa: PTH123
                    log.write(".")
            inputs, label = self.rows[self.position]
            self.position += not self.late
            yield inputs + self.generator.rand() / 1000, label
            self.position += self.late
        self.position = 0

    def state_dict(self):
        return {"position": self.position, "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.position = state["position"]
        self.generator.set_state(state["generator"])


class Once(D.IterableDataset):
    def __init__(self):
        self.rows = iter(Finite())

    def __iter__(self):
        return self.rows


class Cursor(D.IterableDataset):
    """Goes back to its start only once it has reached its end."""

    at = 0

    def __iter__(self):
        while self.at < 40:
            self.at += 1
            yield Rows()[self.at - 1]
        self.at = 0


class Wandering(D.IterableDataset):
    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield torch.full((4,), self.at / 1000), self.at % 3


READY_MADE = D.DataLoader(Wandering(), batch_size=16)


class _Listed(D.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter([self.rows[n] for n in range(len(self.rows))])


def parted_at_random():
    order = np.random.default_rng().permutation(40).tolist()
    return _Listed(D.Subset(Rows(), order[:30])), D.Subset(Rows(), order[30:])


def streams(train, validation="Finite"):
    return gpurun.Data(train=globals()[train](), validation=globals()[validation]())


def linear():
    return nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 3))


class Logged(Rows):
    """Adds a dot to a file for each row that is read, in any process."""

    def __init__(self, log_path, form):
        super().__init__()
        self.log_path, self.form = log_path, form

    def __getitem__(self, index):
        with open(self.log_path, "a") as log:  # noqa: PTH123
            log.write(".")
        inputs, label = super().__getitem__(index)
        return {
            "pairs": (inputs, int(label)),
            "dicts": {"input": inputs, "label": label},
            "uneven": (inputs[: 1 + index % 4].clone(), label),
            "objects": Graph(inputs=inputs.numpy().copy(), label=label),
        }[self.form]


class Graph(types.SimpleNamespace):
    def __call__(self):
        return iter(vars(self).items())


def _doubled_in_place(items):
    for item in items:
        item.inputs *= 2
    return D.default_collate([(item.inputs, item.label) for item in items])


def _padded_in_place(items):
    inputs = [nn.functional.pad(inputs.mul_(2), (0, 4 - len(inputs))) for inputs, _ in items]
    return torch.stack(inputs), torch.stack([label for _, label in items])


def logged(log_path, form):
    collate = {"uneven": _padded_in_place, "objects": _doubled_in_place}.get(form)
    return gpurun.Data(train=Logged(log_path, form), collate=collate)
