"""A graph net, whose batch is an object as torch_geometric's is."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader


@dataclass
class Graphs:
    """Several graphs, joined into one that has no edge between them."""

    x: Tensor
    edges: Tensor
    graph: Tensor
    """The graph that each node belongs to."""
    y: Tensor
    """The target, which gpurun finds by its name."""


class Net(nn.Module):
    def __init__(self, width: int = 16, layers: int = 2) -> None:
        super().__init__()
        self.embed = nn.Linear(2, width)
        self.layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(layers))
        self.head = nn.Linear(width, 2)

    def forward(self, batch: Graphs) -> Tensor:
        source, target = batch.edges
        nodes = self.embed(batch.x)
        for layer in self.layers:
            heard = torch.zeros_like(nodes).index_add(0, target, nodes[source])
            nodes = layer(torch.cat([nodes, heard], 1)).relu()
        index = batch.graph[:, None].expand_as(nodes)
        pooled = nodes.new_zeros(len(batch.y), nodes.shape[1])
        pooled = pooled.scatter_reduce(0, index, nodes, "amax")
        logits: Tensor = self.head(pooled)
        return logits


def ring() -> Graphs:
    """A ring with two marked nodes. Its class is whether they are neighbours."""
    count = int(torch.randint(6, 12, ()))
    label = torch.randint(2, (1,))
    second = 1 if label else int(torch.randint(2, count - 1, ()))
    x = 0.1 * torch.randn(count, 2)
    x[[0, second], 0] += 1
    nodes = torch.arange(count)
    one_way = torch.stack([nodes, nodes.roll(1)])
    edges = torch.cat([one_way, one_way.flip(0)], 1)
    return Graphs(x, edges, torch.zeros(count, dtype=torch.long), label)


def join(rows: list[Graphs]) -> Graphs:
    sizes = torch.tensor([len(row.x) for row in rows])
    starts = sizes.cumsum(0) - sizes
    return Graphs(
        x=torch.cat([row.x for row in rows]),
        edges=torch.cat([row.edges + start for row, start in zip(rows, starts, strict=True)], 1),
        graph=torch.arange(len(rows)).repeat_interleave(sizes),
        y=torch.cat([row.y for row in rows]),
    )


def loaders() -> tuple[DataLoader[Graphs], DataLoader[Graphs]]:
    train: Any = [ring() for _ in range(400)]
    test: Any = [ring() for _ in range(100)]
    return (
        DataLoader(train, batch_size=32, shuffle=True, collate_fn=join),
        DataLoader(test, batch_size=100, collate_fn=join),
    )
