"""parameters() is overridden to add the listed layers; registering them steps each one twice."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(2, 2)
        self.blocks = [nn.Linear(2, 2).to(device) for _ in range(2)]

    def parameters(self, recurse=True):
        yield from super().parameters(recurse)
        for block in self.blocks:
            yield from block.parameters()

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x


net = Net().to(device)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
before = net.blocks[1].bias.detach().clone()
net(torch.ones(1, 2, device=device)).sum().backward()
opt.step()
assert torch.allclose(net.blocks[1].bias, before - 0.1)
