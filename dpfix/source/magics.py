"""Masks IPython's additions to Python, at equal length so that every offset stays valid."""

import re
from dataclasses import dataclass

from dpfix.source.lexing import logical_line_end

_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\n)*+[ \t]*%%(\w+|!)(.*)\n?")
"""A cell's `%%magic` line. Colab allows comments above it, such as `#@title`."""
_WRITING_CELL_MAGICS = {"file", "writefile"}
_ARGUMENT = re.compile(r"""(["'])(.*?)\1|(\S+)""")
_IMPORT = re.compile(r"(?m)^(?:from [\w.]+ )?import \w")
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
_PLAIN_MAGIC = re.compile(r"(?m)^[ \t]*(?:![ \t]*[\w./]|%%?[a-z]|pip install )")
_INDENT = re.compile(r"(?:[ \t]*\n)*([ \t]*)")


@dataclass(frozen=True)
class Header:
    """The first lines of a cell, such as `%%time`, after which its Python begins."""

    length: int
    """How many characters it takes: the whole cell, if that holds no Python, as with `%%bash`."""
    writes: str | None = None
    """The module that `%%writefile` saves the rest as."""
    appends: bool = False


def header_of(cell: str) -> Header:
    length = 0
    while magic := _CELL_MAGIC.match(cell, length):
        length = magic.end()
        if magic[1] in _WRITING_CELL_MAGICS:
            words = [quoted or bare for _, quoted, bare in _ARGUMENT.findall(magic[2])]
            name = next((word for word in words if not word.startswith("-")), "")
            if module := _module_name(name, cell[length:]):
                return Header(length, module, appends=bool({"-a", "--append"} & set(words)))
        if magic[1] not in _PYTHON_CELL_MAGICS:
            return Header(len(cell))
    return Header(length)


def _module_name(file: str, content: str) -> str | None:
    """Return the relative `.py` path that a cell is saved as, or None if it is no module.

    Where a name such as `$script` does not tell, an import in the content decides.
    """
    parts = [part for part in re.split(r"[/\\]", file) if part not in ("", ".", "..")]
    name = "/".join(parts)
    if name.endswith(".py"):
        return name
    is_open = parts and ("." not in parts[-1] or name.endswith("}"))
    return f"{name}.py" if is_open and _IMPORT.search(content) else None


def has_magics(text: str) -> bool:
    """Tell whether a Python file has a line that plainly comes from a notebook."""
    return _PLAIN_MAGIC.search(text) is not None


def mask_magics(cell: str) -> str:
    position = 0
    while position < len(cell):
        if timed := _TIMED.match(cell, position):
            cell = cell[: timed.start(1)] + "pass;" + cell[timed.end(1) :]
        elif magic := _MAGIC.match(cell, position):
            start, end = magic.span(magic.lastgroup or 0)
            cell = cell[:start] + "_" + re.sub(".", " ", cell[start + 1 : end]) + cell[end:]
        position = logical_line_end(cell, position)
    return cell


def mask_indent(cell: str) -> str:
    """Mask the indent that IPython strips from a cell. Python ignores leading form feeds."""
    match = _INDENT.match(cell)
    if match is None or not match[1]:
        return cell
    return re.sub(f"(?m)^{match[1]}", "\f" * len(match[1]), cell)
