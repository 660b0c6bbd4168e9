"""Splits a line into its wording and its numbers."""

import re
from dataclasses import dataclass

from dpfix.verify.results import TextLine

SLOT = "\0"
"""Stands for a number in a shape."""

_ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|[\0\x08]")
_PROGRESS_BAR = re.compile(r"^.*\[\d+:\d\d(:\d\d)?[<,].*?(/s|s/\w+)(, [^\]]*)?\]|^.*━.*|^wandb:.*")
_NO_RESULT = re.compile(
    r"""
    \d{4}[-/]\d\d[-/]\d\d | \d+:\d\d:\d\d([.,]\d+)? | (?<![\d.])1\d{9}(?!\d)   # dates and times
    | [\d.]+\ ?([mnuµ]?s|secs?|seconds|[KMGT]i?B|\w*/s(ec)?)\b(?!\ ?=)  # durations, sizes, rates
    | \d+:\d\d<(\d+:\d\d|\?)                                           # time taken and left
    | \.py\W{1,3}(line\W{1,2})?\d+ | \bline:\ ?\d+ | \w:[\w<>]+:\d+(?=\ -\ )    # places in code
    | \b0x[\da-f]+ | ,\ grad_fn=<\w+> | ,\ device='[\w:]+' | \bcuda:\d+
    """,
    re.VERBOSE,
)
_TOKEN = re.compile(r"((?:(?<![\w.])-)?\d+(?:\.(?![^\W\d])\d*)?(?:[eE][-+]?\d+)?)|[^\W\d]+|\S")


@dataclass(frozen=True)
class Parsed:
    shape: tuple[str, ...]
    """Its words and signs, with `SLOT` for each number."""
    numbers: tuple[str, ...]
    line: TextLine


def shown(text: str) -> str:
    """Return what stays of a line on a terminal, without a progress bar or wandb's remarks."""
    last = _ESCAPES.sub("", text).rstrip().rpartition("\r")[2]
    return _PROGRESS_BAR.sub("", last).strip()


def comparable(text: str) -> str:
    """Return the shown line without times, sizes, addresses and other known noise."""
    return _NO_RESULT.sub("", shown(text))


def parse(text: str, line: TextLine) -> Parsed:
    tokens = list(_TOKEN.finditer(text))
    shape = tuple(SLOT if token[1] else token[0] for token in tokens)
    return Parsed(shape, tuple(token[1] for token in tokens if token[1]), line)
