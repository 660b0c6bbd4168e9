"""What the tests' fork server imports once, and what its children run.

It does not import pytest, which would make each fork larger.
"""

import multiprocessing
import os
from pathlib import Path

from dpfix.verify.child.main import main
from dpfix.verify.child.server import preload
from dpfix.verify.protocol import LOG_FILE


def run_job(folder, own_session):
    import torch

    from dpfix.verify.child import locations

    if own_session:
        os.setsid()
    with Path(folder, LOG_FILE).open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    locations._START = os.getcwd() + os.sep  # The server imported it in another test's folder.
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process()._config.pop("tempdir", None)  # The server's own.
    main(folder)


if os.environ.pop("DPFIX_TESTS_PRELOAD", None):
    preload(["torch", "torch._dynamo", "numpy.random", "dpfix.verify.child.execute"])
