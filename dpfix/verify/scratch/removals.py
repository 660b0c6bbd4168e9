"""Gives other programs an `rm` that works in the view, as a deleted file cannot be made again."""

from __future__ import annotations

import os
import shlex
import sys

from dpfix.verify.scratch import real
from dpfix.verify.scratch.spawned import joining_code
from dpfix.verify.scratch.store import Store

_REMOVE = """
from dpfix.verify.scratch.file_commands import remove
errors = remove(sys.argv[1:])
sys.stderr.write("".join(errors))
sys.exit(bool(errors))
"""


def replace_rm(store: Store) -> None:
    folder = f"{store.folder}/programs"
    python = shlex.join([sys.executable, "-I", "-S", "-B", "-c", joining_code(store) + _REMOVE])
    real.mkdir(folder)
    with real.open_file(f"{folder}/rm", "wb") as file:
        file.write(os.fsencode(f'#!/bin/sh\nexec {python} "$@"\n'))
    real.chmod(f"{folder}/rm", 0o700)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
