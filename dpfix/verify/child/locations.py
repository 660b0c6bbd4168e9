"""Finds the line, or the call, that the user's code is at in this thread."""

from __future__ import annotations

import os
from functools import lru_cache
from itertools import islice
from types import CodeType

from dpfix.verify.isolation.tree import real_name, resolved_name
from dpfix.verify.rank_logs import CallPlace
from dpfix.verify.virtual.placement import is_user_file, user_frames

_START = real_name(os.getcwd()) + os.sep


def current_location() -> str:
    """Return the innermost line of the user's code in this thread, as `file:line`."""
    frame = next(user_frames(), None)
    return shortened(f"{frame.f_code.co_filename}:{frame.f_lineno}") if frame else ""


def own_location() -> str:
    """Return the innermost line outside installed packages, in the working folder if possible."""
    frames = [frame for frame in user_frames() if is_own_file(frame.f_code.co_filename)]
    frame = min(frames, key=lambda f: not f.f_code.co_filename.startswith(_START), default=None)
    return shortened(f"{frame.f_code.co_filename}:{frame.f_lineno}") if frame else ""


def is_own_file(name: str) -> bool:
    return is_user_file(name) and "-packages" not in name and not name.startswith("<")


def shortened(path: str) -> str:
    return real_name(path).removeprefix(_START)


def own_call(*, through_libraries: bool) -> list[CallPlace]:
    """Return the call that the user's code is making in this thread, as a list of at most one.

    Without `through_libraries`, it is empty if a library other than torch lies in between.
    """
    for frame in user_frames():
        if is_own_file(frame.f_code.co_filename):
            return [_place(frame.f_code, frame.f_lasti, frame.f_lineno)]
        if not through_libraries:
            break
    return []


@lru_cache(maxsize=1024)
def _place(code: CodeType, instruction: int, line: int) -> CallPlace:
    positions = code.co_positions() if hasattr(code, "co_positions") else ()
    _, end_line, _, column = next(islice(positions, instruction // 2, None), (None,) * 4)
    return CallPlace(resolved_name(code.co_filename), end_line or line, column)
