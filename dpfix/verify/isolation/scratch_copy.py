"""Moves a run into a copy of its project. What is not copied is a link to the real thing."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress

from dpfix.verify.isolation.prefill import (
    SmallCopies,
    entries_of,
    path_in,
    small_folders,
    with_parents,
)
from dpfix.verify.isolation.tree import COPY_VARIABLE, TREE_FOLDER, mark_as_prefilled, seen_name

_NAMES_A_FOLDER = re.compile(r"(?!PYTHON)(\w+_)?(HOME|CACHE|DIR|PWD)|MPLCONFIGDIR")


def enter(folder: str, project: str) -> None:
    start, tree = os.getcwd(), f"{folder}/{TREE_FOLDER}"
    copies, prefilled = SmallCopies(), dict.fromkeys([*small_folders(project), start])
    for path in prefilled:
        for step in with_parents(path):
            _expand(tree, step, copies if step in prefilled else None)
    mark_as_prefilled(tree)
    os.chdir(tree + start)
    os.environ[COPY_VARIABLE] = tree
    for name, value in os.environ.items():
        if _NAMES_A_FOLDER.fullmatch(name):
            os.environ[name] = seen_argument(value)
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=folder)


def seen_argument(argument: str) -> str:
    """Return the argument with the absolute path in it pointed to the copy."""
    path = path_in(argument)
    return argument.removesuffix(path) + seen_name(path) if path else argument


def import_from_the_copy(project: str) -> None:
    """Point `sys.path` to the copy, so that `__file__` leads to where the script may write."""
    for index, entry in enumerate(sys.path):
        if f"{entry}/".startswith(f"{project}/") and "-packages" not in entry:
            sys.path[index] = seen_name(entry)


def make_writable(path: str, *, follows_link: bool, keeps_content: bool) -> None:
    """Replace the links on the way to a path that Python is about to change."""
    tree = os.environ[COPY_VARIABLE]
    target = os.path.realpath(path if follows_link else os.path.dirname(path))
    if not path.startswith(tree) or target.startswith((tree, "/dev/", "/proc/")):
        return
    with suppress(OSError), open(f"{tree}.lock", "w") as lock:
        os.lockf(lock.fileno(), os.F_LOCK, 0)
        for step in with_parents(target):
            _expand(tree, step)
        if os.path.isfile(target) and os.readlink(tree + target) == target:
            draft = f"{tree}.draft"
            shutil.copy2(target if keeps_content else lock.name, draft)
            os.replace(draft, tree + target)


def _expand(tree: str, folder: str, copies: SmallCopies | None = None) -> None:
    """Turn the link to a real folder into a folder with a link or a copy for each entry."""
    own = (tree + folder).rstrip("/")
    if os.path.isdir(own) and not os.path.islink(own):
        return
    draft = tempfile.mkdtemp(dir=os.path.dirname(tree))
    for entry in entries_of(folder):
        path = os.path.join(draft, entry.name)
        if entry.is_symlink():
            with suppress(OSError):
                target = os.readlink(entry)
                os.symlink(tree + target if os.path.isabs(target) else target, path)
        elif not (copies and copies.copy(entry, path)):
            os.symlink(entry.path, path)
    with suppress(FileNotFoundError):
        os.unlink(own)
    os.rename(draft, own)
