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
from multiprocessing import forkserver
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest

from dpfix.verify.isolation.protection import choose_protection
from dpfix.verify.launch import Launcher
from dpfix.verify.processes import Processes
from dpfix.verify.progress import Progress
from dpfix.verify.protocol import JOB_FILE, LOG_FILE
from tests.verify import fork_server

ROOT = Path(__file__).parents[2]

needs_torch = pytest.mark.needs_torch

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload([fork_server.__name__])


@cache
def real_gpus():
    if not any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg", "/dev/kfd"])):
        return 0  # With no driver, it need not import torch to ask.
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(probe, capture_output=True, check=True).stdout)


def require(kind, gpus=2):
    needed = {"virtual-cpu": 0, "virtual-gpu": 1, "real": gpus}[kind]
    if needed and real_gpus() < needed:
        pytest.skip(f"needs {needed} real CUDA GPU(s), and this machine has {real_gpus()}")


class _Processes(Processes):
    def begin(self, folder, workspace):
        (folder / LOG_FILE).touch()
        self._child = _start(str(folder), own_session=True)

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


@cache
def _start_server():
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # `verify` starts its own server with this hash seed too.
    with mock.patch.dict(os.environ, PYTHONHASHSEED="0", PYTHONPATH=path, DPFIX_TESTS_PRELOAD="1"):
        forkserver.ensure_running()


def _start(folder, *, own_session):
    _start_server()
    child = _server.Process(target=fork_server.run_job, args=(folder, own_session))
    child.start()
    return child


def run(job):
    """As `dpfix run` does. Returns the exit status, and all that was printed."""
    with TemporaryDirectory() as folder:
        # One hash seed spares the ranks the import of torch.
        replace(job, hash_seed="0").save(Path(folder, JOB_FILE))
        child = _start(folder, own_session=False)
        child.join(300)
        child.kill()
        return child.exitcode, Path(folder, LOG_FILE).read_text()
