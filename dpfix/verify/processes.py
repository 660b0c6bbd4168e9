"""Starts and ends the child processes that run `verify`'s jobs."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpfix.verify.protocol import LOG_FILE, Report, users_hash_seed

_BOOT = Path(__file__).parent / "child" / "boot.py"
_SLOW_IMPORT = os.path.join("torch", "_dynamo", "__init__.py")
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
"""For torch's large tensors. Without them, page faults take half the time of a large model."""


class StartError(Exception):
    """The user's Python could not be started."""


def start(python: str, *arguments: object, **options: Any) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen([python, str(_BOOT), *map(str, arguments)], **options)
    except OSError as error:
        raise StartError(f"cannot start {python}: {error.strerror}") from None


class Processes:
    """Runs one job at a time, each in a new Python."""

    def __init__(self, python: str) -> None:
        self._python = python
        self._process: subprocess.Popen[bytes] | None = None

    def begin(self, folder: Path, workspace: str) -> None:
        self._start(folder, folder)

    def wait(self, seconds: float) -> int | None:
        """Return the job's exit status, or None if it is still running."""
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def end(self) -> None:
        """Kill the job, and whatever it has started."""
        if self._process:
            _kill_with_workers(self._process.pid)
            self._process.wait()
            self._process = None

    def learn(self, report: Report) -> None:
        """Use what a job did to start the next one sooner."""

    def close(self) -> None:
        pass

    def _start(self, folder: Path, *arguments: object, **options: Any) -> None:
        with (folder / LOG_FILE).open("ab") as log:
            self._process = start(
                self._python,
                *arguments,
                stdout=subprocess.DEVNULL,
                stderr=log,
                env={**_HUGE_PAGES, **os.environ, "PYTHONHASHSEED": users_hash_seed() or "0"},
                start_new_session=True,
                **options,
            )


class Forks(Processes):
    """Forks each job from one Python that has imported torch."""

    def __init__(self, python: str) -> None:
        super().__init__(python)
        # Nothing of the user's: it has to be imported after the GPUs and the files are set up.
        self._modules = ["numpy.random", "dpfix.verify.child.execute"]
        self._replies_so_far: list[int] = []

    def begin(self, folder: Path, workspace: str) -> None:
        if self._process is None:
            (theirs_in, requests), (replies, theirs_out) = os.pipe(), os.pipe()
            self._requests, self._replies = (
                open(requests, "wb", buffering=0),  # noqa: SIM115
                open(replies, "rb", buffering=0),  # noqa: SIM115
            )
            with open(theirs_in), open(theirs_out, "w"):
                self._start(folder, theirs_in, theirs_out, pass_fds=(theirs_in, theirs_out))
        self._replies_so_far = []
        with suppress(BrokenPipeError):  # `wait` gives the reason.
            request = json.dumps([str(folder), workspace, self._modules])
            self._requests.write(f"{request}\n".encode())

    def wait(self, seconds: float) -> int | None:
        while len(self._replies_so_far) < 2:
            if not select.select([self._replies], [], [], seconds)[0]:
                return None
            if not (line := self._replies.readline()):
                return super().wait(seconds)
            self._replies_so_far.append(int(line))
        return self._replies_so_far[1]

    def end(self) -> None:
        if not self._replies_so_far:
            self._stop_the_server()
            return
        child = self._replies_so_far[0]
        with suppress(ProcessLookupError):
            if len(self._replies_so_far) == 1:
                os.kill(child, signal.SIGKILL)  # It may not lead its own group yet.
        _kill_with_workers(child)
        self.wait(10)
        if len(self._replies_so_far) < 2:
            self._stop_the_server()

    def learn(self, report: Report) -> None:
        """Preload torch's compiler once a job has imported it, as the first optimizer does."""
        if any(path.endswith(_SLOW_IMPORT) for path in report.imported):
            self._modules.append("torch._dynamo")

    def close(self) -> None:
        self._stop_the_server()

    def _stop_the_server(self) -> None:
        if self._process:
            super().end()
            self._requests.close()
            self._replies.close()


def processes_for(python: str) -> Processes:
    """Return `Forks` on Linux, where forking after torch's import is safe, else `Processes`."""
    return Forks(python) if sys.platform == "linux" else Processes(python)


def _kill_with_workers(process: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            os.kill(process, signal.SIGTERM)
        else:
            os.killpg(process, signal.SIGKILL)
