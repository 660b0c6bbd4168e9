"""The table is put back on the CPU by the caller, so its weight is no anchor for the GPU part."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Rec(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 4)
        self.mlp = nn.Sequential(nn.Linear(4, 1))

    def forward(self, ids):
        rows = self.table(ids)
        return self.mlp(rows.to(device))


net = Rec()
for name, child in net.named_children():
    if name != "table":
        child.to(device)
assert net(torch.tensor([1, 2])).shape == (2, 1)
