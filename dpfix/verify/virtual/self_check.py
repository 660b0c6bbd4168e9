"""A tiny training step. It notices a torch that no longer goes through what was replaced."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dpfix.verify.virtual.machine import machine


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.places: list[tuple[int, int, int]] = []

    def forward(self, x: Tensor) -> Tensor:
        self.places.append((x.get_device(), self.weight.get_device(), torch.cuda.current_device()))
        return x * self.weight


def run() -> None:
    """Run the check. It draws no random number, and leaves nothing behind."""
    _expect(torch.cuda.device_count() == machine.count, "torch does not count them")
    gpus = list(range(min(machine.count, 2)))
    model = _Scale().cuda()
    output = nn.DataParallel(model, gpus)(torch.ones(2))
    _expect(sorted(model.places) == [(gpu,) * 3 for gpu in gpus], "replicas are misplaced")
    output.sum().backward()
    grad = model.weight.grad
    _expect(grad is not None and grad.is_cuda and grad.item() == 2, "gradients are wrong")
    _expect(_refuses_to_mix(output, torch.ones(2)), "devices can be mixed")


def _refuses_to_mix(on_gpu: Tensor, on_cpu: Tensor) -> bool:
    try:
        torch.add(on_gpu, on_cpu)
    except RuntimeError as error:
        if "same device" in str(error):
            return True
        raise
    return False


def _expect(holds: bool, fault: str) -> None:
    if not holds:
        raise RuntimeError(f"the virtual GPUs fail their self-check: {fault}")
