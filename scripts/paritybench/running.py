"""Runs cases with a time limit, and remembers the outcomes."""

import hashlib
import importlib
import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import dpfix.verify
from scripts.paritybench.worker import Machine, Outcome, SuiteFile, serve

_WALL_SECONDS_PER_CASE = 180


class Runner:
    def __init__(self, cache: Path) -> None:
        torch.set_num_threads(1)
        importlib.import_module("torch._dynamo")  # Once here, not in every fork.
        self.cache = cache / _harness_version()
        self.cache.mkdir(parents=True, exist_ok=True)

    def run(self, file: SuiteFile, indices: list[int], machine: Machine) -> dict[int, Outcome]:
        path = self.cache / f"{hashlib.sha256(file.source).hexdigest()[:24]}-{machine}.json"
        stored = json.loads(path.read_text()) if path.exists() else {}
        known = {int(index): Outcome(**fields) for index, fields in stored.items()}
        while missing := [index for index in indices if index not in known]:
            known.update(_run_until_crash(file, missing, machine))
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps({index: asdict(known[index]) for index in known}))
            draft.replace(path)
        return {index: known[index] for index in indices}


def _harness_version() -> str:
    """Changes with anything but the file itself that can change an outcome."""
    here, verify = Path(__file__).parent, Path(dpfix.verify.__file__).parent
    sources = [here / "worker.py", here / "loading.py", *sorted(verify.glob("virtual/*.py"))]
    digest = hashlib.sha256(f"{sys.prefix} {sys.version} {torch.__version__}".encode())
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def _run_until_crash(
    file: SuiteFile, indices: list[int], machine: Machine
) -> Iterator[tuple[int, Outcome]]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=serve, args=(file, indices, machine, sender))
    worker.start()
    sender.close()
    try:
        imported, _ = _receive(receiver)
        if imported.error:
            yield from ((index, Outcome(f"on import: {imported.error}")) for index in indices)
            return
        for index in indices:
            outcome, alive = _receive(receiver)
            yield index, outcome
            if not alive:
                return
    finally:
        assert worker.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.kill()
        worker.join()
        receiver.close()


def _receive(receiver: Connection) -> tuple[Outcome, bool]:
    """The next outcome, and whether the worker can go on."""
    if not receiver.poll(_WALL_SECONDS_PER_CASE):
        return Outcome(f"still running after {_WALL_SECONDS_PER_CASE} s"), False
    try:
        return receiver.recv(), True
    except EOFError:
        return Outcome("the process crashed, or reached its limit of CPU time"), False
