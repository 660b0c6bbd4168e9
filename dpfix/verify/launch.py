"""Starts the child process."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from dpfix.verify.protocol import Job, Report

_BOOT = Path(__file__).parent / "child" / "boot.py"


def run_attached(python: str, job: Job) -> int:
    """Runs the job on this terminal, and returns its exit status as a shell would."""
    with TemporaryDirectory(prefix="dpfix-") as folder:
        child = subprocess.Popen(_command(python, job, Path(folder)))
        # The terminal sends Ctrl-C to the child as well, and the script decides what it means.
        with _on(signal.SIGINT, lambda: None), _on(signal.SIGTERM, child.terminate):
            status = child.wait()
    return status if status >= 0 else 128 - status


@dataclass(frozen=True)
class Launcher:
    """Runs jobs out of sight, each with a time limit."""

    python: str
    timeout: float

    def __call__(self, job: Job) -> Report:
        with TemporaryDirectory(prefix="dpfix-") as folder:
            report_path, log_path = Path(folder, "report.json"), Path(folder, "stderr.txt")
            job = replace(job, report_path=str(report_path))
            status = self._wait_for(_command(self.python, job, Path(folder)), log_path)
            if status is None:
                advice = "a longer --timeout" if job.steps else "--steps or a longer --timeout"
                return Report("untested", f"still running after {self.timeout:g} s; use {advice}")
            last_words = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
            if not report_path.exists():
                death = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
                return Report("untested", f"the process ended early ({death}) {last_words}".strip())
            report = Report.load(report_path)
            if report.error == "SystemExit: 2" and ": error: " in last_words:
                report.status, report.error = "untested", last_words  # argparse refused ARGS.
            return report

    def _wait_for(self, command: list[str], log_path: Path) -> int | None:
        with log_path.open("wb") as log:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                env={"PYTHONHASHSEED": "0", **os.environ},
                start_new_session=True,
            )
        try:
            with _on(signal.SIGTERM, lambda: sys.exit(128 + signal.SIGTERM)):
                return child.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            _kill_with_workers(child)


@contextmanager
def _on(number: int, action: Callable[[], object]) -> Iterator[None]:
    previous = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, previous)


def _command(python: str, job: Job, folder: Path) -> list[str]:
    job.save(folder / "job.json")
    return [python, str(_BOOT), str(folder / "job.json")]


def _kill_with_workers(child: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            child.kill()
        else:
            os.killpg(child.pid, signal.SIGKILL)
    child.wait()
