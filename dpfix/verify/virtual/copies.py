"""torch's native copies between devices: DataParallel's, and those that load a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import Placement, unobserved

_BEFORE_TORCHS_OWN = 1


def install() -> None:
    native: Any = torch._C
    native._broadcast = _broadcast
    native._broadcast_coalesced = _broadcast_coalesced
    native._scatter = _scatter
    native._gather = _gather
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, _location, _restore)
    torch.UntypedStorage.cuda = _copy_to_gpu  # type: ignore[assignment,method-assign]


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


def _untyped(storage: Any) -> Any:
    return getattr(storage, "_untyped_storage", storage)


def _location(storage: Any) -> str | None:
    placement: Placement | None = getattr(_untyped(storage), "placement", None)
    return placement.device_name if placement and placement.gpu is not None else None


def _restore(storage: Any, location: str) -> Any:
    return _copy_to_gpu(_untyped(storage), location) if location.startswith("cuda") else None


def _copy_to_gpu(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    placement = Placement(machine.gpu_of("cuda" if device is None else device))
    with unobserved():
        copy = type(storage)(storage.nbytes(), device=machine.backing).copy_(storage)
    copy.placement = placement
    return copy
