"""Ranks that the script starts itself, as with `mp.spawn`."""

from __future__ import annotations

import _thread
import multiprocessing.spawn
import multiprocessing.util
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch.distributed as dist

from dpfix.verify.child.ranks.board import Board
from dpfix.verify.child.ranks.watcher import Watcher
from dpfix.verify.child.wrapped_calls import Observer, watch_wrapped_calls
from dpfix.verify.protocol import GpuKind
from dpfix.verify.rank_faults import closing_lines
from dpfix.verify.virtual.distributed.process_groups import replace_in_distributed
from dpfix.verify.virtual.install import install
from dpfix.verify.virtual.machine import machine

# The worker's Python need not have dpfix installed.
_JOIN = """
import sys, types
if "dpfix" not in sys.modules:
    sys.modules["dpfix"] = types.ModuleType("dpfix")
    sys.modules["dpfix"].__path__ = [{package!a}]
from dpfix.verify.child.startup import frozen_imports
with frozen_imports():
    from {function.__module__} import {function.__name__} as join
join(*{arguments!a})
"""
_PACKAGE = str(Path(__file__).parents[3])
_POLL_SECONDS = 0.25


def prepare_spawned_workers(
    function: Callable[..., None],
    arguments: tuple[object, ...],
    hash_seed: Callable[[int], str | None] = lambda worker: None,
) -> None:
    """Make each spawned worker first call `function`, with its number and then `arguments`."""
    real_preparation, numbers = multiprocessing.spawn.get_preparation_data, count()

    class JoinsWhenUnpickled:
        def __init__(self, worker: int) -> None:
            given = (worker, *arguments)
            self.code = _JOIN.format(package=_PACKAGE, function=function, arguments=given)

        def __reduce__(self) -> tuple[Any, ...]:
            return exec, (self.code, {})

    def get_preparation_data(name: str) -> dict[str, Any]:
        if name == "ignore":  # A fork server is starting.
            return real_preparation(name)
        worker = next(numbers)
        if seed := hash_seed(worker):
            os.environ["PYTHONHASHSEED"] = seed
        return {**real_preparation(name), "dpfix": JoinsWhenUnpickled(worker)}

    multiprocessing.spawn.get_preparation_data = get_preparation_data


def on_joining_a_group(
    before: Callable[[], None] = lambda: None,
    after: Callable[[int, int], None] = lambda rank, ranks: None,
) -> None:
    def init_process_group(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        before()
        result = real(*args, **kwargs)
        after(dist.get_rank(), dist.get_world_size())
        return result

    if dist.is_available():
        replace_in_distributed("init_process_group", init_process_group)


def share_gpus_with_workers(kind: GpuKind, gpus: int, board: str) -> None:
    """Give spawned workers these GPUs. With a `board`, watch those that become ranks."""
    prepare_spawned_workers(join, (kind, gpus, board))


def join(worker: int, kind: GpuKind, gpus: int, board: str) -> None:
    if kind != "real" and not machine.count:
        install(gpus, on_gpu=kind == "virtual-gpu")
    share_gpus_with_workers(kind, gpus, board)
    if board:
        observers: list[Observer] = []
        watch_wrapped_calls(observers)
        watch_as_rank(Board(board), observers)


def watch_as_rank(board: Board, observers: list[Observer]) -> None:
    """Add a `Watcher` to the observers once this process has joined a process group."""

    def watch(rank: int, ranks: int) -> None:
        if not any(isinstance(observer, Watcher) for observer in observers):
            watcher = Watcher(board, rank, ranks)
            observers.append(watcher)
            multiprocessing.util.Finalize(None, watcher.end, exitpriority=0)

    on_joining_a_group(after=watch)


def end_a_hang(board: Board, say: Callable[[str], None]) -> None:
    sleep = time.sleep

    def watch() -> None:
        while not (hang := board.hang()):
            sleep(_POLL_SECONDS)
        for line in [*closing_lines(board.logs()), hang]:
            say(f"dpfix: {line}")
        for status in board.rank_statuses():
            if not status.ended and status.process != os.getpid():
                with suppress(ProcessLookupError):
                    os.kill(status.process, getattr(signal, "SIGKILL", signal.SIGTERM))
        os._exit(1)

    _thread.start_new_thread(watch, ())
