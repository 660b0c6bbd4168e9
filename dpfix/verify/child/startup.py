"""Imports torch, and turns whatever keeps a job from starting into one clear line."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_OLDEST = "2.4"
_NEWEST_TESTED = "2.14.1"


class SetupError(Exception):
    """The code cannot be tested here, through no fault of its own."""


@contextmanager
def supported_torch() -> Iterator[None]:
    """Report an error in dpfix's use of torch's internals as an unsupported version."""
    version = _torch_version()
    try:
        yield
    except SetupError:
        raise
    except OSError as error:  # A full disk, say, which is no fault of torch's.
        raise SetupError(f"cannot set up the run ({_one_line(error)})") from None
    except Exception as error:
        raise SetupError(
            f"dpfix does not work with torch {version} ({_one_line(error)}); upgrade dpfix, "
            f"or use --python to name a Python with torch {_OLDEST} to {_NEWEST_TESTED}"
        ) from None


@contextmanager
def frozen_imports() -> Iterator[None]:
    """Keep the garbage collector away from what this block imports.

    Collecting torch's objects slows its import and Python's exit, and copies a fork's pages.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _torch_version() -> str:
    try:
        import torch

        version = torch.__version__
    except Exception as error:  # A broken install raises all sorts.
        raise SetupError(
            f"{sys.executable} cannot import torch ({_one_line(error)}); "
            "install it, or name another Python with --python"
        ) from None
    if version < _OLDEST:  # torch compares versions as versions.
        raise SetupError(f"torch {_OLDEST} or newer is needed, not {version}")
    return version


def _one_line(error: Exception) -> str:
    # An error in a replica quotes a traceback, which ends in its cause.
    lines = str(error).strip().splitlines() or [""]
    if lines[0].startswith("Caught "):
        return next(line for line in reversed(lines) if line and not line.startswith(" "))
    return f"{type(error).__name__}: {lines[0]}".rstrip(": ")
