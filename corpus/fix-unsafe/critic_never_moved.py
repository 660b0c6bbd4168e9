"""Networks are wrapped in a dict, and the critic is never moved."""
import torch
import torch.nn as nn


def mlp(a, b):
    return nn.Sequential(nn.Linear(a, 6), nn.ReLU(), nn.Linear(6, b))


nets = {
    "actor": nn.DataParallel(mlp(4, 2).cuda()),
    "critic": nn.DataParallel(mlp(6, 1)),
}
state = torch.randn(8, 4).cuda()
action = nets["actor"](state)
value = nets["critic"](torch.cat([state, action], 1))
value.mean().backward()
assert value.shape == (8, 1)
