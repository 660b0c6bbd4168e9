"""A class with no forward is trained through another method, which has to stay parallel."""
import torch
from torch import nn


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

    def score(self, x):
        assert len(x) < 8
        return self.fc(x)


agent = nn.DataParallel(Agent().cuda())
agent.score(torch.ones(8, 4).cuda()).mean().backward()
