"""Installs the view in this process."""

from __future__ import annotations

import multiprocessing.util
import sys
import tempfile

from dpfix.verify.scratch import builtin_open, os_functions
from dpfix.verify.scratch.databases import redirect_databases
from dpfix.verify.scratch.guard import guard_real_files
from dpfix.verify.scratch.libraries import redirect_libraries
from dpfix.verify.scratch.lookup import Lookup
from dpfix.verify.scratch.programs import watch_programs
from dpfix.verify.scratch.removals import replace_rm
from dpfix.verify.scratch.replacing import replace_everywhere
from dpfix.verify.scratch.spawned import share_with_spawned_workers
from dpfix.verify.scratch.store import Store

_store: Store | None = None


def redirect_writes(folder: str, untouched: list[str]) -> None:
    """From now on, what this process and its workers change goes to the empty `folder`.

    Paths under `untouched` stay real.
    """
    prepare_view(folder, untouched)
    join_view(folder, untouched)


def prepare_view(folder: str, untouched: list[str]) -> None:
    """Once for all the processes that are to join it."""
    if sys.platform != "win32":
        replace_rm(Store(folder, untouched, tempfile.gettempdir()))


def join_view(folder: str, untouched: list[str]) -> None:
    if sys.platform != "win32":
        install_view(Store(folder, untouched, tempfile.gettempdir()))
        # Chosen now, for the workers' sockets. If the script moved `tempfile.tempdir` into the
        # view, their paths would be too long.
        multiprocessing.util.get_temp_dir()


def install_view(store: Store) -> None:
    global _store
    if _store:
        raise RuntimeError("writes are already redirected")
    _store = store
    lookup = Lookup(store)
    replace_everywhere(
        os_functions.replacements(lookup)
        + builtin_open.replacements(lookup)
        + watch_programs(lookup)
    )
    redirect_libraries(lookup)
    redirect_databases(lookup)
    share_with_spawned_workers(store)
    guard_real_files(store)


def escapes() -> list[str]:
    """Sentences on what this run and its workers did that the view could not hold."""
    if sys.platform == "win32":
        return ["On Windows, the script's writes go to the real files."]
    return _store.escapes() if _store else []
