"""The collectives on which NCCL and gloo disagree, made to go as they do with NCCL."""

from __future__ import annotations

from inspect import BoundArguments
from typing import Any

import torch
import torch.distributed as dist

from dpfix.verify.virtual.placement import tensors_in

_REFUSE_STRIDES = {
    *("all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "all_gather_single"),
    *("reduce_scatter_tensor", "reduce_scatter_single", "all_to_all", "all_to_all_single"),
}
_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_BITWISE = ("BAND", "BOR", "BXOR")
_NO_SOURCE = "ProcessGroupNCCL does not support recvAnysource"

_abandoned: list[Any] = []
"""Refused receives, which still take their message so that its sender can be told."""


def perform(real: Any, call: BoundArguments) -> Any:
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
