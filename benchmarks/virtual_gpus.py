"""Times a ResNet-18 training step on 2 virtual GPUs against the same step on the plain CPU.

Run from the repository root: python -m benchmarks.virtual_gpus
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor, nn

from dpfix.verify.child.wrapped_calls import watch_wrapped_calls
from dpfix.verify.virtual.install import install

_CLASSES = 1000
_step: Callable[[], None]


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3)
        )
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, _CLASSES)]
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def prepare(virtual: bool, batch: int, side: int) -> None:
    global _step
    torch.set_num_threads(1)
    model, device = resnet18(), "cpu"
    if virtual:
        install(2)
        watch_wrapped_calls()
        model, device = nn.DataParallel(model).cuda(), "cuda"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(_CLASSES, (batch,))

    def step() -> None:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        torch.autograd.backward(loss)
        optimizer.step()

    _step = step


def time_one_step() -> float:
    start = time.process_time()
    _step()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--side", type=int, default=224, help="of the square images")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    # Virtual GPUs cannot be turned off again, so each side has a process. They take turns.
    spawn = multiprocessing.get_context("spawn")
    size = (options.batch, options.side)
    with (
        ProcessPoolExecutor(1, spawn, prepare, (False, *size)) as plain,
        ProcessPoolExecutor(1, spawn, prepare, (True, *size)) as virtual,
    ):
        rounds = [
            [side.submit(time_one_step).result() for side in (plain, virtual)]
            for _ in range(1 + options.steps)
        ][1:]
    on_cpu, on_gpus = map(statistics.median, zip(*rounds, strict=True))
    print(f"torch {torch.__version__}, one thread, batch {options.batch}, {options.side} pixels")
    print(f"median CPU seconds per step: plain {on_cpu:.2f}, 2 virtual GPUs {on_gpus:.2f}")
    print(f"ratio {on_gpus / on_cpu:.2f}")


if __name__ == "__main__":
    main()
