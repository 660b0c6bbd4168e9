"""The native copies under DataParallel's Broadcast, Scatter and Gather, written with `.to`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def install() -> None:
    native: Any = torch._C
    native._broadcast = _broadcast
    native._broadcast_coalesced = _broadcast_coalesced
    native._scatter = _scatter
    native._gather = _gather


def _broadcast(tensor: Tensor, gpus: Sequence[int]) -> list[Tensor]:
    # The GPU that holds the tensor gets no copy, so replica 0 shares the original's storage.
    return [tensor.to(gpu) for gpu in gpus]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], gpus: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    if any(tensor.get_device() != gpus[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {gpus[0]}")
    with torch.no_grad():
        return [[tensor.to(gpu) for tensor in tensors] for gpu in gpus]


def _scatter(
    tensor: Tensor, gpus: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    chunks = tensor.chunk(len(gpus), dim) if sizes is None else tensor.split_with_sizes(sizes, dim)
    return [chunk.to("cpu" if gpu < 0 else gpu) for chunk, gpu in zip(chunks, gpus)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    first = tensors[0]
    for index, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(
                "Expected all input tensors to be CUDA tensors, "
                f"but tensor at index {index} has device 'cpu'"
            )
        expected = list(first.shape)
        if tensor.dim() == first.dim():
            expected[dim] = tensor.size(dim)
        if list(tensor.shape) != expected:
            raise RuntimeError(
                f"Input tensor at index {index} has invalid shape {list(tensor.shape)}, "
                f"but expected {expected}"
            )
    device = "cuda" if destination is None else "cpu" if destination < 0 else f"cuda:{destination}"
    return torch.cat([tensor.to(device, first.dtype) for tensor in tensors], dim)
