"""Checkpoints that record virtual devices as real ones do, and restore them on loading."""

from __future__ import annotations

from typing import Any

import torch

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import Placement

_BEFORE_TORCHS_OWN = 1


def install() -> None:
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, _location, _restore)


def _untyped(storage: Any) -> Any:
    return getattr(storage, "_untyped_storage", storage)


def _location(storage: Any) -> str | None:
    placement: Placement | None = getattr(_untyped(storage), "placement", None)
    return placement.device_name if placement and placement.gpu is not None else None


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    gpu = machine.gpu_of(location)
    if machine.backing.type == "cuda":
        storage = storage.cuda(0)
    _untyped(storage).placement = Placement(gpu)
    return storage
