"""An adapter is injected by rebinding forward with MethodType."""
import types

import torch
import torch.nn as nn
import torch.nn.functional as F


def forward_with_adapter(self, x):
    return F.linear(x, self.weight, self.bias) + self.adapter(x)


def inject(model):
    for layer in list(model.modules()):
        if isinstance(layer, nn.Linear):
            layer.adapter = nn.Linear(layer.in_features, layer.out_features, bias=False)
            layer.forward = types.MethodType(forward_with_adapter, layer)
    return model


net = inject(nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2))).cuda()
model = nn.DataParallel(net)
assert model(torch.randn(8, 4).cuda()).shape == (8, 2)
