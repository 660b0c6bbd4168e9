"""Makes code for other versions of Python parsable, by swapping in text of the same length.

Each mask keeps the expressions around it in view of the analysis. None is ever written to a file.
"""

import re
from collections.abc import Iterator

from dpfix.source.lexing import bracket_step, skeleton, strings

Mask = tuple[int, str]
"""An offset, and the text to lay over what is there."""

_OPERAND = r"""[ \t]*(?:\\\n\s*)?(?!(?:and|as|else|for|if|import|in|is|or)\b)[\w"\[{`~]"""

# What each pattern's group is replaced with.
_SWAPS = [
    (rf"(?<![\w.])(print)\b(?={_OPERAND})", "_   ,"),
    (rf"(?<![\w.])(exec)\b(?={_OPERAND})", "_  ,"),
    (r"\b(async)\b(?!\s+(?:def|for|with)\b)", "asyn_"),
    (r"(<>)", "!="),
    (r"(?<![\w.])(?:\d+|0[xX][\da-fA-F]+)([lL])\b", " "),
    (r"(?<![\w.])(?<![\d.][eE][-+])(0)0*[1-9]\d*[lL]?(?![\w.])", "1"),  # 0755
    (r"(?m)^[ \t]*type( )(?=\w+(?:\[.*\])? *=)", "_"),  # type Pair = ...
]
_BAD_ESCAPE = re.compile(r"\\(?:\\|(u(?![\da-fA-F]{4})|U(?![\da-fA-F]{8})|N(?!\{)))")


def mask_other_versions(text: str) -> str:
    code = skeleton(text)
    characters = list(text)
    for masks in (
        _swaps(code),
        _backticks(code),
        _clause_commas(code),
        _tuple_parameters(code),
        _type_parameters(code),
        _python2_strings(text),
    ):
        for offset, mask in masks:
            characters[offset : offset + len(mask)] = mask
    return "".join(characters)


def _swaps(code: str) -> Iterator[Mask]:
    for pattern, mask in _SWAPS:
        yield from ((match.start(1), mask) for match in re.finditer(pattern, code))


def _backticks(code: str) -> Iterator[Mask]:
    for count, match in enumerate(re.finditer("`", code)):
        yield match.start(), "()"[count % 2]


def _clause_commas(code: str) -> Iterator[Mask]:
    """Mask the commas of `except Error, name:` and `raise Error, "text"`."""
    for match in re.finditer(r"\b(?:except|raise)\b", code):
        for offset, depth in _until(":;\n", code, match.end()):
            if code[offset] == "," and depth == 0:
                yield offset, "|"


def _tuple_parameters(code: str) -> Iterator[Mask]:
    """Mask the inner brackets of `def step(x, (h, c)):` and `lambda (key, value):`."""
    for match in re.finditer(r"\bdef\s+\w+\s*\(|\blambda\b", code):
        in_default = False
        for offset, depth in _until(":", code, match.end()):
            character = code[offset]
            if depth == 0 and character in "=,":
                in_default = character == "="
            elif character in "()" and not in_default:
                yield offset, " "


def _type_parameters(code: str) -> Iterator[Mask]:
    """Mask the `[T]` of `class Stack[T]:` and `def first[T](items):`, if it is on one line."""
    for match in re.finditer(r"\b(?:class|def)\s+\w+(?=\[)", code):
        offsets = (offset for offset, _ in _until("(:", code, match.end()))
        yield from ((offset, " ") for offset in offsets if code[offset] != "\n")


def _python2_strings(text: str) -> Iterator[Mask]:
    """Mask `ur` prefixes, and the escapes that Python 3 rejects."""
    for string in strings(text):
        start = string.start()
        if re.fullmatch(r"\W?[uU][rR]", text[max(0, start - 3) : start]):
            quotes = string[0][:3] if string[0][:3] in ('"""', "'''") else string[0][0]
            yield start - 2, f"r{quotes} "
        for escape in _BAD_ESCAPE.finditer(string[0]):  # "C:\Users"
            if escape[1]:
                yield start + escape.start(), "/"


def _until(stops: str, code: str, start: int) -> Iterator[tuple[int, int]]:
    """Yield offsets and bracket depths, up to a stop outside brackets or an unmatched bracket."""
    depth = 0
    for offset in range(start, len(code)):
        character = code[offset]
        if depth == 0 and character in stops and code[offset - 1] != "\\":
            return
        depth += bracket_step(character)
        if depth < 0:
            return
        yield offset, depth
