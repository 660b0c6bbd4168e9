"""Another file hands the anchors to NumPy, so they must stay on the CPU."""
import torch
import torch.nn as nn
from report import describe

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.anchors = torch.tensor([[1.0, 2.0]])

    def forward(self, x):
        return self.fc(x) * self.anchors


heads = {"small": Head()}
assert heads["small"](torch.ones(2, 4)).shape == (2, 2)
for head in heads.values():
    head.to(device)
assert describe(heads, "anchors") == [1.5]
