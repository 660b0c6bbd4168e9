"""Finds the original's line for a draw, which a patch may have edited, moved or wrapped."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from types import FrameType

import torch

from dpfix.verify.records import DrawSite
from dpfix.verify.virtual.placement import is_user_file

_LOADERS = os.path.dirname(torch.utils.data.__file__) + os.sep
_LEAST_LIKENESS = 0.5
"""For a match in another function. A new draw must not take another's seeds."""


class DrawSites:
    def __init__(self, originals: Collection[DrawSite]) -> None:
        self._originals = originals
        self._twins: dict[DrawSite, DrawSite | None] = {}

    def current(self, kind: str) -> DrawSite:
        """Return the original's line for this draw. A new helper's caller stands in for it."""
        sites = _sites(kind)
        innermost = next(sites)
        if not self._originals or in_a_loader(innermost):
            return innermost
        return self._twin(innermost) or next(filter(None, map(self._twin, sites)), innermost)

    def _twin(self, site: DrawSite) -> DrawSite | None:
        if site not in self._twins:
            self._twins[site] = site if site in self._originals else self._most_alike(site)
        return self._twins[site]

    def _most_alike(self, site: DrawSite) -> DrawSite | None:
        lines = {line.strip() for line in linecache.getlines(site.file)}
        ranked = []
        for other in self._originals:
            if other._replace(function=site.function, text=site.text) == site:
                likeness, stayed = _likeness(other.text, site.text), other.function == site.function
                # A line that is still there is its own twin.
                is_free = other.text == site.text or other.text not in lines
                if stayed or (is_free and likeness >= _LEAST_LIKENESS):
                    ranked.append((is_free, likeness, stayed, other))
        return max(ranked)[-1] if ranked else None


def in_a_loader(site: DrawSite) -> bool:
    return site.file.startswith(_LOADERS)


def _sites(kind: str) -> Iterator[DrawSite]:
    """Yield the user's lines from the innermost outwards, and always the outermost frame."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if is_user_file(file) or file.startswith(_LOADERS) or not frame.f_back:
            text = linecache.getline(file, frame.f_lineno).strip()
            yield DrawSite(file, function, kind, torch.is_grad_enabled(), text)
        frame = frame.f_back


def _likeness(one: str, other: str) -> float:
    """Return the share of their words and signs that two lines have in common."""
    ours, theirs = (Counter(re.findall(r"\w+|\S", line)) for line in (one, other))
    return 2 * sum((ours & theirs).values()) / (sum((ours + theirs).values()) or 1)
