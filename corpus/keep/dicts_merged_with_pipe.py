"""The dict is merged with |, which a ModuleDict does not have."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = {"a": nn.Linear(4, 4).to(device)}
        self.private = {"b": nn.Linear(4, 4).to(device)}

    def forward(self, x):
        return sum(layer(x) for layer in (self.shared | self.private).values())


assert Net()(torch.ones(2, 4, device=device)).shape == (2, 4)
