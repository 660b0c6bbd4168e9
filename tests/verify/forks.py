"""Runs jobs as the child process does, but forked from a server that has imported torch once."""

import multiprocessing
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from dpfix.verify.protocol import JOB_FILE, LOG_FILE, REPORT_FILE, SCRATCH_FOLDER, Report
from dpfix.verify.scratch.temporary import remove_temporary_files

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


def launch(job):
    with TemporaryDirectory(dir=job.workspace or None) as folder:
        job.save(Path(folder, JOB_FILE))
        child = _server.Process(target=_child, args=(folder,))
        child.start()
        child.join(300)
        child.kill()
        remove_temporary_files(f"{folder}/{SCRATCH_FOLDER}")
        return Report.load(Path(folder, REPORT_FILE))


def run(job):
    """As `dpfix run` does. Returns the exit status, and all that was printed."""
    with TemporaryDirectory() as folder:
        job.save(Path(folder, JOB_FILE))
        child = _server.Process(target=_logged_child, args=(folder,))
        child.start()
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
    main(folder)
