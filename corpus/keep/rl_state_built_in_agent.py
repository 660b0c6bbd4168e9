"""The agent hands forward a CPU observation and gets the value back for NumPy."""
import numpy as np
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.low = torch.tensor([-1.0, -2.0])
        self.high = torch.tensor([1.0, 2.0])
        self.net = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))

    def forward(self, obs):
        obs = (obs - self.low) / (self.high - self.low)
        return self.net(obs.to(device))


class Agent:
    def __init__(self):
        self.policy = Policy().to(device)

    def act(self, obs):
        return self.policy(torch.from_numpy(obs).float()).argmax().item()


assert Agent().act(np.zeros(2)) in (0, 1)
