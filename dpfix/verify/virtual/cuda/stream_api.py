"""Streams and events. All work is synchronous, so nothing ever has to wait."""

from __future__ import annotations

import importlib
import itertools
import sys
import threading
import time
from typing import Any

import torch

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.patching import do_nothing, replace_in, replace_native


class Event:
    """An event that only holds a time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Stream | None = None) -> None:
        self.time = time.perf_counter()
        self.device = stream.device if stream else torch.device("cuda", machine.thread.gpu)

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event.time - self.time) * 1000

    def query(self) -> bool:
        return True

    wait = synchronize = do_nothing


class _Current(threading.local):
    def __init__(self) -> None:
        self.ids: dict[int, int] = {}
        """Each GPU's current stream. 0 is its default one."""
        self.outer: list[tuple[Stream, Stream]] = []


_current = _Current()
_new_ids = itertools.count(1)


class Stream:
    """A stream that only holds a GPU and a number."""

    device_type = 1  # CUDA, in torch's numbering.

    def __init__(self, device: Any = None, priority: int = 0, **known: Any) -> None:
        self.device_index = machine.gpu_named(known.get("device_index", device))
        self.device = torch.device("cuda", self.device_index)
        self.priority = priority
        self.stream_id: int = known["stream_id"] if "stream_id" in known else next(_new_ids)
        # Libraries pass this handle to CUDA, where only the default stream's is valid.
        self.cuda_stream = self.native_handle = 0

    def __enter__(self) -> Stream:
        _current.outer.append((_current_stream(self.device), _current_stream()))
        _set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        for stream in _current.outer.pop():
            _set_stream(stream)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"<virtual stream {self.stream_id} on {self.device}>"

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    wait_stream = wait_event = synchronize = do_nothing


class _AnyDeviceType(type):
    """Stands in for `torch.Stream` or `torch.Event`, which serve every kind of device."""

    real: type
    virtual: type

    def __call__(cls, device: Any = None, **options: Any) -> Any:
        on_gpu = device is None or machine.gpu_of(device) is not None
        return (cls.virtual if on_gpu else cls.real)(device, **options)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, (cls.real, cls.virtual))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, (cls.real, cls.virtual))


def install() -> None:
    replace_in(
        torch.cuda,
        Event=Event,
        Stream=Stream,
        current_stream=_current_stream,
        default_stream=lambda device=None: Stream(device, stream_id=0),
        is_current_stream_capturing=lambda: False,
    )
    replace_native(
        _cuda_synchronize=do_nothing,
        _cuda_setStream=lambda **known: _set_stream(Stream(**known)),
        _accelerator_getStream=_current_stream,
        _accelerator_setStream=_set_stream,
        _accelerator_synchronizeDevice=do_nothing,
    )
    vars(sys.modules["torch.nn.parallel._functions"]).update(_get_stream=Stream)
    torch.Tensor.record_stream = do_nothing  # type: ignore[method-assign]
    for virtual in (Event, Stream):
        name = virtual.__name__
        if torch.__version__ < "2.6":
            # The first optimizer imports torch._dynamo, which insists on these base classes.
            getattr(importlib.import_module("torch._streambase"), f"_{name}Base").register(virtual)
        members = {"__module__": "torch", "real": getattr(torch, name), "virtual": virtual}
        setattr(torch, name, _AnyDeviceType(name, (), members))


def _current_stream(device: Any = None) -> Stream:
    gpu = machine.gpu_named(device)
    return Stream(gpu, stream_id=_current.ids.get(gpu, 0))


def _set_stream(stream: Stream) -> None:
    machine.switch_to(stream.device_index)
    _current.ids[stream.device_index] = stream.stream_id
