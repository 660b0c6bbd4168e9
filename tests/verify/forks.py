"""Runs jobs as the child process does, but forked from a server that has imported torch once."""

import io
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest

from dpfix.verify.isolation.protection import choose_protection
from dpfix.verify.launch import Launcher
from dpfix.verify.processes import Processes
from dpfix.verify.progress import Progress
from dpfix.verify.protocol import JOB_FILE, LOG_FILE

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="torch is not installed")

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["torch", "torch._dynamo", "numpy.random"])


@cache
def real_gpus():
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(probe, capture_output=True, check=True).stdout)


def require(kind, gpus=2):
    needed = {"virtual-cpu": 0, "virtual-gpu": 1, "real": gpus}[kind]
    if needed and real_gpus() < needed:
        pytest.skip(f"needs {needed} real CUDA GPU(s), and this machine has {real_gpus()}")


class _Processes(Processes):
    def begin(self, folder, workspace):
        (folder / LOG_FILE).touch()
        self._child = _start(_hidden_child, str(folder))

    def wait(self, seconds):
        self._child.join(seconds)
        return self._child.exitcode

    def end(self):
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.kill()
        self._child.join()


@cache
def best_protection():
    return choose_protection("auto", os.getcwd())


def launch(job):
    return Launcher(_Processes(sys.executable), 120, Progress(io.StringIO()))(job)


def _start(target, folder):
    child = _server.Process(target=target, args=(folder,))
    with mock.patch.dict(os.environ, PYTHONHASHSEED="0"):  # As `verify` starts its own server.
        child.start()
    return child


def _hidden_child(folder):
    os.setsid()
    _logged_child(folder)


def run(job):
    """As `dpfix run` does. Returns the exit status, and all that was printed."""
    with TemporaryDirectory() as folder:
        # One hash seed spares the ranks the import of torch.
        replace(job, hash_seed="0").save(Path(folder, JOB_FILE))
        child = _start(_logged_child, folder)
        child.join(300)
        child.kill()
        return child.exitcode, Path(folder, LOG_FILE).read_text()


def _logged_child(folder):
    with Path(folder, LOG_FILE).open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    _child(folder)


def _child(folder):
    import torch

    from dpfix.verify.child.main import main

    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process()._config.pop("tempdir", None)  # The server's own.
    main(folder)
