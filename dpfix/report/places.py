"""How a place in a file is spelled for people."""

from dpfix.engine.findings import Finding, Related


def place_of(at: Finding | Related) -> str:
    """Such as `net.py:16:14:`, or `net.ipynb:52:19: cell 3, line 7:`."""
    # With `./`, it is still the file's name, and no longer a command to a CI runner.
    path = f"./{at.path}" if at.path.lstrip().startswith("::") else at.path
    column = f"{at.column}:" if isinstance(at, Finding) else ""
    cell = f" {at.in_cell}:" if at.in_cell else ""
    return f"{path}:{at.line}:{column}{cell}"
