"""The seeds of `verify`'s runs. Rank 0 has the original's, and each other rank has its own."""

from __future__ import annotations

import itertools
import random
from contextlib import suppress
from typing import Any

import torch

from dpfix.verify.protocol import Job


def hash_seed(job: Job, rank: int) -> str:
    """Choose a rank's PYTHONHASHSEED, which orders sets. Each of torchrun's ranks has its own."""
    if job.hash_seed:
        return job.hash_seed
    if job.role == "run":
        return str(random.SystemRandom().randrange(2**32)) if rank else "random"
    if not rank or (job.recipe and job.recipe.one_hash_seed):
        return "0"
    # A small set may keep its order under one other seed, so the untouched run tries a second.
    return str(rank if job.recipe else rank + job.gpus)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    with suppress(ImportError):
        import numpy

        numpy.random.seed(seed)
        real_generator, seeds = numpy.random.default_rng, itertools.count(seed << 32)

        def default_rng(seed: Any = None) -> Any:
            return real_generator(next(seeds) if seed is None else seed)

        numpy.random.default_rng = default_rng
