"""IPython's additions to Python, masked at equal length so that every offset stays valid."""

import re

from dpfix.source.lexing import logical_line_end

_CELL_MAGIC = re.compile(r"\s*%%(\w+).*\n?")
_PYTHON_CELL_MAGICS = {"capture", "debug", "prun", "python", "python3", "time", "timeit"}

_REST = r"(?:\\\n|.)*"
_COMMANDS = "cat|cd|conda|cp|env|ll|load_ext|ls|matplotlib|mkdir|mv|pip|pylab|rm|run"
_TIMED = re.compile(r"[ \t\f]*(%time)[ \t]+(?!(?:for|while|with|if)\b)(?=\w)")
_MAGIC = re.compile(
    rf"""[ \t\f]*
    (?: (?:[\w.,()][\w., ()]*=[ \t]*)? (?P<escape>[%!]{_REST})  # %magic, !shell, files = !ls
      | (?P<help>\?.* | [\w.*]+\?\??[ \t]*$)
      | (?P<command>(?:{_COMMANDS})[ \t]+[-\w./~$"']{_REST})    # a magic without its %
    )""",
    re.VERBOSE | re.MULTILINE,
)
_INDENT = re.compile(r"(?:[ \t]*\n)*([ \t]*)")


def python_start(cell: str) -> int:
    """Where a cell's Python begins: after `%%time`, and never in a `%%bash` cell."""
    magic = _CELL_MAGIC.match(cell)
    if magic is None:
        return 0
    return magic.end() if magic[1] in _PYTHON_CELL_MAGICS else len(cell)


def mask_magics(cell: str) -> str:
    cell = _mask_indent(cell)
    position = 0
    while position < len(cell):
        if timed := _TIMED.match(cell, position):
            cell = cell[: timed.start(1)] + "pass;" + cell[timed.end(1) :]
        elif magic := _MAGIC.match(cell, position):
            start, end = magic.span(magic.lastgroup or 0)
            cell = cell[:start] + "_" + re.sub(".", " ", cell[start + 1 : end]) + cell[end:]
        position = logical_line_end(cell, position)
    return cell


def _mask_indent(cell: str) -> str:
    """IPython strips the first line's indent from a cell. Python ignores leading form feeds."""
    match = _INDENT.match(cell)
    if match is None or not match[1]:
        return cell
    return re.sub(f"(?m)^{match[1]}", "\f" * len(match[1]), cell)
