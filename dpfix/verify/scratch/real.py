"""The file functions as they were before the view replaced them."""

from __future__ import annotations

import io
import os
import sys

FileIO = io.FileIO
access = os.access
chdir = os.chdir
chmod = os.chmod
getcwd = os.getcwd
link = os.link
listdir = os.listdir
lstat = os.lstat
mkdir = os.mkdir
open_descriptor = os.open
open_file = open
readlink = os.readlink
rename = os.rename
rmdir = os.rmdir
scandir = os.scandir
stat = os.stat
symlink = os.symlink
unlink = os.unlink
utime = os.utime
if sys.platform != "win32":
    file_system_status = os.statvfs


def status(path: str) -> os.stat_result | None:
    try:
        return lstat(path)
    except FileNotFoundError:
        return None


def link_target(path: str) -> str | None:
    try:
        return readlink(path)
    except FileNotFoundError:
        return None


def touch(path: str) -> None:
    os.close(open_descriptor(path, os.O_WRONLY | os.O_CREAT, 0o600))


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
