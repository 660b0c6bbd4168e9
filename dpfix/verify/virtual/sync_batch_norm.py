"""SyncBatchNorm for virtual GPUs that the CPU backs. torch has its kernels only for real ones."""

from __future__ import annotations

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
    values = batch.movedim(1, -1).double()
    rows = values.flatten(0, -2)
    own = torch.stack([torch.ones_like(rows).sum(0), rows.sum(0), rows.square().sum(0)])
    count, total, squares = _sum_over_ranks(own, group)
    mean = total / count
    variance = squares / count - mean.square()
    if running_mean is not None and running_variance is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_variance.lerp_((variance * count / (count - 1)).to(running_variance), momentum)
    result: Tensor = (values - mean) * (variance + epsilon).rsqrt()
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return result.movedim(-1, 1).to(batch.dtype).contiguous()
