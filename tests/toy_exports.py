"""Models and data for the tests of export."""

import numpy as np
import torch
from torch import nn

import gpurun


class Tokenized(nn.Module):
    """A small FT-Transformer: a token for each column, and one more that gathers the answer."""

    def __init__(self, data):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(data.input_shape[0], 8))
        self.cls = nn.Parameter(torch.randn(1, 1, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.head = nn.Linear(8, data.outputs)

    def forward(self, x):
        tokens = torch.cat([self.cls.expand(len(x), -1, -1), x[:, :, None] * self.weight], 1)
        return self.head(self.encoder(tokens)[:, 0])


class Odd(nn.Linear):
    """Does one thing, named by `way`, that a trace cannot follow."""

    def __init__(self, way: str):
        super().__init__(4, 3)
        self.way = way

    def forward(self, x):
        return getattr(self, self.way)(super().forward(x))

    def whole_number(self, y):
        return y.reshape(int(y.shape[0]), -1)

    def each_row(self, y):
        return torch.stack([row.softmax(0) for row in y])

    def large_batch(self, y):
        return y * 2 if len(y) > 100 else y

    def full_batch(self, y):
        return y * 2 if len(y) == 16 else y

    def chunks(self, y):
        return torch.cat([part - part.mean() for part in y.split(64)])

    def by_values(self, y):
        return y if y.sum() > 0 else -y

    def by_item(self, y):
        return y / max(1, round(y.max().item())) if y.max().item() > 1 else y

    def with_numpy(self, y):
        return y + torch.from_numpy(np.tanh(y.detach().numpy()))

    def one_row(self, y):
        return y * 2 if len(y) == 1 else y

    def not_in_onnx(self, y):
        return y + torch.special.bessel_j0(y.detach())


class Priced(nn.Module):
    """Takes padded token ids with their mask, and three numbers."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.head = nn.Linear(7, 2)

    def forward(self, ids, mask, cat):
        mean = (self.embedding(ids) * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)
        return self.head(torch.cat([mean, cat], 1))


def priced_inputs(rows, length):
    generator = torch.Generator().manual_seed(rows)
    lengths = torch.randint(1, length + 1, (rows, 1), generator=generator)
    return {
        "ids": torch.randint(9, (rows, length), generator=generator),
        "mask": torch.arange(length) < lengths,
        "cat": torch.randn(rows, 3, generator=generator),
    }


def priced(as_dict: bool):
    inputs = priced_inputs(32, 6)
    rows = []
    for row in range(32):
        named = {name: inputs[name][row] for name in ("cat", "mask", "ids")}
        if as_dict:
            rows.append({"id": row, **named, "label": row % 2})
        else:
            rows.append((named["ids"], named["mask"], named["cat"], row % 2))
    return gpurun.Data(train=rows, classes=["cheap", "dear"])
