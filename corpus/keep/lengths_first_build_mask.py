"""The lengths come first and stay on the CPU, where the mask is built."""
import torch
import torch.nn as nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Pool(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, lengths, states):
        mask = torch.arange(states.size(1))[None] < lengths.unsqueeze(1)
        mask = mask.float().to(device)
        return (states * mask.unsqueeze(2)).sum(1)


pool = Pool()
for states, lengths in DataLoader(TensorDataset(torch.ones(2, 3, 4), torch.tensor([3, 1])), 2):
    assert pool(lengths, states.to(device)).sum().item() == 16
