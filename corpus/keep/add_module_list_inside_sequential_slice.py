"""Cells are registered with add_module and listed; the whole model is pickled and reloaded."""
import io
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = []
        for i in range(3):
            cell = nn.Linear(4, 4)
            self.add_module("cell%d" % i, cell)
            self.cells.append(cell)

    def forward(self, x):
        for cell in self.cells[:-1]:
            x = torch.tanh(cell(x))
        return self.cells[-1](x)


net = Stack().to(device)
x = torch.ones(2, 4, device=device)
blob = io.BytesIO()
torch.save(net, blob)
blob.seek(0)
assert torch.equal(torch.load(blob, weights_only=False)(x), net(x))
net.cells = net.cells[:2]
assert torch.equal(net(x), net.cell1(torch.tanh(net.cell0(x))))
