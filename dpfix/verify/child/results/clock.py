"""Skews the script's clocks, so that one more run shows all that it makes of the time.

Two plain runs often take the same number of seconds, and start in the same minute.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from itertools import count
from typing import Any

from dpfix.verify.child.locations import is_own_file

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_LEAP_SECONDS = 3671.3
"""Enough to move the hours, the minutes and the seconds of any duration."""


def skew_clocks(project: str) -> None:
    scalars_read, main = count(1), threading.get_ident()

    def skewed(real: Any, unit: float) -> Any:
        def clock() -> Any:
            now, file = real(), sys._getframe(1).f_code.co_filename
            is_own = file.startswith(project) and is_own_file(file)
            if not is_own or threading.get_ident() != main:
                return now  # Libraries and background threads time their waits with it.
            return type(now)(now + next(scalars_read) * _LEAP_SECONDS * unit)

        return clock

    for name in _CLOCKS:
        setattr(time, name, skewed(getattr(time, name), 1))
        setattr(time, f"{name}_ns", skewed(getattr(time, f"{name}_ns"), 1e9))
    # This moves `datetime`, the stamps of `logging` and other programs' too.
    os.environ["TZ"] = "UTC+22:37:29" if time.localtime().tm_gmtoff >= 0 else "UTC-22:37:29"
    if sys.platform != "win32":
        time.tzset()
