"""Finds out how many real GPUs work, without starting CUDA in this process.

Once CUDA has started, it ignores CUDA_VISIBLE_DEVICES and is lost to forked workers. So another
process tries it. This file imports nothing from dpfix, so that it can be that process's script.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import warnings
from typing import NamedTuple

import torch

_PATIENCE_SECONDS = 120


class Hardware(NamedTuple):
    working: int
    """How many of the first GPUs ran a kernel."""
    problem: str = ""
    """Why the next one did not, if torch lists another."""


def probe(count: int) -> Hardware:
    """Try at most `count` GPUs."""
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return Hardware(0)
    answer = _ask_a_fork(count) if hasattr(os, "fork") else _ask_a_new_python(count)
    try:
        return Hardware(*json.loads(answer))
    except ValueError:
        return Hardware(0, "the process that tried it crashed or hung")


def _try_gpus(count: int) -> str:
    warnings.simplefilter("ignore")
    working, problem = 0, ""
    try:
        # The count comes from the driver's management library, and proves nothing about CUDA.
        for gpu in range(min(count, torch.cuda.device_count())):
            torch.ones(1, device=f"cuda:{gpu}").item()
            working += 1
    except Exception as error:
        problem = str(error).strip().partition("\n")[0] or type(error).__name__
    return json.dumps([working, problem])


def _ask_a_fork(count: int) -> str:
    """Try the GPUs in a fork, which saves importing torch again."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_PATIENCE_SECONDS)
            os.write(writer, _try_gpus(count).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return answer


def _ask_a_new_python(count: int) -> str:
    command = [sys.executable, __file__, str(count)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return ""
    return done.stdout.strip().rpartition("\n")[2]


if __name__ == "__main__":
    print(_try_gpus(int(sys.argv[1])))
