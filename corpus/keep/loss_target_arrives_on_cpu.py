"""The first argument is the CPU label batch from the loader, not a device tensor."""
import torch
import torch.nn as nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Smooth(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, labels, logits):
        onehot = torch.zeros(labels.size(0), 3).scatter_(1, labels.unsqueeze(1), 1)
        onehot = onehot.to(device)
        return -(onehot * logits.log_softmax(1)).sum(1).mean()


fc, loss = nn.Linear(4, 3).to(device), Smooth()
for x, y in DataLoader(TensorDataset(torch.randn(4, 4), torch.tensor([0, 1, 2, 0])), 2):
    assert loss(y, fc(x.to(device))).item() > 0
