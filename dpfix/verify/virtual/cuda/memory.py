"""The memory calls of `torch.cuda` and `torch.accelerator`. A virtual GPU always looks empty."""

from __future__ import annotations

from typing import Any

import torch

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.patching import do_nothing, replace_in, replace_native

TOTAL_BYTES = 16 * 2**30

_BY_POOL = (
    *("allocation", "segment", "active", "inactive_split", "allocated_bytes", "reserved_bytes"),
    *("active_bytes", "inactive_split_bytes", "requested_bytes"),
)
_OVERALL = ("oversize_allocations", "oversize_segments")
_COUNTS = (
    *("num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc"),
    *("num_device_free", "max_split_size"),
)


def install() -> None:
    fractions: dict[int, float] = {}
    replace_in(torch.cuda, mem_get_info=_free_and_total)
    replace_native(
        _cuda_memoryStats=_statistics,
        _cuda_hostMemoryStats=dict,
        _cuda_memorySnapshot=lambda *args: {"segments": [], "device_traces": []},
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_setMemoryFraction=lambda fraction, gpu: fractions.update({gpu: fraction}),
        _cuda_getMemoryFraction=lambda gpu: fractions.get(gpu, 1.0),
        _cuda_emptyCache=do_nothing,
        _cuda_resetPeakMemoryStats=_check_gpu,
        _cuda_resetAccumulatedMemoryStats=_check_gpu,
        _cuda_resetPeakHostMemoryStats=do_nothing,
        _cuda_resetAccumulatedHostMemoryStats=do_nothing,
        _cuda_record_memory_history=do_nothing,
        _cuda_record_memory_history_legacy=do_nothing,
        _accelerator_isAllocatorInitialized=lambda: True,
        _accelerator_getDeviceStats=_statistics,
        _accelerator_getMemoryInfo=_free_and_total,
        _accelerator_emptyCache=do_nothing,
        _accelerator_emptyHostCache=do_nothing,
        _accelerator_resetPeakStats=_check_gpu,
        _accelerator_resetAccumulatedStats=_check_gpu,
    )


def _check_gpu(device: Any) -> None:
    machine.gpu_named(device)


def _free_and_total(device: Any = None) -> tuple[int, int]:
    _check_gpu(device)
    return TOTAL_BYTES, TOTAL_BYTES


def _statistics(device: Any) -> dict[str, Any]:
    _check_gpu(device)
    pools = ("all", "small_pool", "large_pool")
    return {
        **{name: {pool: _zeros() for pool in pools} for name in _BY_POOL},
        **{name: _zeros() for name in _OVERALL},
        **dict.fromkeys(_COUNTS, 0),
    }


def _zeros() -> dict[str, int]:
    return dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
