"""Base model."""
import torch
import torch.nn as nn


class Base(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.device = torch.device(cfg["device"])

    def forward(self, obs):
        obs = obs.to(self.device, dtype=torch.float32)
        bias = torch.ones(len(obs), 1, device=self.device)
        return self.head(torch.cat([obs, bias], 1))
