"""random.sample needs a real sequence, and a ModuleList is not one."""
import torch
import torch.nn as nn
import random

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class SuperNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.choices = [nn.Linear(4, 4).to(device) for _ in range(4)]

    def forward(self, x):
        for op in random.sample(self.choices, 2):
            x = op(x)
        return x


random.seed(0)
assert SuperNet()(torch.ones(2, 4, device=device)).shape == (2, 4)
