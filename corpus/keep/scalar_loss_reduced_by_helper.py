"""The per-replica losses are reduced in a dict comprehension before backward."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)

    def forward(self, x, y):
        return {"ce": F.cross_entropy(self.fc(x), y), "l2": self.fc.weight.norm(), "aux": None}


model = nn.DataParallel(Net().to(device))
losses = model(torch.ones(4, 4), torch.tensor([0, 1, 0, 1]))
for key in ("ce", "l2"):
    losses[key] = losses[key].mean()
losses["ce"].backward()
assert losses["l2"].item() > 0
