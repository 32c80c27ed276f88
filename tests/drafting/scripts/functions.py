"""Functions and a guard, with a Dataset of its own, clipping and a rate for each step."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

device = "cuda" if torch.cuda.is_available() else "cpu"


class Points(Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, 4)
        self.y = (self.x[:, 0] + self.x[:, 1] > 0).long()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.01 * torch.randn(4), self.y[index]


class Net(nn.Module):
    def __init__(self, inputs, hidden=16, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, 2)
        )

    def forward(self, x):
        return self.layers(x)


def train(model, loader, loss_fn, optimizer, scheduler):
    model.train()
    for x, y in loader:
        loss = loss_fn(model(x.to(device)), y.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    return sum((model(x.to(device)).argmax(1).cpu() == y).sum() for x, y in loader)


if __name__ == "__main__":
    EPOCHS = 4
    train_set, val_set = random_split(Points(200), [160, 40])
    loaders = {
        "train": DataLoader(train_set, batch_size=16, shuffle=True, num_workers=1),
        "val": DataLoader(val_set, batch_size=16),
    }
    net = Net(4, hidden=32, dropout=0.1).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=0.05, epochs=EPOCHS, steps_per_epoch=len(loaders["train"])
    )
    for _ in range(EPOCHS):
        train(net, loaders["train"], nn.CrossEntropyLoss(label_smoothing=0.1), optimizer, scheduler)
        print(evaluate(net, loaders["val"]))
