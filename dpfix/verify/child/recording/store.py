"""Tensors that the reference leaves for the runs that follow it."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from dpfix.verify.virtual.placement import unobserved


class Store:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.bytes_put = 0

    def put(self, name: str, tensors: dict[str, Tensor]) -> None:
        with unobserved(), (self._folder / name).open("wb") as file:
            self.bytes_put += sum(tensor.nbytes for tensor in tensors.values())
            # A copy has no virtual device, and none of a larger storage around it.
            torch.save({key: tensor.detach().clone() for key, tensor in tensors.items()}, file)

    def get(self, name: str) -> dict[str, Tensor] | None:
        if not (self._folder / name).exists():
            return None
        with unobserved(), (self._folder / name).open("rb") as file:
            tensors: dict[str, Tensor] = torch.load(file, weights_only=True)
        return tensors
