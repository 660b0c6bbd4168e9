"""Removes what rightly makes a split batch differ from a whole one, and notices what is left."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_STATISTICS = {"mean", "std", "var", "std_mean", "var_mean"}


def undo_optimizer_steps() -> None:
    """Training magnifies rounding, and newly registered layers would start to learn."""
    saved: list[list[tuple[Tensor, Tensor]]] = []

    def save(optimizer: Any, *ignored: Any) -> None:
        groups = optimizer.param_groups
        saved.append([(p, p.detach().clone()) for group in groups for p in group["params"]])

    def restore(*ignored: Any) -> None:
        for parameter, value in saved.pop():
            parameter.data.copy_(value)

    register_optimizer_step_pre_hook(save)
    register_optimizer_step_post_hook(restore)


@contextmanager
def steadied(model: nn.Module) -> Iterator[None]:
    """Turns dropout off, and makes batch norm use its running statistics."""
    # Layers stay changed, because checkpointed blocks run again in the backward pass.
    for layer in model.modules():
        if isinstance(layer, (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)):
            layer.training = False
        elif isinstance(layer, (nn.RNNBase, nn.MultiheadAttention)):
            layer.dropout = 0.0
    identities = {name + suffix: _identity for name in _DROPOUTS for suffix in ("", "_")}
    with mock.patch.dict(vars(torch._VF), identities):
        yield


def _identity(tensor: Tensor, *ignored: Any) -> Tensor:
    return tensor


def random_state() -> bytes:
    """Changes whenever torch, NumPy or Python draws from a global stream."""
    numpy = sys.modules.get("numpy")
    streams = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    states = [stream.tolist() for stream in streams]
    return pickle.dumps((states, random.getstate(), numpy and numpy.random.get_state()))


class BatchStatistics(TorchFunctionMode):
    """Notices a mean or a variance that is taken across the batch."""

    def __init__(self, batch_size: int | None, batch_dim: int) -> None:
        self.batch_size = batch_size
        self.batch_dim = batch_dim
        self.used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "batch_norm":
            self.used |= bool(kwargs.get("training", len(args) > 5 and args[5]))
        elif name in _STATISTICS and args:
            dims = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            self.used |= self._reduces_batch(args[0], dims)
        return func(*args, **kwargs)

    def _reduces_batch(self, tensor: Tensor, dims: Any) -> bool:
        if tensor.dim() <= self.batch_dim or tensor.size(self.batch_dim) != self.batch_size:
            return False
        if dims is None or isinstance(dims, bool):
            return True
        dims = [dims] if isinstance(dims, int) else dims
        return any(dim % tensor.dim() == self.batch_dim for dim in dims)
