"""Every Linear is swapped for a LoRA wrapper that has no .weight."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class LoRA(nn.Module):
    def __init__(self , base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 1, bias=False)
        self.up = nn.Linear(1, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)

    def forward(self, x):
        return self.proj(x.to(device))


net = Net()
for name, child in list(net.named_children()):
    if isinstance(child, nn.Linear):
        setattr(net, name, LoRA(child))
assert net.to(device)(torch.ones(2, 4)).shape == (2, 4)
