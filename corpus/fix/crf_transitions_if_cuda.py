"""Transitions are rebound with .cuda() under a use_cuda flag."""
import torch
import torch.nn as nn


class Scorer(nn.Module):
    def __init__(self, tags, use_cuda):
        super().__init__()
        self.emit = nn.Linear(4, tags)
        transitions = nn.Parameter(torch.randn(tags, tags))
        if use_cuda:
            transitions = transitions.cuda()
        self.transitions = transitions

    def forward(self, x):
        return (self.emit(x).unsqueeze(-1) + self.transitions).logsumexp(1)


net = Scorer(3, torch.cuda.is_available()).cuda()
assert nn.DataParallel(net)(torch.randn(8, 4).cuda()).shape == (8, 3)
assert "transitions" in net.state_dict()
