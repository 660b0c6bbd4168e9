"""The two wraps are peeled in two separate places, so both are needed."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def build():
    return nn.DataParallel(nn.Linear(4, 2).to(device), device_ids=[0])


def export(net):
    return net.module.state_dict()


model = nn.DataParallel(build(), device_ids=[0])
assert model(torch.ones(4, 4)).shape == (4, 2)
assert list(export(model.module)) == ["weight", "bias"]
