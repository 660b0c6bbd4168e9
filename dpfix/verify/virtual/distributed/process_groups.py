"""NCCL for virtual GPUs: gloo carries the data, and what only gloo would take is refused."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from functools import wraps
from inspect import BoundArguments
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from dpfix.verify.virtual.distributed import loopback
from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.patching import Replacement, bind, replaces, wrapped
from dpfix.verify.virtual.placement import gpu_of, place, placement_of, tensors_in, unobserved

_OF_TENSORS = (
    *("all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter", "reduce_scatter"),
    *("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"),
    *("all_gather_single", "reduce_scatter_single", "send", "recv", "isend", "irecv"),
)
_OF_OBJECTS = (
    *("broadcast_object_list", "all_gather_object", "gather_object", "scatter_object_list"),
    *("send_object_list", "recv_object_list"),
)
_SECONDS_TO_FINISH = 0.3

gpus_used: set[int] = set()
"""The GPUs on which this process has taken part in an NCCL collective."""

_backends: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""What the script asked for, for each group that it takes to be NCCL's."""
_thread = threading.local()
_REFUSE_STRIDES = {
    *("all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "all_gather_single"),
    *("reduce_scatter_tensor", "reduce_scatter_single", "all_to_all", "all_to_all_single"),
}
_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_BITWISE = ("BAND", "BOR", "BXOR")
_NO_SOURCE = "ProcessGroupNCCL does not support recvAnysource"

_abandoned: list[Any] = []
"""Refused receives, which still take their message so that its sender can be told."""


def install() -> None:
    if not dist.is_available():
        return
    os.environ["PYTORCH_DDP_USE_SIDE_STREAM"] = "0"
    loopback.install()
    for name in ("init_process_group", "new_group"):
        replace_in_distributed(name, _create_group)
    for name in _OF_TENSORS + _OF_OBJECTS:
        replace_in_distributed(name, _collective)
    replace_in_distributed("barrier", _barrier)
    replace_in_distributed("monitored_barrier", _monitored_barrier)
    replaces(dist, "get_backend")(_get_backend)
    vars(dist).update(is_nccl_available=lambda: True)
    ddp = sys.modules["torch.nn.parallel.distributed"]
    replaces(ddp, "_verify_param_shape_across_processes")(_verify_shapes)
    replaces(ddp.DistributedDataParallel, "register_comm_hook")(_register_comm_hook)
    atexit.register(_let_gloo_finish)


def replace_in_distributed(name: str, replacement: Replacement) -> None:
    if hasattr(dist, name):
        function = wrapped(getattr(dist, name), replacement)
        for module in (dist, dist.distributed_c10d):
            setattr(module, name, function)


def _create_group(real: Any, *args: Any, **kwargs: Any) -> Any:
    bound = bind(real, args, kwargs)
    is_first = real.__name__ == "init_process_group"
    default = "cpu:gloo,cuda:nccl" if is_first else _backends.get(dist.group.WORLD, "")
    asked = str(bound.arguments.get("backend") or default).lower()
    if "nccl" in asked:
        bound.arguments.update(backend="gloo", pg_options=None)
    bound.arguments.pop("device_id", None)
    with unobserved():
        result = real(*bound.args, **bound.kwargs)
    group = dist.group.WORLD if is_first else result
    if "nccl" in asked and isinstance(group, dist.ProcessGroup):
        _backends[group] = asked
    return result


def _collective(real: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(_thread, "inside", False):  # Objects travel in CPU tensors of torch's own.
        return real(*args, **kwargs)
    bound = bind(real, args, kwargs)
    group = bound.arguments.get("group")
    if real.__name__ in _OF_TENSORS:
        _admit(group, (*args, *kwargs.values()))
    elif _backend(group) == "nccl" and kwargs.get("device") is None:
        gpus_used.add(machine.thread.gpu)
    if kwargs.get("device") is not None:
        kwargs["device"] = None
    _thread.inside = True
    try:
        if real.__name__ in _OF_TENSORS and _goes_through_nccl(group, bound.arguments.values()):
            return _perform_as_nccl(real, bound)
        return real(*args, **kwargs)
    finally:
        _thread.inside = False


def _goes_through_nccl(group: Any, values: Any) -> bool:
    return bool(_backend(group)) and any(gpu_of(t) is not None for t in tensors_in(values))


def _monitored_barrier(real: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
    if _backend(group) and "gloo" not in _backend(group):
        raise ValueError("monitored_barrier is only implemented for GLOO backend.")
    return real(group, *args, **kwargs)


def _register_comm_hook(real: Any, self: Any, state: Any, hook: Any) -> None:
    """Place the buckets, which torch makes unobserved, before a hook gets them."""

    @wraps(hook)
    def placing(state: Any, bucket: Any) -> Any:
        place(bucket.buffer(), placement_of(bucket.parameters()[0]))
        return hook(state, bucket)

    real(self, state, placing)


def _verify_shapes(real: Any, group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    _admit(group, tensors)
    return real(group, tensors, *args, **kwargs)


def _barrier(
    real: Any, group: Any = None, async_op: bool = False, device_ids: Any = None, **k: Any
) -> Any:
    return real(group, async_op, **k)


def _let_gloo_finish() -> None:
    """Wait at exit: a gloo thread that frees its last work during shutdown aborts the process."""
    if gpus_used:
        time.sleep(_SECONDS_TO_FINISH)


def _admit(group: Any, values: Any) -> None:
    backend = _backend(group)
    for tensor in tensors_in(values) if backend else ():
        if (gpu := gpu_of(tensor)) is not None:
            gpus_used.add(gpu)
        elif "gloo" not in backend:
            raise RuntimeError(
                "No backend type associated with device type cpu: NCCL takes only GPU tensors"
            )


def _backend(group: Any) -> str:
    group = dist.group.WORLD if group is None else group
    return _backends.get(group, "") if isinstance(group, dist.ProcessGroup) else ""


def _get_backend(real: Any, group: Any = None) -> Any:
    return _backend(group) or real(group)


def _perform_as_nccl(real: Any, call: BoundArguments) -> Any:
    """Run a collective on gloo, and make it go as with NCCL where the two disagree."""
    name, given = real.__name__, call.arguments
    if name in _REFUSE_STRIDES and not all(map(_is_contiguous, tensors_in(given.values()))):
        raise ValueError("Tensors must be contiguous")
    for operation in _BITWISE if "op" in given else ():
        if given["op"] == getattr(dist.ReduceOp, operation):
            raise ValueError(f"Cannot use ReduceOp.{operation} with NCCL")
    if name in ("recv", "irecv") and given.get("src") is None and given.get("group_src") is None:
        _store().set(_NO_SOURCE, "")
        _abandoned.append(dist.irecv(given["tensor"].clone(), group=given.get("group")))
        raise RuntimeError(_NO_SOURCE)
    if name == "all_gather" and len({tensor.shape for tensor in given["tensor_list"]}) > 1:
        return _gather_uneven(**given)
    if name in ("all_gather_into_tensor", "all_gather_single"):  # NCCL minds only their sizes.
        given.update({key: given[key].view(-1) for key in list(given)[:2]})
    result = real(*call.args, **call.kwargs)
    if name == "send" and _store().check([_NO_SOURCE]):
        raise RuntimeError(f"nothing receives this, because {_NO_SOURCE}")
    return result


def _is_contiguous(tensor: torch.Tensor) -> bool:
    return tensor.is_sparse or any(tensor.is_contiguous(memory_format=form) for form in _LAYOUTS)


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _gather_uneven(tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False) -> Any:
    tensor_list[dist.get_rank(group)].copy_(tensor.detach())
    sources = dist.get_process_group_ranks(group or dist.group.WORLD)
    for part, source in zip(tensor_list, sources):
        work = dist.broadcast(part, source, group, async_op=True)
        work.wait()
    return work if async_op else None
