"""Starts the ranks, and keeps them alike."""

from __future__ import annotations

import atexit
import logging
import os
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

HELPER_FORMAT = 2
RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
_doing = ContextVar("doing", default="own work")  # Such as a thread's, or a loader worker's.
_notes: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # For each model.


class _Rank:
    device = torch.device("cpu")
    group: Any = None  # Small messages go through gloo, so that no GPU waits for them.
    syncs_batch_norm = False


def start(sync_batch_norm: bool = True) -> None:
    """Joins the other ranks, and gives all of them the random state of rank 0."""
    pid = f"#{os.getpid()}"  # A loader's workers inherit torchrun's variables, and are no ranks.
    if WORLD_SIZE == 1 or _Rank.group or os.environ.setdefault("RANK_PID", pid) != pid:
        return
    if not os.environ.get("PYTHONHASHSEED", "").isdigit():  # It orders sets, from Python's start.
        command = getattr(sys, "orig_argv", [sys.executable, *sys.argv])
        os.execve(sys.executable, command, {**os.environ, "PYTHONHASHSEED": "0"})
    if torch.cuda.is_available():
        _Rank.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        _Rank.syncs_batch_norm = sync_batch_norm
        torch.cuda.set_device(_Rank.device)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    atexit.register(lambda: hasattr(sys, "last_value") or dist.destroy_process_group())
    _Rank.group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    _doing.set("the program")
    os.register_at_fork(after_in_child=lambda: _doing.set("own work"))
    for get_state, set_state in _generators():
        set_state(from_main(get_state()))
    if RANK:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        logging.disable(logging.INFO)
        sys.addaudithook(_refuse_writes)


def share_random_state(result: Any = None) -> Any:
    """Gives every rank the global generators of rank 0, and its `result`."""
    for get_state, set_state in _generators() if _is_in_step() else ():
        set_state(from_main(get_state()))
    return from_main(result)


def _generators() -> list[Any]:
    """How to get and set the state of each. The device's comes last."""
    owners = (torch, torch.cuda) if _Rank.device.type == "cuda" else (torch,)
    numpy = [sys.modules["numpy"].random] if "numpy" in sys.modules else []
    found = [(random.getstate, random.setstate), *((n.get_state, n.set_state) for n in numpy)]
    return [*found, *((owner.get_rng_state, owner.set_rng_state) for owner in owners)]


def from_main(value: Any) -> Any:
    """Rank 0's value, on every rank."""
    box = [value]
    if _is_in_step():
        if not _agreed("from_main"):
            sys.exit("multi_gpu: the ranks took different paths; put the test in from_main")
        dist.broadcast_object_list(box, group=_Rank.group)
    return box[0] if RANK else value


def _is_in_step() -> bool:
    return _doing.get() in ("the program", "a whole call")


def _agreed(*facts: object) -> bool:
    """Waits for all ranks, and tells whether they have the same facts."""
    bounds = torch.tensor([1, -1], device="cpu") * hash(repr(facts))
    dist.all_reduce(bounds, dist.ReduceOp.MAX, _Rank.group)
    return not bounds.sum()


@contextmanager
def _while_doing(work: str) -> Iterator[None]:
    token = _doing.set(work)
    try:
        yield
    finally:
        _doing.reset(token)


def _refuse_writes(event: str, details: tuple[Any, ...]) -> None:
    """Keeps a rank but the first from destroying a file, other than in a cache or in /tmp."""
    writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
    removes = event == "shutil.rmtree" or (event in ("os.remove", "os.rename") and details[-1] < 0)
    if (writes or removes) and not isinstance(details[0], int) and _doing.get() != "an effect":
        path, here = os.path.abspath(os.fsdecode(details[0])), os.getcwd() + os.sep
        path = path[len(here) :] if path.startswith(here) and here.count(os.sep) > 2 else path
        caches = tuple(v for k, v in os.environ.items() if v and re.search("TMPD|CACHE|._HOME", k))
        if not (re.search(r"(^|/)(\.|__pyc)|^/(dev|proc|tmp)\b", path) or path.startswith(caches)):
            print(f"multi_gpu: every rank writes {path}; put the call in on_main", file=sys.stderr)
            if not (writes and details[2] & os.O_APPEND):
                raise RuntimeError(f"every rank would write {path}")
