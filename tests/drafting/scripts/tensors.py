"""Tensors with no loader, which the loop slices."""

import numpy as np
import torch
from torch import nn

X = np.random.randn(250, 5)
y = (X[:, 0] - X[:, 1] > 0).astype(int)
X_train, X_test = torch.FloatTensor(X[:200]), torch.FloatTensor(X[200:])
y_train, y_test = torch.FloatTensor(y[:200]), torch.FloatTensor(y[200:])

model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1), nn.Sigmoid())
loss_fn = nn.BCELoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
n_epochs = 5
batch_size = 32

for _ in range(n_epochs):
    order = torch.randperm(X_train.size(0))
    for start in range(0, len(X_train), batch_size):
        rows = order[start : start + batch_size]
        loss = loss_fn(model(X_train[rows]).squeeze(), y_train[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

print(((model(X_test).squeeze() > 0.5) == y_test).float().mean())
