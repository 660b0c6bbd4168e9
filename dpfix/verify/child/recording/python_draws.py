"""Makes the draws of `random` and NumPy independent of the split."""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from dpfix.verify.child.recording.draws import Draws

_NOT_DRAWS = {"seed", "getstate", "setstate", "get_state", "set_state"}
_REORDERING = {"shuffle", "sample", "permutation"}


def control_python_draws(draws: Draws) -> None:
    _replace_draws(random, random.Random, draws, partial(_python_draw, draws))
    with suppress(ImportError):
        import numpy

        _replace_draws(numpy.random, numpy.random.RandomState, draws, partial(_numpy_draw, draws))


def stream_restorer(held: Iterable[Any]) -> Callable[[], None]:
    """Return a function that restores the global random streams, and those among `held`."""
    numpy = sys.modules.get("numpy")
    restorers: list[Callable[[], None]] = [partial(random.setstate, random.getstate())]
    if numpy:
        restorers.append(partial(numpy.random.set_state, numpy.random.get_state()))
    for stream in held:
        if type(stream) is random.Random:
            restorers.append(partial(stream.setstate, stream.getstate()))
        elif numpy and isinstance(stream, numpy.random.RandomState):
            restorers.append(partial(stream.set_state, stream.get_state()))
        elif numpy and isinstance(stream, numpy.random.Generator):
            bits = stream.bit_generator
            restorers.append(partial(setattr, bits, "state", bits.state))

    def restore() -> None:
        for restorer in restorers:
            restorer()

    return restore


def stream_digest(stream: Any) -> int:
    """Hash the state of a torch generator, of `random` or of `numpy.random`."""
    if stream is random:
        return hash(random.getstate()[1])
    state = stream.get_state()
    return hash((*state[1].tolist(), state[2]) if isinstance(state, tuple) else (*state.tolist(),))


def _replace_draws(module: ModuleType, stream: type, draws: Draws, controlled: Any) -> None:
    def replace(name: str, real: Any) -> None:
        def draw(*args: Any, **kwargs: Any) -> Any:
            return controlled(name, args, kwargs) if draws.are_controlled else real(*args, **kwargs)

        draw.__module__, draw.__name__, draw.__qualname__ = module.__name__, name, name
        setattr(module, name, draw)

    for name, value in list(vars(module).items()):
        if isinstance(getattr(value, "__self__", None), stream) and name not in _NOT_DRAWS:
            replace(name, value)


def _python_draw(draws: Draws, name: str, args: Any, kwargs: Any) -> Any:
    reorders = name in _REORDERING and bool(args) and isinstance(args[0], Sized)
    draw = draws.next(f"random.{name}", [len(args[0])] if reorders else [], rigid=reorders)
    return getattr(random.Random(draw.seed), name)(*args, **kwargs)


def _numpy_draw(draws: Draws, name: str, args: Any, kwargs: Any) -> Any:
    numpy = sys.modules["numpy"]

    def run(seed: int) -> Any:
        return getattr(numpy.random.RandomState(seed), name)(*args, **kwargs)

    shape = (len(args[0]),) if name == "shuffle" else getattr(run(0), "shape", ())
    rigid = bool(shape) and not _draws_elements_alike(name, args, kwargs)
    draw = draws.next(f"numpy.{name}", shape, rigid=rigid)
    if draw.shape == shape and not draw.row_seeds:
        return run(draw.seed)
    # The first values of a draw do not depend on how many follow.
    if draw.kept:
        stream, size = numpy.random.RandomState(draw.seed), math.prod(draw.shape)
        repeats = range(math.ceil(size / math.prod(shape)))
        parts = [getattr(stream, name)(*args, **kwargs).ravel() for _ in repeats]
        values = numpy.concatenate(parts)[:size].reshape(draw.shape)
        for dim, kept in draw.kept.items():
            values = values.take(kept, dim)
        return values
    rows = [
        run(seed).ravel()[: math.prod(draw.shape)].reshape(draw.shape)
        for seed in draw.row_seeds or [draw.seed]
    ]
    return numpy.broadcast_to(numpy.concatenate(rows, draw.varied_dim), shape).copy()


def _draws_elements_alike(name: str, args: Any, kwargs: Any) -> bool:
    if name == "choice":
        return bool(args[2] if len(args) > 2 else kwargs.get("replace", True))
    if name in (*_REORDERING, "dirichlet", "multinomial", "multivariate_normal"):
        return False
    return not any(getattr(value, "ndim", 0) for value in (*args, *kwargs.values()))
