"""Mending the attribute reads must not hide that the checkpoint does not load."""
import io

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        return self.fc(x)


def fit(net, file):
    print(net.fc)
    net(torch.ones(8, 4).cuda()).sum().backward()
    torch.save(net.state_dict(), file)


file = io.BytesIO()
fit(nn.DataParallel(Net().cuda()), file)
file.seek(0)
Net().load_state_dict(torch.load(file))
