"""Registering the identity basis lets the init loop overwrite it."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.basis = nn.Parameter(torch.eye(4)).cuda()
        self.fc = nn.Linear(4, 2)
        for p in self.parameters():
            nn.init.uniform_(p, -0.1, 0.1)

    def forward(self, x):
        return self.fc(x @ self.basis)


net = Net().cuda()
x = torch.ones(2, 4).cuda()
assert torch.allclose(net(x), net.fc(x))
