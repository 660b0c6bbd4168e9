"""What `torch.cuda` and `torch.accelerator` say about the virtual GPUs."""

from __future__ import annotations

import uuid
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
import torch.cuda.nccl

from dpfix.verify.virtual.cuda import memory, profiling, stream_api
from dpfix.verify.virtual.cuda.randomness import Generator, Streams
from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.patching import do_nothing, replace_in, replace_native
from dpfix.verify.virtual.placement import tensors_in


def install(streams: Streams) -> None:
    replace_in(
        torch.cuda,
        _initialized=True,
        is_available=lambda: True,
        device_count=lambda: machine.count,
        current_device=lambda: machine.thread.gpu,
        _exchange_device=machine.switch_to,
        _maybe_exchange_device=machine.switch_to,
        get_device_properties=_properties,
        get_arch_list=lambda: ["sm_80"],
        is_bf16_supported=lambda *args, **kwargs: True,
        can_device_access_peer=lambda *args, **kwargs: True,
        default_generators=streams.generators,
        ipc_collect=do_nothing,
    )
    replace_native(
        _cuda_setDevice=machine.switch_to,
        _get_accelerator=lambda *args, **kwargs: torch.device("cuda"),
        _accelerator_getAccelerator=lambda: torch.device("cuda"),
        _accelerator_deviceCount=lambda: machine.count,
        _accelerator_getDeviceIndex=lambda: machine.thread.gpu,
        _accelerator_setDeviceIndex=machine.switch_to,
        _accelerator_exchangeDevice=machine.switch_to,
        _accelerator_maybeExchangeDevice=machine.switch_to,
        _accelerator_getDefaultGenerator=lambda gpu: streams.generators[machine.gpu_named(gpu)],
        _group_tensors_by_device_and_dtype=_group_by_device_and_dtype,
    )
    vars(torch).update(Generator=Generator)
    vars(torch.cuda.nccl).update(is_available=lambda tensors: False, version=lambda: (2, 21, 5))
    vars(torch.backends.cudnn.m).update(is_acceptable=lambda tensor: False)  # type: ignore[attr-defined]
    memory.install()
    profiling.install()
    stream_api.install()


def _properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(
        name="dpfix virtual GPU",
        uuid=uuid.UUID(int=machine.gpu_named(device)),
        major=8,
        minor=0,
        total_memory=memory.TOTAL_BYTES,
        multi_processor_count=1,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _group_by_device_and_dtype(columns: Any, with_indices: bool = False) -> Any:
    """Group tensors as optimizers, gradient clipping and loss scaling do."""
    rows = defaultdict(list)
    for row, tensor in enumerate(tensors_in(columns[0])):
        rows[tensor.device, tensor.dtype].append(row)
    return {
        key: (
            [[column[row] for row in group] if column else [] for column in columns],
            group if with_indices else [],
        )
        for key, group in rows.items()
    }
