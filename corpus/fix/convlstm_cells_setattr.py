"""ConvLSTM cells are registered with setattr but called from a private list."""
import torch
import torch.nn as nn


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 2, 3, padding=1)

    def forward(self, x, h):
        return self.conv(torch.cat([x, h], 1)).tanh()


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self._cells = []
        for i in range(depth):
            name = "cell{}".format(i)
            cell = Cell()
            setattr(self, name, cell)
            self._cells.append(cell)

    def forward(self, x):
        for i in range(len(self._cells)):
            x = self._cells[i](x, torch.zeros_like(x))
        return x


net = Stack(2).cuda()
assert nn.DataParallel(net)(torch.randn(4, 2, 3, 3).cuda()).shape == (4, 2, 3, 3)
assert len(net.state_dict()) == 4
