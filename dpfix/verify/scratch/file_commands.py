"""Carries out plain `mkdir`, `rm`, `cp`, `mv`, `touch` and `ln -s` commands in the view."""

from __future__ import annotations

import errno
import glob
import os
import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from dpfix.verify.scratch import real
from dpfix.verify.scratch.shell_words import Word, simple_commands

_FLAGS = {"mkdir": "pv", "rm": "rRfv", "cp": "rRfpav", "mv": "fv", "touch": "", "ln": "sfnv"}
_LONG_FLAGS = {"--parents": "-p", "--recursive": "-r", "--force": "-f", "--verbose": "-v"}
_SILENCER = re.compile(r"(&|\d)?>>? /dev/null|\d?>&\d")


def carry_out(words: list[Word], folder: str) -> tuple[int, str] | None:
    """The exit status and the error output; or None, with nothing done, for any other line."""
    commands = [(_parse(part), separator) for part, separator in simple_commands(words)]
    if not commands or any(not part or after in ("|", "&") for part, after in commands):
        return None
    status, messages, before = 0, [], ";"
    for command, separator in commands:
        assert command
        if before == ";" or (before == "&&") == (status == 0):
            errors = _run(*command, folder)
            status = 1 if errors else 0
            messages += errors
        before = separator
    return status, "".join(messages)


def remove(arguments: list[str]) -> list[str]:
    """Does what `rm` would with these, and returns its error messages. It never prompts."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = [word for word in arguments[:end] if word.startswith("-")]
    paths = [word for word in arguments[:end] if word not in options] + arguments[end + 1 :]
    short = [_LONG_FLAGS.get(option, option) for option in options]
    flags = {letter for option in short if not option.startswith("--") for letter in option[1:]}
    return _run("rm", flags, [Word(shlex.quote(path)) for path in paths], "")


def _parse(words: list[Word]) -> tuple[str, set[str], list[Word]] | None:
    while len(words) > 1:
        if words[-1].is_operator and _SILENCER.fullmatch(words[-1].text):
            words = words[:-1]
        elif _SILENCER.fullmatch(f"{words[-2].text} {words[-1].text}"):
            words = words[:-2]
        else:
            break
    if not words or any(word.is_operator for word in words):
        return None
    program = re.sub("^(/usr)?/bin/", "", words[0].value)
    options = [word.value for word in words[1:] if word.value.startswith("-")]
    flags = {letter for option in options for letter in _LONG_FLAGS.get(option, option)[1:]}
    operands = [word for word in words[1:] if not word.value.startswith("-")]
    if program not in _FLAGS or not flags <= set(_FLAGS[program]):
        return None
    if len(operands) < (2 if program in ("cp", "mv", "ln") else 1):
        return None
    return None if program == "ln" and "s" not in flags else (program, flags, operands)


def _run(program: str, flags: set[str], operands: list[Word], folder: str) -> list[str]:
    paths = [path for word in operands for path in _expand(word, folder)]
    target = paths.pop() if program in ("cp", "mv", "ln") else ""
    recursive = bool(flags & set("rRa"))

    def place(path: str) -> str:
        is_folder = os.path.isdir(target) and not ("n" in flags and os.path.islink(target))
        if not is_folder and len(paths) > 1:
            raise real.error(errno.ENOTDIR)
        return os.path.join(target, os.path.basename(path.rstrip("/"))) if is_folder else target

    actions: dict[str, Callable[[str], object]] = {
        "mkdir": lambda path: os.makedirs(path, exist_ok=True) if "p" in flags else os.mkdir(path),
        "touch": lambda path: Path(path).touch(),
        "rm": lambda path: _remove(path, recursive, "f" in flags),
        "cp": lambda path: _copy(path, place(path), recursive, bool(flags & set("pa"))),
        "mv": lambda path: _move(path, place(path)),
        "ln": lambda path: _link(path.removeprefix(folder), place(path), "f" in flags),
    }
    errors = []
    for path in paths:
        try:
            actions[program](path)
        except OSError as error:
            errors.append(f"{program}: {path}: {error.strerror or error}\n")
    return errors


def _expand(word: Word, folder: str) -> list[str]:
    """`folder` is empty, or ends with a slash."""
    if not word.value:
        return [""]
    matches = glob.glob(os.path.join(glob.escape(folder), word.value)) if word.is_pattern else []
    return sorted(matches) or [os.path.join(folder, word.value)]


def _remove(path: str, recursive: bool, force: bool) -> None:
    if os.path.basename(path.rstrip("/")) in (".", "..") or (path and not path.strip("/")):
        raise real.error(errno.EINVAL)
    if recursive and os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif not force or os.path.lexists(path):
        os.remove(path)


def _copy(source: str, target: str, recursive: bool, keep_times: bool) -> None:
    copy = shutil.copy2 if keep_times else shutil.copy
    if not (recursive and os.path.isdir(source)):
        copy(source, target)
        return
    target = os.path.realpath(target)
    os.stat(os.path.dirname(target))  # Unlike copytree, cp makes no parents.

    def the_copy_itself(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if os.path.join(os.path.realpath(folder), name) == target]

    shutil.copytree(source, target, True, the_copy_itself, copy, dirs_exist_ok=True)


def _move(source: str, target: str) -> None:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, target)


def _link(source: str, target: str, force: bool) -> None:
    if force and os.path.lexists(target):
        os.remove(target)
    os.symlink(source, target)
