"""After dynamic quantization a Linear's .weight is a method."""
import torch
import torch.nn as nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self , device):
        super().__init__()
        self.device = device
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x.to(self.device))


def export(device):
    net = Net(device).to(device)
    if device == "cpu":
        net = torch.ao.quantization.quantize_dynamic(net, {nn.Linear}, dtype=torch.qint8)
    return net


for name in ("cuda:0", "cpu"):
    assert export(name)(torch.ones(2, 4)).shape == (2, 4)
