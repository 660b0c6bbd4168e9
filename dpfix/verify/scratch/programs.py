"""Other programs see the real files. This points them to the script's, and notes that they ran."""

from __future__ import annotations

import os
import re
import shlex
import stat
import subprocess
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from dpfix.verify.scratch import changes, copies, file_commands, real, shell_words
from dpfix.verify.scratch.lookup import Entry, Lookup
from dpfix.verify.scratch.native_paths import Access, translated
from dpfix.verify.scratch.replacing import Replacement
from dpfix.verify.scratch.shell_words import Word

_ONLY_READS = re.compile(
    "cat|clear|date|df|du|echo|false|fc-list|file|free|grep|head|hostname|ldd|ls|lscpu|nproc|"
    "nvidia-smi|printf|ps|pwd|sleep|stty|tail|true|uname|wc|which|whoami"
)
_GIT_ONLY_READS = re.compile("describe|diff|log|ls-files|rev-parse|show|status|version")
# For other programs a bare word may be no path: `git log` does not mean the folder "log".
_TAKE_PATHS = re.compile("cat|chmod|cp|du|find|ls|mkdir|mv|rm|rsync|tar|wc|zip")
_ASK_ABOUT_THE_SYSTEM = frozenset({"ctypes", "multiprocessing", "platform", "uuid"})
_STARTERS = ("execv", "execve", "posix_spawn", "posix_spawnp")
_LONGEST_QUOTE = 100


def watch_programs(lookup: Lookup) -> list[tuple[Any, Any]]:
    """Adapts `subprocess`, and returns the replacements for the functions of `os`."""
    real_system = os.system
    real_execute = subprocess.Popen._execute_child  # type: ignore[attr-defined]

    def system(command: Any) -> int:
        line = os.fsdecode(command)
        return real_system(_redirected(lookup, line, "") or line)

    def execute(process: Any, *positional: Any) -> None:
        args, executable, preexec_fn, close_fds, pass_fds, cwd, *rest = positional
        shell = rest[3]
        given = [args] if isinstance(args, (str, bytes, os.PathLike)) else list(args)
        args = [os.fsdecode(word) for word in given]
        folder = os.path.join(os.fsdecode(cwd), "") if cwd else ""
        if cwd:
            cwd = _working_location(lookup, cwd)
        start = 0 if shell else 2 if _is_shell_call(args) else None
        if start is not None and args:
            args[start] = _redirected(lookup, args[start], folder) or args[start]
        elif args and (line := _redirected(lookup, shlex.join(args), folder, bool(executable))):
            args = shlex.split(line)
        real_execute(process, args, executable, preexec_fn, close_fds, pass_fds, cwd, *rest)

    def noting(start: Any) -> tuple[Any, Any]:
        def call(path: Any, argv: Any, *args: Any, **kwargs: Any) -> Any:
            # The frames are this one, the Replacement's, and its caller's.
            if _package_of(sys._getframe(2)) != "subprocess":
                _note(lookup, shlex.join(map(os.fsdecode, argv)))
            return start(path, argv, *args, **kwargs)

        return start, Replacement(start, call)

    subprocess.Popen._execute_child = execute  # type: ignore[attr-defined]
    starters = [noting(getattr(os, name)) for name in _STARTERS if hasattr(os, name)]
    return [(real_system, Replacement(real_system, system)), *starters]


def _is_shell_call(args: list[str]) -> bool:
    return len(args) == 3 and os.path.basename(args[0]) in ("sh", "bash") and args[1] == "-c"


def _working_location(lookup: Lookup, cwd: Any) -> str:
    try:
        with lookup.store.changing():
            return changes.working_location(lookup.store, lookup.find(os.fsdecode(cwd)))
    except OSError as error:
        error.filename = cwd
        raise


def _redirected(lookup: Lookup, line: str, folder: str, is_alias: bool = False) -> str | None:
    """The line to run in place of this one, if it differs."""
    words = None if is_alias else shell_words.split(line)
    if words is None:
        _note(lookup, line)
        return None
    outcome = file_commands.carry_out(words, folder)
    if outcome:
        status, errors = outcome
        return shlex.join(["/bin/sh", "-c", f'printf %s "$0" >&2; exit {status}', errors])
    commands = shell_words.simple_commands(words)
    if not all(_only_reads(command) for command, _ in commands):
        _note(lookup, line)
    takes_paths = any(_TAKE_PATHS.fullmatch(command[0].text) for command, _ in commands)
    texts = [word.text for word in words]
    for index, word in enumerate(words):
        before = words[index - 1] if index else Word(";", is_operator=True)
        is_program = before.is_operator and before.text in shell_words.SEPARATORS
        if word.is_operator or (is_program and "/" not in word.text):
            continue
        with suppress(OSError, ValueError):
            if before.is_operator and before.text.endswith(">"):
                access = Access.UPDATE if before.text.endswith(">>") else Access.REPLACE
                texts[index] = _output(lookup, os.path.join(folder, word.value), access)
            elif takes_paths or before.is_operator or set(word.text) & set("./"):
                texts[index] = _argument(lookup, word, folder)
    return None if texts == [word.text for word in words] else " ".join(texts)


def _output(lookup: Lookup, path: str, access: Access) -> str:
    with suppress(OSError):
        if not os.path.exists(path):
            open(path, "a").close()  # If it is a temporary file, that makes it the script's.
    with translated(lookup, path, access) as location:
        return shlex.quote(location)


def _argument(lookup: Lookup, word: Word, folder: str) -> str:
    option, equals, value = word.value.partition("=")
    prefix, path = (option + equals, value) if equals else ("", option)
    if path.startswith("-"):
        return word.text
    with lookup.store.changing():
        location = _in_scratch_place(lookup, lookup.find(os.path.join(folder, path)))
        working = changes.working_location(lookup.store, lookup.find(folder or "."))
    # In a new working folder, even `0.1` has a place, but the program needs no help to find it.
    if location is None or location == os.path.normpath(os.path.join(working, path)):
        return word.text
    if word.is_pattern:  # The shell must still see the pattern.
        name = os.path.basename(location)
        return f"{shlex.quote(prefix + os.path.dirname(location))}/{name}"
    return shlex.quote(prefix + location + ("/" if path.endswith("/") else ""))


def _in_scratch_place(lookup: Lookup, entry: Entry) -> str | None:
    """Where a program finds the entry, unless the real path is right.

    Never the origin of a renamed file, since the program might write to it.
    """
    if entry.is_real or entry.origin == entry.path or entry.parent is None:
        return None
    if not entry.kind:
        was_deleted = entry.parent.origin != entry.parent.path or real.status(entry.path)
        return copies.place_for(lookup.store, entry) if was_deleted else None
    if copies.is_costly(lookup.store, entry) or (entry.is_folder and entry.origin):
        return None
    if entry.kind in (stat.S_IFREG, stat.S_IFDIR):
        changes.make_self_contained(lookup, entry)
    return entry.scratch


def _only_reads(command: list[Word]) -> bool:
    program, *args = [word.text for word in command]
    program = os.path.basename(program)
    if args in (["--version"], ["-version"]) or (program, args) == ("ldconfig", ["-p"]):
        return True
    if program == "git":
        return bool(args and _GIT_ONLY_READS.fullmatch(args[0]))
    return bool(_ONLY_READS.fullmatch(program))


def _note(lookup: Lookup, line: str) -> None:
    frame: FrameType | None = sys._getframe()
    while frame and _package_of(frame) in ("dpfix", "os", "subprocess"):
        frame = frame.f_back
    if frame and _package_of(frame) in _ASK_ABOUT_THE_SYSTEM:
        return
    line = " ".join(line.split())
    quote = line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}..."
    lookup.store.note_escape(f"The script ran `{quote}`, which may have changed real files.")


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
