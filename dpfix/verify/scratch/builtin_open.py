"""`open` and `io.FileIO` for the view. An opener keeps the file's name and mode as given."""

from __future__ import annotations

import io
import os
from typing import Any

from dpfix.verify.scratch import guard, large_files, opening, real
from dpfix.verify.scratch.lookup import Lookup
from dpfix.verify.scratch.replacing import Replacement, StandsFor


def replacements(lookup: Lookup) -> list[tuple[Any, Any]]:
    def open_in_view(path: Any, flags: int) -> int:
        try:
            return opening.open_descriptor(lookup, os.fsdecode(path), flags)
        except OSError as error:
            error.filename = path
            raise

    def open_file(
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        text_options = (encoding, errors, newline)
        if "+" in mode and not {"w", "x"} & set(mode) and not (opener or isinstance(file, int)):
            entry = opening.costly_file(lookup, os.fsdecode(file))
            if entry:
                name = os.fspath(file)
                return large_files.open_large(
                    lookup.store, entry, name, mode, buffering, *text_options
                )
        # The script's own opener calls os.open, which is redirected too.
        guard.expect_opener(file)
        return real.open_file(file, mode, buffering, *text_options, closefd, opener or open_in_view)

    class FileIO(io.FileIO, metaclass=StandsFor):
        def __init__(
            self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None
        ) -> None:
            guard.expect_opener(file)
            super().__init__(file, mode, closefd, opener or open_in_view)

    return [(real.open_file, Replacement(real.open_file, open_file)), (real.FileIO, FileIO)]
