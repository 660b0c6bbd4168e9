"""A trainer prepends a block with list +, which ModuleList refuses."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Disc(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(4, 4).to(device)]

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def grow(net):
    old = getattr(net, "blocks")
    setattr(net, "blocks", [nn.Linear(4, 4).to(device)] + old)


disc = Disc()
grow(disc)
assert disc(torch.ones(2, 4, device=device)).shape == (2, 4)
assert len(disc.blocks) == 2
