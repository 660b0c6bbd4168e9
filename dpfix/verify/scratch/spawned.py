"""Carries the view into the workers that `multiprocessing` spawns. Forked ones inherit it."""

from __future__ import annotations

import multiprocessing.spawn
import os
from typing import Any

from dpfix.verify.scratch.store import Store

# The worker's Python need not have dpfix installed.
_JOIN = """
import sys, types
if "dpfix" not in sys.modules:
    sys.modules["dpfix"] = types.ModuleType("dpfix")
    sys.modules["dpfix"].__path__ = [{package!a}]
from dpfix.verify.scratch.redirect import install_view
from dpfix.verify.scratch.store import Store
install_view(Store(*{place!a}))
"""
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def joining_code(store: Store) -> str:
    """Python that installs this view in a new process."""
    place = (store.folder, store.untouched, store.temporary_folder)
    return _JOIN.format(package=_PACKAGE, place=place)


def share_with_spawned_workers(store: Store) -> None:
    real_preparation = multiprocessing.spawn.get_preparation_data

    class JoinsWhenUnpickled:
        def __reduce__(self) -> tuple[Any, ...]:
            return exec, (joining_code(store), {})

    def get_preparation_data(name: str) -> dict[str, Any]:
        # A worker unpickles this before it imports any of the user's code.
        return {**real_preparation(name), "dpfix_view": JoinsWhenUnpickled()}

    multiprocessing.spawn.get_preparation_data = get_preparation_data
