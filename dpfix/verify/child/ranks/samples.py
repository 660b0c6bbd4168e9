"""Makes a sample's random augmentation depend on its index alone, whichever rank loads it."""

from __future__ import annotations

import inspect
import random
import sys
import zlib
from functools import wraps
from typing import Any

import torch
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader, Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from dpfix.verify.child.ranks.shared_draws import SharedDraws
from dpfix.verify.child.recording.python_draws import stream_restorer
from dpfix.verify.child.recording.state import summary
from dpfix.verify.child.recording.torch_draws import stream_lock
from dpfix.verify.records import DrawLog

_NO_WORKERS = {
    "num_workers": 0,
    "timeout": 0,
    "prefetch_factor": None,
    "persistent_workers": False,
    "multiprocessing_context": None,
}


def steady_samples(draws: SharedDraws, log: DrawLog) -> None:
    real_init = _MapDatasetFetcher.__init__

    def initialise(fetcher: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        loads_batches = hasattr(dataset, "__getitems__") and type(dataset) is not Subset
        steady = dataset if loads_batches else _SteadyDataset(dataset, draws, log)
        real_init(fetcher, steady, *args, **kwargs)

    _MapDatasetFetcher.__init__ = initialise  # type: ignore[assignment,method-assign]
    _load_in_this_process()


class _SteadyDataset:
    def __init__(self, dataset: Any, draws: SharedDraws, log: DrawLog) -> None:
        self._dataset, self._draws, self._log = dataset, draws, log
        self._is_probed = False

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Any) -> list[Any]:
        with stream_lock, self._draws.left_alone():
            torch_state, restore = torch.default_generator.get_state(), stream_restorer([])
            try:
                samples = [self._load(index) for index in indexes]
                if samples and not self._is_probed:
                    self._probe(next(iter(indexes)))
                return samples
            finally:
                torch.default_generator.set_state(torch_state)
                restore()

    def _load(self, index: Any, salt: int = 0) -> Any:
        number = index.item() if getattr(index, "ndim", None) == 0 else index
        seed = zlib.crc32(repr(number).encode(), salt)
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed(seed)
        return self._dataset[index]

    def _probe(self, index: Any) -> None:
        self._is_probed = True
        first, again, other = (
            [summary(leaf) for leaf in tree_flatten(self._load(index, salt))[0]]
            for salt in (0, 0, 1)
        )
        self._log.in_training |= first != other
        if first != again and not self._log.unsteady:
            name = type(self._dataset).__name__
            self._log.unsteady = f"{name} has a random generator, or other state, of its own"


def _load_in_this_process() -> None:
    """What a worker draws as it collates cannot be counted. Some datasets need their workers."""
    real_init = DataLoader.__init__
    signature = inspect.signature(real_init)

    @wraps(real_init)
    def initialise(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        if bound.arguments.get("worker_init_fn") is None:
            bound.arguments.update(_NO_WORKERS)
        real_init(*bound.args, **bound.kwargs)

    DataLoader.__init__ = initialise  # type: ignore[method-assign]
