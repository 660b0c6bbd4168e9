"""A block is de-registered to freeze it, so a lookup by name no longer finds it."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = []
        for i in range(2):
            block = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
            setattr(self, f"block{i}", block)
            self.blocks.append(block)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def drop_last_block(net):
    del net.block1  # keep it out of the optimizer and the checkpoint


net = Net().to(device)
drop_last_block(net)
assert net(torch.ones(2, 4, device=device)).shape == (2, 4)
assert len(list(net.parameters())) == 2
