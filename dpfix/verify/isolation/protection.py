"""Chooses a way to protect the user's files, and puts a run under it."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Literal

from dpfix.verify.isolation import landlock, overlay, scratch_copy
from dpfix.verify.isolation.prefill import path_in
from dpfix.verify.isolation.tree import remove_folder

Protection = Literal["overlay", "landlock", "none"]

_BEST_FIRST: tuple[Protection, ...] = ("overlay", "landlock")


class UnprotectedError(Exception):
    """This machine cannot keep the script from the user's files."""


def choose_protection(wanted: Protection | Literal["auto"], project: str) -> Protection:
    if wanted == "none":
        return wanted
    problems = []
    for protection in _BEST_FIRST if wanted == "auto" else [wanted]:
        problem = _try(protection, project) if sys.platform == "linux" else "it needs Linux"
        if not problem:
            return protection
        problems.append(f"{protection}: {problem}")
    raise UnprotectedError(
        f"cannot protect your files from the script here ({'; '.join(problems)}). "
        "With --protect-files none it runs all the same, and may change or delete them"
    )


def protect(
    protection: Protection, folder: str, workspace: str, project: str, args: Sequence[str] = ()
) -> None:
    """Send all later writes to a scratch tree in `folder`. The process must have one thread."""
    if protection == "overlay":
        overlay.enter(folder, workspace, project, filter(None, map(path_in, args)))
        return
    if os.name == "posix":
        scratch_copy.enter(folder, project)
    if protection == "landlock":
        landlock.restrict(workspace, project)


def _try(protection: Protection, project: str) -> str:
    """Try a protection in a fork, and return what goes wrong, or ""."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix="dpfix-"))
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            if protection == "landlock":
                landlock.restrict(folder, project)
            else:
                protect(protection, folder, folder, project)
            os._exit(0)
        except OSError as error:
            os.write(writer, str(error.strerror).encode(errors="replace"))
        finally:
            os._exit(1)
    os.close(writer)
    try:
        with open(reader) as pipe:
            problem = pipe.read()
        return (problem or "the system forbids it") if os.waitpid(child, 0)[1] else ""
    finally:
        remove_folder(folder)
