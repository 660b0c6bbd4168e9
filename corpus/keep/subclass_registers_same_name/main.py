"""The subclass turns the base's tensor into a Parameter, and must still be able to."""
import torch
import torch.nn as nn
from layers import Scale

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Learned(Scale):
    def __init__(self):
        super().__init__()
        init = self.__dict__.pop("gain")
        self.register_parameter("gain", nn.Parameter(init))


x = torch.ones(2, 4).cuda()
assert Scale()(x).sum().item() == 8
assert list(Learned().state_dict()) == ["gain"]
