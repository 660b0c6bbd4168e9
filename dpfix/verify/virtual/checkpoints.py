"""Checkpoints that record virtual devices as real ones do, and restore them on loading."""

from __future__ import annotations

from typing import Any

import torch

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import Placement, unobserved

_BEFORE_TORCHS_OWN = 1


def install() -> None:
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, _location, _restore)
    torch.UntypedStorage.cuda = _copy_to_gpu  # type: ignore[assignment,method-assign]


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
