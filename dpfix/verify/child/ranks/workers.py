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
from functools import wraps
from pathlib import Path
from typing import Any

import torch.distributed as dist

from dpfix.verify.child.ranks.board import Board
from dpfix.verify.child.ranks.watcher import Watcher
from dpfix.verify.child.wrapped_calls import Observer, watch_wrapped_calls
from dpfix.verify.protocol import GpuKind
from dpfix.verify.virtual.install import install
from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.process_groups import replace_in_distributed

# The worker's Python need not have dpfix installed.
_JOIN = """
import sys, types
if "dpfix" not in sys.modules:
    sys.modules["dpfix"] = types.ModuleType("dpfix")
    sys.modules["dpfix"].__path__ = [{package!a}]
from dpfix.verify.child.ranks.workers import join
join(*{arguments!a})
"""
_PACKAGE = str(Path(__file__).parents[3])
_POLL_SECONDS = 0.25


def share_gpus_with_workers(kind: GpuKind, gpus: int, board: str) -> None:
    """With a `board`, a worker that joins a process group is watched as a rank."""
    real_preparation = multiprocessing.spawn.get_preparation_data
    code = _JOIN.format(package=_PACKAGE, arguments=(kind, gpus, board))

    class JoinsWhenUnpickled:
        def __reduce__(self) -> tuple[Any, ...]:
            return exec, (code, {})

    def get_preparation_data(name: str) -> dict[str, Any]:
        # A worker unpickles this before it imports any of the user's code.
        return {**real_preparation(name), "dpfix_gpus": JoinsWhenUnpickled()}

    multiprocessing.spawn.get_preparation_data = get_preparation_data


def join(kind: GpuKind, gpus: int, board: str) -> None:
    if kind != "real" and not machine.count:
        install(gpus, on_gpu=kind == "virtual-gpu")
    share_gpus_with_workers(kind, gpus, board)
    if board:
        observers: list[Observer] = []
        watch_wrapped_calls(observers)
        watch_as_rank(Board(board), observers)


def watch_as_rank(board: Board, observers: list[Observer]) -> None:
    """Adds a `Watcher` to the observers, once this process has joined a process group."""

    def watched(real: Any) -> Any:
        @wraps(real)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            result = real(*args, **kwargs)
            if not any(isinstance(observer, Watcher) for observer in observers):
                watcher = Watcher(board, dist.get_rank(), dist.get_world_size())
                observers.append(watcher)
                multiprocessing.util.Finalize(None, watcher.end, exitpriority=0)
            return result

        return init_process_group

    if dist.is_available():
        replace_in_distributed("init_process_group", watched)


def end_a_hang(board: Board, say: Callable[[str], None]) -> None:
    sleep = time.sleep

    def watch() -> None:
        while not (hang := board.hang()):
            sleep(_POLL_SECONDS)
        say(f"dpfix: {hang}")
        for pulse in board.pulses():
            if not pulse.ended and pulse.process != os.getpid():
                with suppress(ProcessLookupError):
                    os.kill(pulse.process, getattr(signal, "SIGKILL", signal.SIGTERM))
        os._exit(1)

    _thread.start_new_thread(watch, ())
