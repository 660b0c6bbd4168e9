"""The box decoder is a child of a GPU model but is only given outputs already copied to the CPU."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Decode(nn.Module):
    def __init__(self):
        super().__init__()
        self.anchors = torch.tensor([[1.0, 2.0]])

    def forward(self, deltas):
        return deltas.exp() * self.anchors


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.decode = Decode()

    def forward(self, x):
        return self.fc(x)


net = Detector().to(device)
with torch.no_grad():
    deltas = nn.DataParallel(net)(torch.ones(4, 4))
assert net.decode(deltas.cpu()).numpy().shape == (4, 2)
