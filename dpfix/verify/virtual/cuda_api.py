"""What `torch.cuda` and `torch.accelerator` say about the virtual GPUs."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
import torch.cuda.nccl

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import tensors_in
from dpfix.verify.virtual.randomness import Generator, Streams

_MEMORY_BYTES = 16 * 2**30


class Event:
    """All work is synchronous, so an event is only a time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return (end.time - self.time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    synchronize = wait


class Stream:
    """All work is synchronous, so a stream only selects its device."""

    stream_id = cuda_stream = priority = 0
    device_type = 1  # CUDA, in torch's numbering.

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        self.device_index = machine.gpu_of("cuda" if device is None else device) or 0
        self.device = torch.device("cuda", self.device_index)
        self._previous: list[int] = []

    def __enter__(self) -> Stream:
        self._previous.append(machine.switch_to(self.device_index))
        return self

    def __exit__(self, *error: object) -> None:
        machine.switch_to(self._previous.pop())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self, other: Any = None) -> None:
        pass

    wait_stream = wait_event = synchronize


def install(streams: Streams) -> None:
    _replace_in_cuda(
        _initialized=True,
        is_available=lambda: True,
        device_count=lambda: machine.count,
        current_device=lambda: machine.thread.gpu,
        _exchange_device=machine.switch_to,
        _maybe_exchange_device=machine.switch_to,
        get_device_properties=_properties,
        is_bf16_supported=lambda *args, **kwargs: True,
        is_current_stream_capturing=lambda: False,
        can_device_access_peer=lambda *args: True,
        default_generators=streams.generators,
        Event=Event,
        Stream=Stream,
        current_stream=Stream,
        default_stream=Stream,
        synchronize=_do_nothing,
        ipc_collect=_do_nothing,
        empty_cache=_do_nothing,
        memory_stats=lambda device=None: defaultdict(int),
        mem_get_info=lambda device=None: (_MEMORY_BYTES, _MEMORY_BYTES),
        reset_peak_memory_stats=_do_nothing,
        reset_accumulated_memory_stats=_do_nothing,
        set_per_process_memory_fraction=_do_nothing,
    )
    vars(torch._C).update(
        _cuda_setDevice=machine.switch_to,
        _cuda_setStream=lambda **stream: machine.switch_to(stream["device_index"]),
        _accelerator_getAccelerator=lambda: torch.device("cuda"),
        _accelerator_getDeviceIndex=lambda: machine.thread.gpu,
        _accelerator_setDeviceIndex=machine.switch_to,
        _accelerator_exchangeDevice=machine.switch_to,
        _accelerator_maybeExchangeDevice=machine.switch_to,
        _accelerator_getStream=Stream,
        _accelerator_setStream=lambda stream: machine.switch_to(stream.device_index),
        _accelerator_synchronizeDevice=_do_nothing,
        _group_tensors_by_device_and_dtype=_group_by_device_and_dtype,
    )
    vars(torch).update(Generator=Generator)
    vars(torch.cuda.nccl).update(is_available=lambda tensors: False)
    vars(torch.backends.cudnn.m).update(is_acceptable=lambda tensor: False)  # type: ignore[attr-defined]
    vars(sys.modules["torch.nn.parallel._functions"]).update(_get_stream=lambda device: Stream())
    torch.Tensor.record_stream = _do_nothing  # type: ignore[method-assign]


def _replace_in_cuda(**replacements: Any) -> None:
    """Also replaces the copies that torch.cuda's submodules have imported by name."""
    modules = [m for name, m in sys.modules.items() if name.startswith("torch.cuda.")]
    for name, replacement in replacements.items():
        original = getattr(torch.cuda, name)
        setattr(torch.cuda, name, replacement)
        for module in modules:
            if callable(original) and vars(module).get(name) is original:
                setattr(module, name, replacement)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _properties(device: Any = None) -> SimpleNamespace:
    machine.gpu_of("cuda" if device is None else device)
    return SimpleNamespace(
        name="dpfix virtual GPU",
        major=8,
        minor=0,
        total_memory=_MEMORY_BYTES,
        multi_processor_count=1,
    )


def _group_by_device_and_dtype(columns: Any, with_indices: bool = False) -> Any:
    """How optimizers, gradient clipping and loss scaling batch their tensors."""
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
