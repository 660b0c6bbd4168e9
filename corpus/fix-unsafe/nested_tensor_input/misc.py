"""Padded image batches."""
import torch


class Padded:
    def __init__(self, tensors, mask):
        self.tensors, self.mask = tensors, mask

    def to(self, device):
        return Padded(self.tensors.to(device), self.mask.to(device))

    def decompose(self):
        return self.tensors, self.mask


def collate(items):
    return Padded(torch.stack(items), torch.ones(len(items), 1))
