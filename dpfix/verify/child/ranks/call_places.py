"""Finds the call in the user's code that this thread is making."""

from __future__ import annotations

from functools import lru_cache
from itertools import islice
from types import CodeType

from dpfix.verify.child.failures import is_own_file
from dpfix.verify.isolation.tree import resolved_name
from dpfix.verify.rank_logs import CallPlace
from dpfix.verify.virtual.placement import user_frames


def own_call(*, through_libraries: bool) -> list[CallPlace]:
    """Empty if there is none, or without `through_libraries`, if one but torch lies between."""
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
