"""The attribute is one layer or a list of them, told apart by isinstance(list)."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self , classes):
        super().__init__()
        if isinstance(classes, int):
            self.head = nn.Linear(4, classes).to(device)
        else:
            self.head = [nn.Linear(4, n).to(device) for n in classes]

    def forward(self, x):
        if isinstance(self.head, list):
            return torch.cat([h(x) for h in self.head], 1)
        return self.head(x)


x = torch.ones(2, 4, device=device)
assert Net([2, 3])(x).shape == (2, 5)
assert Net(3)(x).shape == (2, 3)
