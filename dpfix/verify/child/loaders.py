"""Lets a listener follow each pass over a DataLoader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpfix.verify.virtual.patching import replaces


class PassListener(Protocol):
    def asked_for(self, indexes: Any) -> None:
        """The sampler has chosen the next batch. Workers ask ahead."""

    def went_on(self, *, has_ended: bool) -> None:
        """The script has asked for a batch."""


def watch_loaders(on_pass: Callable[[Any], PassListener]) -> None:
    """Call `on_pass` with the loader's iterator as each pass begins."""
    passes: WeakKeyDictionary[Any, tuple[Any, PassListener]] = WeakKeyDictionary()

    def listener_of(iterator: Any) -> PassListener:
        # With persistent workers, one iterator serves every pass.
        if iterator not in passes or passes[iterator][0] is not iterator._sampler_iter:
            passes[iterator] = (iterator._sampler_iter, on_pass(iterator))
        return passes[iterator][1]

    @replaces(_BaseDataLoaderIter, "_next_index")
    def next_index(real: Any, iterator: Any) -> Any:
        indexes = real(iterator)
        listener_of(iterator).asked_for(indexes)
        return indexes

    @replaces(_BaseDataLoaderIter, "__next__")
    def next_batch(real: Any, iterator: Any) -> Any:
        try:
            batch = real(iterator)
        except StopIteration:
            listener_of(iterator).went_on(has_ended=True)
            raise
        listener_of(iterator).went_on(has_ended=False)
        return batch
