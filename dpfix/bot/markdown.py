"""Keeps code, paths and names as text in GitHub's Markdown."""

import re

_CODE_SPAN = re.compile(r"`([^`]+)`")
_PUNCTUATION = re.compile(r"[\\`*_\[\]<>&|~$!#]")
_BLOCK_START = re.compile(r"^(\d*)([-+=.)])")
# Mentions, references, links and emoji, which GitHub recognises in spite of backslashes.
_LIVE_WORD = re.compile(r"(\S*(?:@|#\d|GH-\d|://|www\.|:\w+:)\S*)", re.IGNORECASE)


def code(text: str) -> str:
    """Format text as inline code on one line."""
    # A file name need not be valid UTF-8, but a request's body must.
    text = " ".join(text.encode(errors="replace").decode().splitlines())
    fence = "`" * (_longest_backtick_run(text) + 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def block(text: str, language: str) -> str:
    """Format a fenced block. Empty text gives one with no lines, which as a suggestion deletes."""
    fence = "`" * max(3, _longest_backtick_run(text) + 1)
    last_line_end = "\n" if text and not text.endswith("\n") else ""
    return f"{fence}{language}\n{text}{last_line_end}{fence}"


def prose(text: str) -> str:
    """Format a message on one line. Its `quoted code` stays code, and nothing else is markup."""
    runs: list[tuple[bool, str]] = []
    for is_code, part in _split(_CODE_SPAN, " ".join(text.split())):
        runs += [(True, part)] if is_code else _split(_LIVE_WORD, part)
    rendered, follows_code = "", False
    for is_code, part in runs:
        # Two spans that touch would share one run of backticks, and neither would close.
        gap = " " if is_code and follows_code else ""
        rendered += gap + (code(part) if is_code else _PUNCTUATION.sub(r"\\\g<0>", part))
        follows_code = is_code
    return _BLOCK_START.sub(r"\1\\\2", rendered)


def _split(pattern: re.Pattern[str], text: str) -> list[tuple[bool, str]]:
    """Split the text into pieces, each with whether the pattern captured it."""
    return [(index % 2 == 1, part) for index, part in enumerate(pattern.split(text)) if part]


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
