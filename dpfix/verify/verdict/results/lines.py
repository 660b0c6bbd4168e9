"""Compares the lines of two runs: their wording exactly, and their numbers up to rounding."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import zip_longest

from dpfix.verify.results import TextLine
from dpfix.verify.verdict.results.parsing import SLOT, Parsed, shown
from dpfix.verify.verdict.results.variation import Shape, Variation, by_shape

_NEGLIGIBLE = 1e-6
_UNITS_FOR_A_FLIP = 200
"""Rounding can tip a last digit. It all but never does among numbers as few and short as "0.5"."""
_MOST_PREFIXED_SHAPES, _LONGEST_QUOTE = 50, 90
_ABOUT_GPUS = re.compile(r"gpu|world|rank|proc|device|replica|worker|thread|port$", re.IGNORECASE)


@dataclass(frozen=True)
class Leeway:
    tolerance: float
    gpus: int
    is_complete: bool
    """Both runs got equally far, so what one lacks is a difference."""
    has_new_keys: bool = False
    """The patch may have registered layers, or added or removed a wrapper."""


@dataclass(frozen=True)
class Mismatch:
    expected: TextLine | None
    actual: TextLine | None

    @property
    def line(self) -> TextLine:
        found = self.actual or self.expected
        assert found
        return found

    def describe(self, has: str, lacks: str) -> str:
        """Describe the mismatch with verbs such as "prints" and "does not print"."""
        if self.expected and self.actual:
            expected, actual = (
                _quoted(self.expected, self.actual),
                _quoted(self.actual, self.expected),
            )
            return f"{has} {actual} in place of {expected}"
        quote = _quoted(self.line, self.line)
        return f"{lacks} {quote}" if self.expected else f"also {has} {quote}"


def first_mismatch(
    expected: Sequence[TextLine],
    actual: Sequence[TextLine],
    variation: Variation,
    leeway: Leeway,
    *,
    in_any_order: bool = False,
) -> Mismatch | None:
    """Find the first line that differs. New wording is allowed: a migration may announce itself."""
    ours = [line for line in variation.parsed(expected) if line.shape not in variation.irregular]
    shapes = {line.shape for line in ours}
    everything = _without_prefixes(variation.parsed(actual), shapes)
    theirs = [line for line in everything if line.shape in shapes]
    known = shapes | variation.irregular
    new = [line for line in everything if line.shape not in known]
    if not leeway.is_complete:
        shapes = {line.shape for line in theirs}
        ours = [line for line in ours if line.shape in shapes]
    if in_any_order:
        ours, theirs = (
            sorted(lines, key=lambda p: order(p, variation)) for lines in (ours, theirs)
        )
    numbers, present = NumberCheck(ours, variation, leeway), {line.shape for line in theirs}
    left = Counter(line.shape for line in ours)
    for old, other in zip_longest(ours, theirs):
        if not (old and other) and not leeway.is_complete:
            break
        if old and old.shape not in present:
            like = (line.line for line in new if line.shape[0] == old.shape[0])
            return Mismatch(old.line, next(like, None))
        if other and not left[other.shape]:
            return Mismatch(None, other.line)
        if not other or old.shape != other.shape or not numbers.agree(old, other):
            return Mismatch(old.line, other.line if other else None)
        left[old.shape] -= 1
    return None


def setup_mismatches(
    expected: Sequence[TextLine], actual: Sequence[TextLine], variation: Variation, leeway: Leeway
) -> Iterator[tuple[Mismatch, bool]]:
    """Yield the first difference in each shape of set-up line, and whether it is excused."""
    ours, theirs = variation.parsed(expected), by_shape(variation.parsed(actual))
    numbers = NumberCheck(ours, variation, leeway)
    for shape, lines in by_shape(ours).items():
        twins = theirs.get(shape, [])
        is_excused = (
            leeway.has_new_keys or len(twins) != len(lines) or any(map(_ABOUT_GPUS.search, shape))
        )
        for old, new in zip_longest(lines, twins) if shape not in variation.irregular else ():
            if not (old and new and numbers.agree(old, new, or_a_share=True)):
                yield Mismatch(old.line if old else None, new.line if new else None), is_excused
                break


def order(line: Parsed, variation: Variation) -> tuple[Shape, list[float]]:
    varying = variation.slots.get(line.shape, ())
    return line.shape, [float(n) for slot, n in enumerate(line.numbers) if slot not in varying]


class NumberCheck:
    def __init__(self, expected: list[Parsed], variation: Variation, leeway: Leeway) -> None:
        self._lines, self._variation, self._leeway = by_shape(expected), variation, leeway
        self._units: dict[tuple[Shape, int], float] = {}

    def agree(self, old: Parsed, new: Parsed, *, or_a_share: bool = False) -> bool:
        varying = self._variation.slots.get(old.shape, ())
        return all(
            ours == theirs
            or slot in varying
            or self._is_close(old.shape, slot, ours, theirs)
            or (or_a_share and self._is_a_share(ours, theirs))
            for slot, (ours, theirs) in enumerate(zip(old.numbers, new.numbers, strict=True))
        )

    def _is_a_share(self, *numbers: str) -> bool:
        part, whole = sorted(map(float, numbers))
        room = 1 if all(map(_is_whole, numbers)) else whole * self._leeway.tolerance
        return abs(whole / self._leeway.gpus - part) < room

    def _is_close(self, shape: Shape, slot: int, ours: str, theirs: str) -> bool:
        if _is_whole(ours) and _is_whole(theirs):
            is_gpu_count = (ours, theirs) == ("1", str(self._leeway.gpus))
            return is_gpu_count and any(map(_ABOUT_GPUS.search, shape))
        one, other = float(ours), float(theirs)
        if math.isclose(one, other, rel_tol=self._leeway.tolerance, abs_tol=_NEGLIGIBLE):
            return True
        if (shape, slot) not in self._units:
            column = (line.numbers[slot] for line in self._lines[shape])
            self._units[shape, slot] = sum(abs(float(n)) / _last_digit(n) for n in column)
        is_a_flip = abs(one - other) < 1.5 * min(_last_digit(ours), _last_digit(theirs))
        return is_a_flip and self._units[shape, slot] >= _UNITS_FOR_A_FLIP


def _is_whole(number: str) -> bool:
    return number.removeprefix("-").isdigit()


def _last_digit(number: str) -> float:
    return 10.0 ** max(min(int(Decimal(number).as_tuple().exponent), 300), -300)


def _without_prefixes(lines: list[Parsed], expected: set[Shape]) -> list[Parsed]:
    """Strip words that a line has gained at either end, such as "[rank 0]"."""
    missing = sorted(expected - {line.shape for line in lines}, key=len, reverse=True)
    if len(missing) > _MOST_PREFIXED_SHAPES:
        return lines
    return [line if line.shape in expected else next(_parts(line, missing), line) for line in lines]


def _parts(line: Parsed, shapes: list[Shape]) -> Iterator[Parsed]:
    for shape in shapes:
        for start in range(len(line.shape) - len(shape) + 1):
            if line.shape[start : start + len(shape)] == shape and set(shape) != {SLOT}:
                first = line.shape[:start].count(SLOT)
                yield Parsed(shape, line.numbers[first : first + shape.count(SLOT)], line.line)


def _quoted(line: TextLine, other: TextLine) -> str:
    """Quote a line. A long one is cut to where it starts to differ from the other."""
    text, twin = shown(line.text), shown(other.text)
    if len(text) > _LONGEST_QUOTE:
        same = next(
            (at for at, pair in enumerate(zip(text, twin, strict=False)) if len({*pair}) > 1), 0
        )
        start = max(same - _LONGEST_QUOTE // 2, 0)
        end = start + _LONGEST_QUOTE
        text = "..." * bool(start) + text[start:end] + "..." * (end < len(text))
    return f'"{text}"'
