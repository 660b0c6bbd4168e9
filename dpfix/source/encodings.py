"""Bytes to text, in a way that can be undone exactly."""

import codecs
import re

from dpfix.source.errors import SourceError

# The declaration may be on the second line if the first is blank or a comment.
_DECLARATION = re.compile(
    rb"(?:[ \t\f]*(?:#[^\r\n]*)?(?:\r\n?|\n))??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*([-\w.]+)"
)
_ASCII = bytes(range(128))


def decode(data: bytes) -> tuple[str, str]:
    """Returns text and a codec such that `text.encode(codec) == data`. A BOM stays in the text."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SourceError("saved as UTF-16, which Python cannot read; save it as UTF-8")
    if b"\0" in data:
        raise SourceError("not a text file: it holds NUL bytes")
    for codec in _candidates(data):
        try:
            text = data.decode(codec)
            if codec == "utf-8" or text.encode(codec) == data:
                return text, codec
        except UnicodeError:
            continue
    # Stray bytes are nearly always in comments and strings. Latin-1 carries any of them through.
    return data.decode("latin-1"), "latin-1"


def _candidates(data: bytes) -> list[str]:
    match = _DECLARATION.match(data)
    declared = match[1].decode() if match else "utf-8"
    return [declared, "utf-8"] if _extends_ascii(declared) else ["utf-8"]


def _extends_ascii(codec: str) -> bool:
    try:
        return _ASCII.decode(codec) == _ASCII.decode("ascii")
    except (LookupError, UnicodeError):
        return False
