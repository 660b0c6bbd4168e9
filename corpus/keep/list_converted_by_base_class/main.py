"""The base class in another file turns the list into a ModuleList when the constructor ends."""
import torch
import torch.nn as nn
from base import Base

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(Base):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4), nn.Linear(4, 2)]
        self.finalize()


model = nn.DataParallel(Net().to(device))
assert model(torch.ones(4, 4)).shape == (4, 2)
assert "module.layers.1.bias" in model.state_dict()
