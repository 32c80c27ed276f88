"""What own_work.py measures against: python careful_loop.py EXPERIMENT_AS_JSON

It has fused Adam, channels-last, and for a Dataset two DataLoader workers that stay.
"""

import json
import sys
import time

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import users_code


def make(part):
    return getattr(users_code, part.pop("name").rpartition(":")[2])(**part)


def batches_of(rows, size, shuffle):
    if isinstance(rows, Dataset):
        loader = DataLoader(rows, size, shuffle, num_workers=2, persistent_workers=True)
        return lambda: loader
    inputs, labels = rows
    return lambda: ((inputs[i], labels[i]) for i in torch.randperm(len(labels)).split(size))


def main(experiment):
    torch.manual_seed(0)
    data, size = make(experiment["dataset"]), experiment["train"]["batch_size"]
    has_test = isinstance(data, tuple) and isinstance(data[0], Dataset)
    train = batches_of(data[0] if has_test else data, size, shuffle=True)
    test = batches_of(data[1], 1000, shuffle=False) if has_test else list
    model = make(experiment["model"])
    convolves = any(weight.ndim == 4 for weight in model.parameters())
    layout = torch.channels_last if convolves else torch.preserve_format
    model.to(memory_format=layout)
    optimizer, seconds = torch.optim.Adam(model.parameters(), fused=True), 0.0
    for _ in range(experiment["train"]["epochs"]):
        began = time.perf_counter()
        model.train()
        for inputs, labels in train():
            optimizer.zero_grad()
            F.cross_entropy(model(inputs.to(memory_format=layout)), labels).backward()
            optimizer.step()
        seconds += time.perf_counter() - began
        model.eval()
        with torch.no_grad():
            right = sum((model(inputs).argmax(1) == labels).sum() for inputs, labels in test())
        print(f"{right} test rows are right", file=sys.stderr)
    print(json.dumps({"seconds": {"train": seconds}}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
