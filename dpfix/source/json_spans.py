"""Finds where values lie in JSON text, which the `json` module does not tell."""

import json
import re
from collections.abc import Iterator

_SEPARATORS = re.compile(r"[ \t\r\n,:]*")
_decode_at = json.JSONDecoder().raw_decode


def elements(text: str, start: int) -> Iterator[tuple[int, int]]:
    """The range of each element of the array at `start`. For an object, keys and values alternate.

    The text must be valid JSON.
    """
    position = _skip_separators(text, start + 1)
    while text[position] not in "]}":
        end = _decode_at(text, position)[1]
        yield position, end
        position = _skip_separators(text, end)


def members(text: str, start: int) -> dict[str, tuple[int, int]]:
    """The range of each value of the object at `start`, by its key."""
    ranges = list(elements(text, start))
    keys = (_decode_at(text, key_start)[0] for key_start, _ in ranges[::2])
    return dict(zip(keys, ranges[1::2], strict=True))


def _skip_separators(text: str, position: int) -> int:
    match = _SEPARATORS.match(text, position)
    assert match is not None
    return match.end()
