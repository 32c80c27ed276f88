"""All at the top level, with .cuda(), as in a Colab notebook."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

labels = torch.randint(3, (260,))
images = torch.randn(260, 1, 8, 8) + labels.view(-1, 1, 1, 1)
train_loader = DataLoader(TensorDataset(images[:200], labels[:200]), batch_size=20, shuffle=True)
test_loader = DataLoader(TensorDataset(images[200:], labels[200:]), batch_size=30)

model = nn.Sequential(
    nn.Conv2d(1, 4, 3),
    nn.BatchNorm2d(4),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.2),
    nn.Linear(144, 3),
).cuda()
criterion = nn.CrossEntropyLoss().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(3):
    for x, y in train_loader:
        x, y = x.cuda(), y.cuda()
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())

torch.save(model.state_dict(), "model.pt")
