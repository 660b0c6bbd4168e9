"""Runs one file's cases in a forked, confined process."""

import hashlib
import linecache
import os
import random
import re
import signal
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

import numpy
import torch

from dpfix.verify.child.failures import describe_failure
from dpfix.verify.child.wrapped_calls import named_tensors, watch_wrapped_calls
from dpfix.verify.virtual.install import install
from scripts.paritybench.loading import load
from scripts.paritybench.sandbox import confine

Machine = Literal["cpu", "cpu-filled", "gpus"]
"""`cpu-filled` gives uninitialised memory a fixed value."""

_GPUS = 2
_CPU_SECONDS_PER_CASE = 40
_EXPLANATION = re.compile(r"^ +((?:held by|computed from|created at|cause:) .*)", re.MULTILINE)


@dataclass(frozen=True)
class Outcome:
    error: str = ""
    """Empty if the case ran. Further lines show the user's code."""
    digest: str = ""
    """Of the output, on the CPU."""


@dataclass(frozen=True)
class SuiteFile:
    name: str
    source: bytes
    helpers: bytes


def serve(file: SuiteFile, indices: list[int], machine: Machine, parent: Connection) -> None:
    """Sends an outcome for the import, and then one for each case."""
    os.setsid()
    silence = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(silence, stream)
    sys.dont_write_bytecode = True
    confine()
    if machine == "gpus":
        install(_GPUS)
        watch_wrapped_calls()
    elif machine == "cpu-filled":
        torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        _seed()
        load("_paritybench_helpers", file.helpers)
        cases = load(file.name.removesuffix(".py"), file.source).TESTCASES
    except BaseException as error:
        parent.send(_failure(error))
        return
    parent.send(Outcome())
    for index in indices:
        # CPU time, so that a busy machine does not change the outcome. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_PER_CASE)
        try:
            outcome = _run_case(cases[index], machine)
        except BaseException as error:
            outcome = _failure(error)
        parent.send(outcome)


def _seed() -> None:
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


def _run_case(case: Any, machine: Machine) -> Outcome:
    model_class, constructor_arguments, forward_arguments, _ = case
    _seed()
    args, kwargs = constructor_arguments()
    model = model_class(*args, **kwargs)
    if not isinstance(model, torch.nn.Module):
        return Outcome("the class was replaced by a stand-in")
    args, kwargs = forward_arguments()
    if machine != "gpus":
        return Outcome(digest=_digest(model(*args, **kwargs)))
    model.cuda()
    torch.nn.DataParallel(model)(*_for_each_gpu(args), **_for_each_gpu(kwargs))
    return Outcome()


def _for_each_gpu(value: Any) -> Any:
    """Repeats the batch, so that each replica gets the case's whole input."""
    if isinstance(value, torch.Tensor):
        return (torch.cat([value] * _GPUS) if value.dim() else value).cuda()
    if isinstance(value, (list, tuple)):
        return type(value)(map(_for_each_gpu, value))
    if isinstance(value, dict):
        return type(value)({key: _for_each_gpu(item) for key, item in value.items()})
    return value


def _digest(output: Any) -> str:
    digest = hashlib.sha256()
    for name, tensor in named_tensors(output, "output"):
        dense = tensor.detach().to_dense()
        digest.update(f"{name} {dense.dtype} {dense.shape}".encode())
        digest.update((dense if dense.is_complex() else dense.double()).numpy(force=True).tobytes())
    return digest.hexdigest()[:16]


def _failure(error: BaseException) -> Outcome:
    failure = describe_failure(error)
    path, _, line = failure.location.rpartition(":")
    lines = [failure.message[:200]]
    if path:
        lines.append(f"at {failure.location}: {linecache.getline(path, int(line)).strip()}")
    return Outcome("\n".join([*lines, *_EXPLANATION.findall(failure.traceback)]))
