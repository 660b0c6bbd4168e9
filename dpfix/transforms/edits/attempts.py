"""A fix that gives up at the first obstacle, and says what that was."""

from collections.abc import Callable

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project.scopes import File
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix

Step = tuple[File, list[Edit]]


class NoFixError(Exception):
    """The message says why, and follows "There is no fix, because"."""


def attempt(make: Callable[[], Fix], advice: str) -> tuple[Fix | None, str]:
    """The fix, or else the advice and why there is no fix."""
    try:
        return make(), ""
    except NoFixError as reason:
        return None, f"{advice} There is no fix, because {reason}."


def line_of(site: Site) -> str:
    return f"line {site.node.lineno} of {site.file.path.name}"
