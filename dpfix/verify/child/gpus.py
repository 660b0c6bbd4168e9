"""Chooses between real and virtual GPUs, and provides them."""

from __future__ import annotations

import os

import torch

from dpfix.verify.child.errors import SetupError
from dpfix.verify.protocol import GpuKind
from dpfix.verify.virtual.install import install


def choose_kind(wanted: GpuKind, count: int, present: int) -> GpuKind:
    if wanted == "auto":
        return "real" if present >= count else "virtual-gpu" if present else "virtual-cpu"
    needed = {"real": count, "virtual-gpu": 1, "virtual-cpu": 0}[wanted]
    if present < needed:
        gpus = "GPU" if needed == 1 else "GPUs"
        raise SetupError(
            f"--gpu-kind {wanted} needs {needed} real {gpus}, but torch sees {present}"
        )
    return wanted


def provide_gpus(wanted: GpuKind, count: int, *, allow_mixing: bool = False) -> GpuKind:
    kind = choose_kind(wanted, count, torch.cuda.device_count())
    if kind == "real":
        # Counting devices does not start CUDA, so the rest can still be hidden.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:count])
    else:
        install(count, on_gpu=kind == "virtual-gpu", allow_mixing=allow_mixing)
    return kind
