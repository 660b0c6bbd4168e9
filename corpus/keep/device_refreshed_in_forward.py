"""self.device is overwritten from the input on each call, so helpers see the replica's device."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.device = torch.device("cuda:0")
        self.fc = nn.Linear(4, 4)

    def bias(self):
        return torch.ones(4, device=self.device)

    def forward(self, x):
        self.device = x.device
        return self.fc(x) + self.bias()


assert nn.DataParallel(Net().to(device))(torch.ones(4, 4)).shape == (4, 4)
