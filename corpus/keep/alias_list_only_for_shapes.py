"""The alias list is only asked for sizes in forward; the layers are looked up by name."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.l0 = nn.Linear(4, 4)
        self.l1 = nn.Linear(4, 2)
        self.order = [self.l0, self.l1]

    def forward(self, x):
        for i, spec in enumerate(self.order):
            x = getattr(self, f"l{i}")(x.view(-1, spec.in_features))
        return x


assert nn.DataParallel(Net().to(device))(torch.ones(4, 4)).shape == (4, 2)
