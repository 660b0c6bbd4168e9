"""The builder wraps only when asked; the script wraps otherwise."""
import torch
import torch.nn as nn
from build import build


def run(parallel_inside):
    model = build(parallel=parallel_inside)
    if not parallel_inside:
        model = nn.DataParallel(model)
    assert isinstance(model.module, nn.Linear)
    assert model(torch.randn(8, 3).cuda()).shape == (8, 2)


run(True)
run(False)
