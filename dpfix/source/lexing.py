"""Just enough lexing to tell code from strings and comments, in any version of Python.

The `tokenize` module rejects much of the text that needs this, and differs between versions.
"""

import re
from collections.abc import Iterator

_STRING = "|".join(
    [
        *(rf"{q * 3}(?:[^{q}\\]++|\\.|{q}(?!{q}{q}))*+{q * 3}" for q in "\"'"),
        *(rf"{q}(?:[^{q}\\\n]++|\\.)*+{q}" for q in "\"'"),
    ]
)
_STRING_OR_COMMENT = re.compile(rf"#[^\n]*|{_STRING}", re.DOTALL)
_STRUCTURE = re.compile(rf"#[^\n]*|{_STRING}|\\\n|[][(){{}}\n]", re.DOTALL)


def comments(text: str) -> Iterator[re.Match[str]]:
    return (match for match in _STRING_OR_COMMENT.finditer(text) if match[0][0] == "#")


def strings(text: str) -> Iterator[re.Match[str]]:
    """Find string literals, with their quotes and without their prefixes."""
    return (match for match in _STRING_OR_COMMENT.finditer(text) if match[0][0] != "#")


def skeleton(text: str) -> str:
    """Return the text at equal length, with comments blank and each string a run of quotes."""
    return _STRING_OR_COMMENT.sub(lambda m: (" " if m[0][0] == "#" else '"') * len(m[0]), text)


def logical_line_end(text: str, start: int) -> int:
    """Return the index after the line end that closes the logical line at `start`."""
    depth = 0
    for match in _STRUCTURE.finditer(text, start):
        depth += bracket_step(match[0])
        if match[0] == "\n" and depth <= 0:
            return match.end()
    return len(text)


def bracket_step(token: str) -> int:
    """Return how a token changes the number of open brackets."""
    return (token in ("(", "[", "{")) - (token in (")", "]", "}"))
