"""SyncBatchNorm for virtual GPUs that the CPU backs. torch has its kernels only for real ones."""

from __future__ import annotations

import math
import sys
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpfix.verify.virtual.machine import machine


def install() -> None:
    if machine.backing.type == "cpu":
        layers = vars(sys.modules["torch.nn.modules.batchnorm"])
        layers["sync_batch_norm"] = SimpleNamespace(apply=_normalise)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group = group
        total = values.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_over_ranks(gradient.contiguous(), context.group), None


def _sum_over_ranks(values: Tensor, group: Any) -> Tensor:
    total: Tensor = _SumOverRanks.apply(values, group)  # type: ignore[no-untyped-call]
    return total


def _normalise(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    epsilon: float,
    momentum: float,
    group: Any,
    ranks: int,
) -> Tensor:
    """Normalise all ranks' rows as one batch, so that it rounds as one GPU does."""
    sizes = torch.zeros(ranks, 2, dtype=torch.int64, device=batch.device)
    sizes[dist.get_rank(group)] = torch.tensor([len(batch), math.prod(batch.shape[2:])])
    dist.all_reduce(sizes, group=group)
    counts, areas = sizes.T.tolist()
    own = batch.reshape(*batch.shape[:2], math.prod(batch.shape[2:]))
    if len(set(areas)) > 1:  # Then each position is a row.
        counts = [count * area for count, area in zip(counts, areas)]
        own = own.transpose(1, 2).reshape(-1, batch.size(1), 1)
    before = sum(counts[: dist.get_rank(group)])
    padded = torch.nn.functional.pad(own, [0, 0, 0, 0, before, sum(counts) - before - len(own)])
    statistics = (running_mean, running_variance, True, momentum, epsilon, False)
    whole = torch.batch_norm(_sum_over_ranks(padded, group), weight, bias, *statistics)
    result = whole[before : before + len(own)]
    if len(set(areas)) > 1:
        result = result.reshape(len(batch), -1, batch.size(1)).transpose(1, 2)
    return result.reshape(batch.shape).clone(memory_format=torch.contiguous_format)
