"""Makes torch's draws independent of the split, at the level of its few random kernels."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from dpfix.verify.child.recording.draws import Draw, Draws

_OF_A_SIZE = {"rand", "randn", "randint", "normal"}
_OF_A_TENSORS_SHAPE = {
    *("rand_like", "randn_like", "randint_like", "normal_functional"),
    *("uniform", "normal", "random", "exponential", "cauchy", "log_normal", "geometric"),
}
_OF_EACH_ELEMENT = {"normal", "poisson", "binomial", "_standard_gamma"}
_OF_EACH_VECTOR = {"multinomial", "_sample_dirichlet"}
_RIGID = {"randperm", "rrelu_with_noise", "native_dropout"}
_KERNELS = {"bernoulli", *_OF_A_SIZE, *_OF_A_TENSORS_SHAPE, *_OF_EACH_ELEMENT, *_OF_EACH_VECTOR}

stream_lock = threading.RLock()
"""Held while the global stream is on loan."""


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with stream_lock:
        saved = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(saved)


def _sample(draw: Draw, make: Callable[[], Tensor]) -> Tensor:
    """Call `make`, which gives a tensor of the draw's shape, under each of the draw's seeds."""
    rows = []
    for seed in draw.row_seeds or [draw.seed]:
        with _seeded(seed):
            rows.append(make())
    return torch.cat(rows, draw.varied_dim) if draw.row_seeds else _cut(rows[0], draw)


def _cut(whole: Tensor, draw: Draw) -> Tensor:
    for dim, kept in (draw.kept or {}).items():
        whole = whole.movedim(dim, 0)[kept].movedim(0, dim)
    return whole


def _padded(part: Tensor, draw: Draw) -> Tensor:
    """Undo `_cut`. Copies of the first row stand in for the rows of the other ranks."""
    for dim, kept in (draw.kept or {}).items():
        places = {index: place for place, index in enumerate(kept)}
        rows = [places.get(index, 0) for index in range(draw.shape[dim])]
        part = part.movedim(dim, 0)[rows].movedim(0, dim)
    return part.contiguous()


class ControlledKernels(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, draws: Draws, function: str) -> None:
        """`function` is the name of what the user's code called."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws = draws
        self.coin = "bernoulli" if function == "bernoulli" else "dropout"

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        full_name = func.overloadpacket.__name__
        name = full_name.removesuffix("_")
        if name not in _KERNELS and name not in _RIGID:
            with self:  # In inference mode, composite operators such as dropout arrive whole.
                result = func.decompose(*args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result
        target = args[0] if full_name != name else kwargs.get("out")
        if isinstance(target, nn.Parameter) and target.requires_grad:
            return self._initialise(func, args, kwargs)
        kwargs = {key: None if key == "generator" else value for key, value in kwargs.items()}
        if name in _RIGID or "out" in kwargs:
            shape = [args[0]] if name == "randperm" else kwargs.get("out", args[0]).shape
            with _seeded(self.draws.next(name, shape, rigid=True).seed):
                return func(*args, **kwargs)
        result = self._draw(name, func, args, kwargs)
        return result.contiguous() if target is None else target.copy_(result)

    def _initialise(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Draw other weights on each GPU, as a layer that is built in forward really does."""
        replica = self.draws.scope.replica if self.draws.scope else 0
        with _seeded(self.draws.next("weights").seed + replica):
            return func(*args, **kwargs)

    def _draw(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if name == "bernoulli":
            return self._bernoulli(func, args, kwargs)
        if not tensors:
            at = next(index for index, arg in enumerate(args) if isinstance(arg, (list, tuple)))
            draw = self.draws.next(name, args[at])
            small = _sample(draw, lambda: func(*args[:at], draw.shape, *args[at + 1 :], **kwargs))
            return small.expand(args[at])
        if name == "normal" and not func.overloadpacket.__name__.endswith("_"):
            mean, spread = (*args, 1.0)[:2]
            like = torch.broadcast_tensors(*tensors)[0]  # type: ignore[no-untyped-call]
            noise = self._draw("randn", torch.randn, (like.shape,), {"dtype": like.dtype})
            return torch.as_tensor(mean + spread * noise)
        if name in _OF_A_TENSORS_SHAPE:
            draw = self.draws.next(name.removesuffix("_like"), args[0].shape)
            values = _sample(draw, lambda: func(args[0].new_empty(draw.shape), *args[1:], **kwargs))
            return values.expand(args[0].shape)
        return self._row_by_row(name, func, args, kwargs)

    def _bernoulli(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        is_given = len(args) > 1 or func.overloadpacket.__name__.endswith("_")
        chance = (*args, kwargs.get("p", 0.5))[1] if is_given else args[0]
        draw = self.draws.next(self.coin, args[0].shape)
        uniform = _sample(draw, lambda: torch.rand(draw.shape, dtype=torch.float64))
        varies = draw.row_seeds or draw.kept is not None or isinstance(chance, Tensor)
        if not (varies or (uniform < chance).any()):
            uniform.zero_()  # Dropping everything for every row would leave nothing to compare.
        hits: Tensor = uniform < chance
        return hits.to(args[0].dtype).expand(args[0].shape)

    def _row_by_row(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Draw from each row's own distribution, with the same seed for every row."""
        count = sum(isinstance(arg, Tensor) for arg in args)
        tensors, rest = torch.broadcast_tensors(*args[:count]), args[count:]  # type: ignore[no-untyped-call]
        shape = tensors[0].shape[:-1] if name in _OF_EACH_VECTOR else tensors[0].shape
        if name == "multinomial" and not shape:
            return self._samples(func, *args, **kwargs)
        draw = self.draws.next(name, shape)
        if draw.kept is not None:
            return _sample(
                draw, lambda: func(*(_padded(t, draw) for t in tensors), *rest, **kwargs)
            )
        rows = [
            [slice(None)] if drawn == size else [slice(row, row + 1) for row in range(size)]
            for drawn, size in zip(draw.shape, shape)
        ]
        result = None
        for index in itertools.product(*rows):
            row = (index[draw.varied_dim].start or 0) if draw.row_seeds else 0
            with _seeded((draw.row_seeds or [draw.seed])[row]):
                part = func(*(tensor[index].contiguous() for tensor in tensors), *rest, **kwargs)
            if result is None:
                result = part.new_empty((*shape, *part.shape[len(shape) :]))
            result[index] = part
        return func(*args, **kwargs) if result is None else result  # type: ignore[no-any-return]

    def _samples(
        self, func: Any, weights: Tensor, count: int, replacement: bool = False, **kwargs: Any
    ) -> Tensor:
        draw = self.draws.next("samples", [count], rigid=not replacement)
        small = _sample(draw, lambda: func(weights, draw.shape[0], replacement, **kwargs))
        return small.expand(count)
