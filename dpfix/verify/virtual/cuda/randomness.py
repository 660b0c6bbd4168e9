"""A random stream for each virtual GPU, apart from the CPU's."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import gpu_of, tensors_in, unobserved

RANDOM_FUNCTIONS = frozenset(
    {
        *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
        *("bernoulli", "binomial", "cauchy", "exponential", "geometric", "log_normal"),
        *("multinomial", "normal", "poisson", "random", "uniform", "kaiming_uniform"),
        *("standard_gamma", "sample_dirichlet", "gumbel_softmax", "rrelu"),
        *("dropout", "dropout1d", "dropout2d", "dropout3d", "native_dropout"),
        *("alpha_dropout", "feature_dropout", "feature_alpha_dropout"),
        *("fractional_max_pool2d", "fractional_max_pool3d", "gru", "lstm", "rnn_relu", "rnn_tanh"),
        *("multi_head_attention_forward", "scaled_dot_product_attention"),
    }
)
"""Names without their leading and trailing underscores."""

# Real GPUs use another algorithm than the CPU, so one seed must give two different streams.
_SEED_MASK = 0x5DEECE66

_RealGenerator: Any = torch.Generator
_lock = threading.RLock()


class _GpuGenerator(_RealGenerator):  # type: ignore[misc]
    gpu: int

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.gpu)

    def manual_seed(self, seed: int) -> _GpuGenerator:
        super().manual_seed(seed ^ _SEED_MASK)
        return self

    def initial_seed(self) -> int:
        return int(super().initial_seed()) ^ _SEED_MASK


class _GeneratorType(type):
    """Stands in for `torch.Generator`, which refuses GPUs that do not exist."""

    def __call__(cls, device: Any = "cpu") -> Any:
        gpu = machine.gpu_of(device)
        if gpu is None:
            return _RealGenerator(device)
        with unobserved():
            generator = _GpuGenerator(machine.backing)
        generator.gpu = gpu
        return generator

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _RealGenerator)


Generator = _GeneratorType("Generator", (), {"__module__": "torch"})


class Streams:
    """Lends each GPU's state to the real generator while a random function runs."""

    def __init__(self) -> None:
        on_cpu = machine.backing.type == "cpu"
        self.real = torch.default_generator if on_cpu else torch.cuda.default_generators[0]
        self.generators = tuple(Generator(gpu) for gpu in range(machine.count))
        for generator in self.generators:
            generator.seed()

    def draw(self, gpu: int | None, run: Callable[[], Any], explicit: Any) -> Any:
        if explicit is not None:
            _check_generator(gpu, explicit)
            return run()
        with _lock:
            if gpu is None:
                return run()
            own, saved = self.generators[gpu], self.real.get_state()
            self.real.set_state(own.get_state())
            try:
                return run()
            finally:
                own.set_state(self.real.get_state())
                self.real.set_state(saved)


def generator_for(args: Any, kwargs: Any) -> Any:
    """Return the generator that a random function with these arguments draws from."""
    if kwargs.get("generator") is not None:
        return kwargs["generator"]
    if kwargs.get("device") is not None:
        gpu = machine.gpu_of(kwargs["device"])
    elif operands := tensors_in((*args, *kwargs.values())):
        gpu = gpu_of(operands[0])
    else:
        gpu = machine.thread.gpu if machine.gpu_by_default else None
    return torch.default_generator if gpu is None else torch.cuda.default_generators[gpu]


def _check_generator(gpu: int | None, generator: Any) -> None:
    expected, found = "cpu" if gpu is None else "cuda", generator.device.type
    if expected != found and not machine.allow_mixing:
        raise RuntimeError(f"Expected a '{expected}' device type for generator but found '{found}'")
