"""Shared model base."""
import torch
import torch.nn as nn


class BaseModel(nn.Module):
    def __init__(self, args):
        super().__init__()
        for key, value in vars(args).items():
            setattr(self, key, value)

    def zeros(self, *shape):
        return torch.zeros(*shape, device=self.device)
