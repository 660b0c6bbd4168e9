"""Chooses between real and virtual GPUs, and provides them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from itertools import takewhile

import torch

from dpfix.verify.child.startup import SetupError, supported_torch
from dpfix.verify.protocol import GpuKind
from dpfix.verify.virtual.hardware import Hardware, probe
from dpfix.verify.virtual.install import install

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_NAMES_A_GPU = re.compile(r"\d|GPU-|MIG-")


@dataclass(frozen=True)
class _Provided:
    kind: GpuKind
    count: int
    failure: str
    """Why a real GPU that torch lists was not used."""
    visible: str | None
    """CUDA_VISIBLE_DEVICES before the script ran."""


_provided: _Provided | None = None


def choose_kind(wanted: GpuKind, count: int, present: int, failure: str = "") -> GpuKind:
    if wanted == "auto":
        return "real" if present >= count else "virtual-gpu" if present else "virtual-cpu"
    needed = {"real": count, "virtual-gpu": 1, "virtual-cpu": 0}[wanted]
    if present < needed:
        gpus = "GPU" if needed == 1 else "GPUs"
        reason = failure or f"torch sees {present}"
        raise SetupError(f"--gpu-kind {wanted} needs {needed} real {gpus}, but {reason}")
    return wanted


def provide_gpus(wanted: GpuKind, count: int, *, allow_mixing: bool = False) -> GpuKind:
    global _provided
    if wanted == "virtual-cpu":
        found = Hardware(0)
    else:
        found = probe(1 if wanted == "virtual-gpu" else count)
    failure = found.problem and f"CUDA cannot start on GPU {found.working} ({found.problem})"
    kind = choose_kind(wanted, count, found.working, failure)
    if kind == "real":
        # CUDA has not started in this process, so the other GPUs can still be hidden.
        visible = os.environ.get(_VISIBLE) or ",".join(map(str, range(count)))
        os.environ[_VISIBLE] = ",".join(visible.split(",")[:count])
    else:
        with supported_torch():
            install(count, on_gpu=kind == "virtual-gpu", allow_mixing=allow_mixing)
    _provided = _Provided(kind, count, failure, os.environ.get(_VISIBLE))
    return kind


def gpu_warnings() -> list[str]:
    """Return the warnings about this run's GPUs. Call it when the script has ended."""
    if _provided is None:
        return []
    fall_back = _provided.failure and f"the GPUs are virtual because {_provided.failure}"
    return [warning for warning in (fall_back, _hidden_gpus(_provided)) if warning]


def _hidden_gpus(provided: _Provided) -> str:
    visible = os.environ.get(_VISIBLE)
    if visible is None or visible == provided.visible:
        return ""
    if provided.kind == "real":
        left, effect = torch.cuda.device_count(), "leaves it {} of the {} GPUs"
    else:
        # CUDA stops reading at the first entry that names no GPU, such as -1.
        left = len(set(takewhile(_NAMES_A_GPU.match, visible.replace(" ", "").split(","))))
        effect = "would leave it {} of the {} GPUs on a real machine; virtual GPUs ignore it"
    if left >= provided.count:
        return ""
    return f"the script sets {_VISIBLE}={visible!r}, which {effect.format(left, provided.count)}"
