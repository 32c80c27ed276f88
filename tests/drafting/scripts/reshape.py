"""A reshape in the loop, and a model that reads the global `device`."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = torch.device("cuda")
steps, inputs, hidden_size, num_epochs = 6, 5, 16, 4

labels = torch.randint(2, (240,))
pictures = torch.randn(240, 1, steps, inputs) + labels.view(-1, 1, 1, 1)
train_loader = DataLoader(TensorDataset(pictures[:200], labels[:200]), 20, shuffle=True)
test_loader = DataLoader(TensorDataset(pictures[200:], labels[200:]), 20)


class Recurrent(nn.Module):
    def __init__(self, input_size, hidden_size, classes):
        super().__init__()
        self.gru = nn.GRU(input_size, hidden_size, batch_first=True)
        self.out = nn.Linear(hidden_size, classes)

    def forward(self, x):
        start = torch.zeros(1, x.size(0), self.gru.hidden_size).to(device)
        return self.out(self.gru(x, start)[0][:, -1])


model = Recurrent(inputs, hidden_size, 2).to(device)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for _ in range(num_epochs):
    for images, targets in train_loader:
        images = images.reshape(-1, steps, inputs).to(device)
        loss = criterion(model(images), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
