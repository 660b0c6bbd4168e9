"""The stored callables never touch the module, so sharing them is harmless."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self , slope=0.1):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.slope = slope
        self.act = lambda v: F.leaky_relu(v, self.slope)
        self.pool = self.mean_pool

    def mean_pool(self, x):
        return x.mean(1, keepdim=True)

    def forward(self, x):
        return self.pool(self.act(self.fc(x)))


assert nn.DataParallel(Net().to(device))(torch.ones(4, 4)).shape == (4, 1)
