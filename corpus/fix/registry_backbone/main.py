"""A registry-built point network offsets indices on the stored device."""
import torch
import torch.nn as nn

import backbones  # noqa: F401
from registry import build

model = nn.DataParallel(build(dict(type="EdgeNet", k=2, device="cuda:0")).cuda())
assert model(torch.randn(4, 6, 3).cuda()).shape == (4, 6, 2)
