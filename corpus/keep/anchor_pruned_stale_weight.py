"""Pruning makes .weight a plain tensor that stays on the CPU until the next call."""
import torch
import torch.nn as nn
import torch.nn.utils.prune as prune

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        x = x.to(device)
        return self.fc(x)


net = Net()
targets = [(m, "weight") for m in net.modules() if isinstance(m, nn.Linear)]
prune.global_unstructured(targets, pruning_method=prune.L1Unstructured, amount=0.5)
assert net.to(device)(torch.ones(2, 4)).shape == (2, 4)
