"""Forward returns a Categorical, which gather cannot merge."""
import torch
import torch.nn as nn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Linear(4, 3)
        self.critic = nn.Linear(4, 1)

    def forward(self, state):
        dist = torch.distributions.Categorical(logits=self.actor(state))
        return dist, self.critic(state)


model = nn.DataParallel(Policy().cuda())
dist, value = model(torch.randn(8, 4).cuda())
assert dist.sample().shape == (8,)
