"""Lets a listener follow each pass over a DataLoader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch.utils.data.dataloader import _BaseDataLoaderIter


class PassListener(Protocol):
    def asked_for(self, indexes: Any) -> None:
        """The sampler has chosen the next batch. Workers ask ahead."""

    def went_on(self, *, has_ended: bool) -> None:
        """The script has asked for a batch."""


def watch_loaders(on_pass: Callable[[Any], PassListener]) -> None:
    """`on_pass` gets the loader's iterator as each pass begins."""
    base: Any = _BaseDataLoaderIter
    real_next, real_index = base.__next__, base._next_index
    passes: WeakKeyDictionary[Any, tuple[Any, PassListener]] = WeakKeyDictionary()

    def listener_of(iterator: Any) -> PassListener:
        # With persistent workers, one iterator serves every pass.
        if iterator not in passes or passes[iterator][0] is not iterator._sampler_iter:
            passes[iterator] = (iterator._sampler_iter, on_pass(iterator))
        return passes[iterator][1]

    def next_index(iterator: Any) -> Any:
        indexes = real_index(iterator)
        listener_of(iterator).asked_for(indexes)
        return indexes

    def next_batch(iterator: Any) -> Any:
        try:
            batch = real_next(iterator)
        except StopIteration:
            listener_of(iterator).went_on(has_ended=True)
            raise
        listener_of(iterator).went_on(has_ended=False)
        return batch

    base.__next__, base._next_index = next_batch, next_index
