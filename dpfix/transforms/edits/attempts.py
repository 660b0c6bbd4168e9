"""The ladder of fixes: each rung returns a fix, or raises the reason why it has none."""

from collections.abc import Callable

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project.scopes import File
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix

Step = tuple[File, list[Edit]]


class NoFixError(Exception):
    """Raised by a rung. Its message completes "There is no fix, because"."""


def attempt(make: Callable[[], Fix], advice: str) -> tuple[Fix | None, str]:
    """Return the fix and no advice, or else no fix and the advice with the reason."""
    try:
        return make(), ""
    except NoFixError as reason:
        return None, f"{advice} There is no fix, because {reason}."


def first_safe(*rungs: Callable[[], Fix]) -> Fix:
    """Return the first safe fix, or else the first unsafe one, or else raise the first reason."""
    unsafe, reasons = [], []
    for rung in rungs:
        try:
            fix = rung()
        except NoFixError as reason:
            reasons.append(reason)
            continue
        if fix.safety == "safe":
            return fix
        unsafe.append(fix)
    if not unsafe:
        raise reasons[0]
    return unsafe[0]


def line_of(site: Site) -> str:
    return f"line {site.node.lineno} of {site.file.path.name}"
