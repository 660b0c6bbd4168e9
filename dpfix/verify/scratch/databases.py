"""SQLite and LMDB, which write beside the file that they are given, even to read it."""

from __future__ import annotations

import os
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from dpfix.verify.scratch.libraries import is_too_large
from dpfix.verify.scratch.lookup import Lookup
from dpfix.verify.scratch.native_paths import Access, translated
from dpfix.verify.scratch.on_import import on_import
from dpfix.verify.scratch.replacing import Replacement

_SQLITE_OPTIONS = (
    "timeout detect_types isolation_level check_same_thread factory cached_statements uri"
)
_LMDB_OPTIONS = (
    "map_size subdir readonly metasync sync map_async mode create readahead writemap meminit "
    "max_readers max_dbs max_spare_txns lock"
)


def redirect_databases(lookup: Lookup) -> None:
    functions: dict[str, tuple[Any, list[str]]] = {
        "sqlite3": (_connect_to_sqlite, ["connect"]),
        "sqlite3.dbapi2": (_connect_to_sqlite, ["connect"]),
        "lmdb": (_open_lmdb, ["open", "Environment"]),
    }

    def adapt(module_name: str, module: ModuleType) -> None:
        function, names = functions[module_name]
        for name in names:
            original = getattr(module, name, None)
            if original and not isinstance(original, Replacement):
                setattr(module, name, Replacement(original, partial(function, lookup, original)))

    on_import(functions, adapt)


def _connect_to_sqlite(
    lookup: Lookup, connect: Any, /, database: Any, *args: Any, **options: Any
) -> Any:
    options.update(zip(_SQLITE_OPTIONS.split(), args))
    path, query = os.fsdecode(database), ""
    if options.get("uri") and path.startswith("file:"):
        parts = urlsplit(path)
        path, query = unquote(parts.path), parts.query
    if path in ("", ":memory:") or "mode=memory" in query:
        return connect(database, **options)
    access = Access.UPDATE
    if is_too_large(lookup, path):
        access, query = Access.READ, "mode=ro&immutable=1"
    else:
        for log in (f"{path}-wal", f"{path}-journal"):  # They can hold the latest changes.
            if os.path.exists(log):
                with translated(lookup, log, access):
                    pass
    with translated(lookup, path, access) as location:
        if query:
            location, options["uri"] = f"file:{quote(location)}?{query}", True
        return connect(location, **options)


def _open_lmdb(lookup: Lookup, open_lmdb: Any, /, path: Any, *args: Any, **options: Any) -> Any:
    options.update(zip(_LMDB_OPTIONS.split(), args))
    path, in_folder = os.fsdecode(path), options.get("subdir", True)
    data = os.path.join(path, "data.mdb") if in_folder else path
    if options.get("readonly") or is_too_large(lookup, data):
        access = Access.READ
        options.update(readonly=True, lock=False)  # Locking writes to lock.mdb.
    else:
        access = Access.UPDATE
        if in_folder and options.get("create", True) and not os.path.exists(path):
            os.mkdir(path)
    with translated(lookup, data, access) as location:
        return open_lmdb(os.path.dirname(location) if in_folder else location, **options)
