"""The helper fills a constructor cache while the weights are still on the CPU."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.cache = {n: self.positions(n) for n in (2,)}

    def positions(self, n):
        return torch.arange(n).float().unsqueeze(1).to(device)

    def forward(self, x):
        return self.fc(x) + self.positions(x.size(0))


net = Net().to(device)
x = torch.ones(2, 4, device=device)
assert torch.allclose(net(x) - net.cache[2], net.fc(x), atol=1e-6)
