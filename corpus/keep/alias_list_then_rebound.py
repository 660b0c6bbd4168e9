"""self.fc is replaced after the list was built, so a live lookup would find the new layer."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.fc = nn.Linear(4, 4)
        self.feature_layers = [self.stem, self.fc]

    def forward(self, x):
        for layer in self.feature_layers:
            x = layer(x)
        return x


def strip(net, names):
    for name in names:
        setattr(net, name, nn.Identity())


net = Encoder().to(device)
x = torch.ones(2, 4, device=device)
before = net(x)
strip(net, ["fc"])
assert torch.equal(net(x), before)
