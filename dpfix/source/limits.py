"""How large and how deep a file may be. Past these it is skipped, with the reason."""

MEGABYTE = 1_000_000

MAX_CODE_SIZE = 10 * MEGABYTE
MAX_NOTEBOOK_SIZE = 200 * MEGABYTE
"""Outputs make notebooks large. Their code is still held to `MAX_CODE_SIZE`."""

MAX_NESTING = 2_000
"""Levels of the syntax tree. Each term of a sum, and each `elif`, adds one."""

TOO_DEEP = f"code is nested too deeply (the limit is {MAX_NESTING:,} levels)"


def too_large(limit: int) -> str:
    return f"too large (the limit is {limit // MEGABYTE} MB)"
