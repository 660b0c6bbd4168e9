"""Learns, from two runs of the original, which text changes from run to run."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from dpfix.verify.results import TextLine
from dpfix.verify.verdict.results.parsing import SLOT, Parsed, comparable, parse

Shape = tuple[str, ...]

_FIELD = re.compile(r"[^\W_]+(?:\.\d[^\W_]*)*|\S")
_NUMBER = re.compile(r"\d+(\.\d+)?")
_WITHIN_A_STAMP = ("-", "_", ":", "T")
_NEIGHBOURS, _MOST_PATTERNS, _MOST_FIELDS, _LEAST_LIKENESS = 8, 100, 200, 0.3


class Variation:
    def __init__(self, first: Sequence[TextLine], second: Sequence[TextLine]) -> None:
        self._patterns: list[re.Pattern[str]] = []
        """Each matches a line, with a group for each generated word, such as a run's name."""
        self._learn_words(self.parsed(first), self.parsed(second))
        ours, theirs = by_shape(self.parsed(first)), by_shape(self.parsed(second))
        self.irregular = {s for s, lines in ours.items() if len(theirs.get(s, ())) != len(lines)}
        """The shapes whose number of lines varies."""
        self.slots = {
            shape: _varying_slots(shape, lines, theirs[shape])
            for shape, lines in ours.items()
            if shape not in self.irregular
        }
        """For each other shape, the numbers in it that vary."""
        self.examples = [
            lines[0].line
            for shape, lines in ours.items()
            if shape in self.irregular or self.slots[shape] or self._has_a_blank(lines[0])
        ]
        """A line of each shape of which something is left out."""

    def parsed(self, lines: Iterable[TextLine]) -> list[Parsed]:
        found = (parse(self._blanked(comparable(line.text)), line) for line in lines)
        return [line for line in found if line.shape]

    def _has_a_blank(self, line: Parsed) -> bool:
        text = comparable(line.line.text)
        return self._blanked(text) != text

    def _blanked(self, text: str) -> str:
        for pattern in self._patterns:
            if match := pattern.fullmatch(text):
                for group in range(pattern.groups, 0, -1):
                    text = f"{text[: match.start(group)]} * {text[match.end(group) :]}"
                break
        return text

    def _learn_words(self, first: list[Parsed], second: list[Parsed]) -> None:
        ours, theirs = _without_twin(first, second), _without_twin(second, first)
        for place, text in enumerate(ours):
            if len(self._patterns) < _MOST_PATTERNS and self._blanked(text) == text:
                start = max(place * len(theirs) // len(ours) - _NEIGHBOURS, 0)
                if pattern := _pattern(text, theirs[start : start + 2 * _NEIGHBOURS + 1]):
                    self._patterns.append(pattern)


def by_shape(lines: Iterable[Parsed]) -> dict[Shape, list[Parsed]]:
    found = defaultdict(list)
    for line in lines:
        found[line.shape].append(line)
    return dict(found)


def _without_twin(lines: list[Parsed], others: list[Parsed]) -> list[str]:
    shapes = {line.shape for line in others}
    return [comparable(line.line.text) for line in lines if line.shape not in shapes]


def _pattern(text: str, candidates: list[str]) -> re.Pattern[str] | None:
    """Build a pattern for the text, with a group where the most similar candidate differs."""
    fields = _FIELD.findall(text)

    def likeness(other: list[str]) -> float:
        return 2 * (Counter(fields) & Counter(other)).total() / (len(fields) + len(other))

    twin = max(map(_FIELD.findall, candidates), key=likeness, default=[])
    if max(len(fields), len(twin)) > _MOST_FIELDS or likeness(twin) < _LEAST_LIKENESS:
        return None
    parts, expected = [], (0, 0)
    for ours, theirs in [*_in_common(fields, twin), (len(fields), len(twin))]:
        parts += ["(.*?)"] * ((ours, theirs) != expected)
        parts += [_NUMBER.sub(r"[\\d.]+", _escaped(field)) for field in fields[ours : ours + 1]]
        expected = (ours + 1, theirs + 1)
    return re.compile(r"\s*".join(["", *parts, ""]))


def _in_common(one: list[str], other: list[str]) -> tuple[tuple[int, int], ...]:
    """Return the places, in both lists, of a longest common subsequence."""
    row: list[tuple[tuple[int, int], ...]] = [()] * (len(other) + 1)
    for ours, field in enumerate(one):
        above, row = row, [()]
        for theirs, twin in enumerate(other):
            matched = (*above[theirs], (ours, theirs)) if field == twin else ()
            row.append(max(above[theirs + 1], row[theirs], matched, key=len))
    return row[-1]


def _escaped(field: str) -> str:
    return field if field[0].isalnum() else re.escape(field)


def _varying_slots(shape: Shape, first: list[Parsed], second: list[Parsed]) -> set[int]:
    pairs = [(one.numbers, other.numbers) for one, other in zip(first, second, strict=True)]
    places = [place for place, token in enumerate(shape) if token == SLOT]
    varying = {slot for slot in range(len(places)) if any(a[slot] != b[slot] for a, b in pairs)}
    # Part of a stamp such as 09-33-01 may repeat by chance.
    joined = [
        slot
        for slot in range(len(places) - 1)
        if places[slot + 1] == places[slot] + 2 and shape[places[slot] + 1] in _WITHIN_A_STAMP
    ]
    for slot in joined + joined[::-1]:
        if varying & {slot, slot + 1} and "." not in "".join(first[0].numbers[slot : slot + 2]):
            varying |= {slot, slot + 1}
    return varying
