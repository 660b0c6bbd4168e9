"""Runs a model on this rank's rows, and gives every rank the whole result and gradients."""

from __future__ import annotations

import sys
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .ranks import RANK, WORLD_SIZE, _agreed, _doing, _is_in_step, _notes, _Rank, from_main


def split(model: Any) -> Any:
    """The model, with each batch divided among the ranks. It must treat each sample alone."""

    def call(batch: Tensor) -> Any:
        count, own, part = len(batch), _own_rows(len(batch)), None
        if _check_ranks(model, [batch]) == 1 and count < WORLD_SIZE and not RANK:
            print("multi_gpu: the batch is too small; raise it, or use fewer GPUs", file=sys.stderr)
        if count >= WORLD_SIZE and batch.device == _Rank.device:
            with suppress(RuntimeError), _on_own_rows(model):  # It may be one sample, not a batch.
                part = model(_Border.apply(batch, None, model, False)[own.start : own.stop])
        if not _agreed(count, part is None) or part is None:
            return model(batch)
        return _join(part, 0, own, count, model, _anchor(model))

    return call if _is_in_step() and isinstance(model, nn.Module) else model


def _check_ranks(model: nn.Module, batch: list[Any]) -> Any:
    """Counts the call. Now and then, it compares the batch and the weights with rank 0's."""
    calls = _notes[model]["calls"] = _notes.setdefault(model, {}).get("calls", 0) + 1
    if calls & (calls - 1) and calls % 100:
        return calls
    weights = [tensor for tensor in model.state_dict().values() if type(tensor) is Tensor]
    if any(weight.is_cuda and weight.device != _Rank.device for weight in weights):
        sys.exit('multi_gpu: a model is on the GPU of another rank; move it to "cuda"')
    for what, arrays in (("batches", batch), ("weights", weights)):
        flat = (array.reshape(-1) for array in arrays if not getattr(array, "is_sparse", False))
        own = [number for row in flat for number in row[:: len(row) // 97 + 1].tolist()]
        if not _agreed(own):
            if not _agreed(any(abs(a - b) * 99 > 1 + abs(b) for a, b in zip(own, from_main(own)))):
                sys.exit(f"multi_gpu: the ranks have different {what}; seed what is random in them")
            for weight in weights if arrays is weights else ():  # Rounding must not add up.
                dist.broadcast(weight.data, 0, None if weight.is_cuda else _Rank.group)
    return calls


@contextmanager
def _on_own_rows(model: nn.Module, work: str = "own work", norm: Any = nn.SyncBatchNorm) -> Any:
    """Gives this rank noise of its own, and batch norm the statistics of all ranks."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    norms = {layer: type(layer) for layer in model.modules() if type(layer) in kinds}
    if not _Rank.syncs_batch_norm and any(layer.training for layer in norms):
        raise RuntimeError("its batch norm needs all rows")
    gpu = _Rank.device.index
    generator = torch.default_generator if gpu is None else torch.cuda.default_generators[gpu]
    seed = hash(bytes((shared := generator.get_state()).tolist()))
    unused = generator.manual_seed(seed + 1 + RANK).get_state()
    for layer in norms:  # Without this loop, each rank takes statistics of its own.
        layer.__class__, vars(layer)["process_group"] = norm, None
    token = _doing.set(work)
    try:
        yield
    finally:
        _doing.reset(token)
        has_drawn = not torch.equal(generator.get_state(), unused)
        generator.manual_seed(seed) if has_drawn else generator.set_state(shared)
        for layer, kind in norms.items():
            layer.__class__ = kind


def _own_rows(count: int) -> range:
    return range(-(-count * RANK // WORLD_SIZE), -(-count * (RANK + 1) // WORLD_SIZE))


def _join(part: Tensor, dim: int, own: range, count: int, model: nn.Module, anchor: Any) -> Any:
    gaps = [rows * part.size(dim) // len(own) for rows in (own.start, count - own.stop)]
    whole = nn.functional.pad(part, [0, 0] * (part.ndim - 1 - dim) + gaps)
    return _Border.apply(whole, anchor, model, True)


class _Border(torch.autograd.Function):
    """Adds up the ranks' rows as they leave a model, and their gradients as those do."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, anchor: Any, model: Any, adds: bool) -> Tensor:
        context.model, context.adds = model, adds
        if adds:
            dist.all_reduce(total := tensor.to(_Rank.device, copy=True).contiguous())
        return total.to(tensor.device) if adds else tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        # Inside, gradients are WORLD_SIZE times as large, as the exchange averages them.
        model, adds = context.model, not context.adds
        gradient = _Border.apply(gradient, _anchor(model) if adds else None, model, adds)
        return gradient / WORLD_SIZE if adds else gradient * WORLD_SIZE, None, None, None


class _Anchor(torch.autograd.Function):
    """Has DistributedDataParallel exchange the weights' gradients in any pass that gets here."""

    @staticmethod
    def forward(context: Any, *weights: Tensor) -> Tensor:
        context.weights = weights
        return weights[0].new_empty(0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        with torch.enable_grad():
            context.wrapper(_Anchor.apply(*context.weights))
        return (None,) * len(context.weights)


def _anchor(model: nn.Module) -> Any:
    """An empty tensor that depends on all trained weights, so that none is waited for in vain."""
    weights, notes = [w for w in model.parameters() if w.requires_grad], _notes[model]
    if not (weights and torch.is_grad_enabled()):
        return None
    node = (anchor := _Anchor.apply(*weights)).grad_fn
    if notes.get("weights") != node.next_functions:  # Some have been frozen, or moved and back.
        holder = nn.Identity()  # If no weight were unused, torch would advise against the search.
        holder.weights = nn.ParameterList([*weights, nn.Parameter(weights[0].new_zeros(1))])
        options: Any = {"init_sync": False} if torch.__version__ >= "2.6" else {}
        notes["wrapper"] = DistributedDataParallel(holder, find_unused_parameters=True, **options)
        notes["weights"] = node.next_functions
    node.wrapper = notes["wrapper"]
    return anchor


def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.grad`. For a weight of a divided call, it gives the whole batch's."""
    inputs = [inputs] if torch.is_tensor(inputs) else list(inputs)
    found = torch.autograd.grad(outputs, inputs, *args, **kwargs)
    owners = {
        w: model
        for model, notes in _notes.items()
        if "wrapper" in notes
        for w in model.parameters()
    }
    return tuple(
        _Border.apply(gradient, None, owners[tensor], True) / WORLD_SIZE
        if gradient is not None and tensor in owners and _is_in_step()
        else gradient
        for tensor, gradient in zip(inputs, found)
    )
