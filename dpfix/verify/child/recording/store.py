"""Tensors that the reference leaves for the runs that follow it."""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from dpfix.verify.virtual.placement import unobserved


class Store:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.bytes_put = 0

    def put(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Write plain bytes, so that a large model is neither copied nor checksummed."""
        layout = {}
        with unobserved(), (self._folder / name).open("wb") as file:
            for key, tensor in tensors.items():
                dense = tensor.detach().to_dense().resolve_conj().contiguous()
                layout[key] = (file.tell(), dense.dtype, dense.shape)
                file.write((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
                self.bytes_put += dense.nbytes
        (self._folder / f"{name}.layout").write_bytes(pickle.dumps(layout))

    def has(self, name: str) -> bool:
        return (self._folder / f"{name}.layout").exists()

    def get(self, name: str) -> dict[str, Tensor] | None:
        return dict(self.each(name)) if self.has(name) else None

    def each(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Yield the stored tensors, reading one at a time."""
        layout = pickle.loads((self._folder / f"{name}.layout").read_bytes())
        with (self._folder / name).open("rb") as file:
            for key, (offset, dtype, shape) in layout.items():
                with unobserved():
                    tensor = torch.empty(shape, dtype=dtype, device="cpu")
                    file.seek(offset)
                    file.readinto((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
                yield key, tensor
