"""A main() with argparse, whose objects are its own variables."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden = nn.Linear(6, width)
        self.out = nn.Linear(width, 3)

    def forward(self, x):
        x = F.dropout(F.relu(self.hidden(x)), 0.1, self.training)
        return F.log_softmax(self.out(x), dim=1)


def points(count):
    x = torch.randn(count, 6)
    return TensorDataset(x, x[:, :3].argmax(1))


def one_epoch(args, model, loader, optimizer):
    for number, (data, target) in enumerate(loader):
        optimizer.zero_grad()
        loss = F.nll_loss(model(data), target)
        loss.backward()
        optimizer.step()
        if number % 5 == 0:
            print(loss.item())
            if args.once:
                break


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=25)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--once", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(1)
    train_loader = DataLoader(points(400), batch_size=args.batch_size, shuffle=True)
    test_loader = DataLoader(points(100), batch_size=100)
    model = Net(args.width)
    optimizer = torch.optim.Adadelta(model.parameters(), lr=2.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
    for _ in range(1, args.epochs + 1):
        one_epoch(args, model, train_loader, optimizer)
        scheduler.step()
    x, y = next(iter(test_loader))
    print((model(x).argmax(1) == y).float().mean())


if __name__ == "__main__":
    main()
