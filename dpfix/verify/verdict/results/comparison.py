"""Finds the first difference in what two runs print, and in the files that they leave."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile, zip_longest

from dpfix.verify.collecting import is_temporary
from dpfix.verify.results import Results, TextLine, WrittenFile
from dpfix.verify.verdict.compare import Difference
from dpfix.verify.verdict.results.lines import (
    Leeway,
    Mismatch,
    NumberCheck,
    first_mismatch,
    order,
    setup_mismatches,
)
from dpfix.verify.verdict.results.parsing import Parsed, comparable, shown
from dpfix.verify.verdict.results.values import compare_values
from dpfix.verify.verdict.results.variation import Variation, by_shape
from dpfix.verify.wording import count

_OF_ANOTHER_RANK = re.compile(r"rank[\W_]?0*[1-9]", re.IGNORECASE)


@dataclass
class ResultComparison:
    lines: int = 0
    files: list[str] = field(default_factory=list)
    printed: Difference | None = None
    written: Difference | None = None
    lacks_a_twin: bool = False
    """The first difference is a file that only one of the runs leaves."""
    unreadable: list[str] = field(default_factory=list)
    """Files, or parts of them, whose bytes differ, in a form that cannot be read."""
    varying: list[str] = field(default_factory=list)
    """What was left out, because the original does not repeat it."""
    warnings: list[str] = field(default_factory=list)

    def leave_out(self, names: list[str], reason: str, file: str = "") -> None:
        if names:
            place, listed = f" in {file}" * bool(file), ", ".join(dict.fromkeys(names))
            self.warnings.append(f"not compared{place}, as {reason}: {listed}")

    @property
    def first(self) -> Difference | None:
        return self.printed or self.written

    @property
    def is_clean(self) -> bool:
        return not (self.first or self.unreadable or self.warnings)


def compare_results(
    whole: Results, again: Results, split: Results, leeway: Leeway, project: str
) -> ResultComparison:
    """Compare lines and files. `again` is from a second run of the original, or is `whole`."""
    found = ResultComparison()
    _compare_printed(whole, again, split, leeway, found)
    files = _Files(whole, again, split, leeway, found)
    found.written = next(files.differences(project), None)
    found.varying = list(dict.fromkeys(found.varying))
    return found


def _compare_printed(
    whole: Results, again: Results, split: Results, leeway: Leeway, found: ResultComparison
) -> None:
    expected, repeated, actual = (
        run.printed[0] if run.printed else [] for run in (whole, again, split)
    )
    variation = Variation(_after_setup(expected), _after_setup(repeated))
    found.lines = len(variation.parsed(_after_setup(expected)))
    mismatch = _text_mismatch(expected, repeated, actual, leeway, found)
    others = [_after_setup(lines) for lines in split.printed[1:]]
    if mismatch and any(others):  # Each rank may print for its own samples.
        everyone = _after_setup(actual) + [line for lines in others for line in lines]
        if not first_mismatch(
            _after_setup(expected), everyone, variation, leeway, in_any_order=True
        ):
            return
    if mismatch:
        text, line = mismatch.describe("prints", "does not print"), mismatch.line
        found.printed = Difference("printed", line.step, text, location=line.location)
        return
    shapes = {line.shape for line in variation.parsed(_after_setup(expected))}
    for rank, lines in enumerate(others, 1):
        if twin := next((p.line for p in variation.parsed(lines) if p.shape in shapes), None):
            found.warnings.append(f'rank {rank} prints too: "{shown(twin.text)}"')
            break


def _text_mismatch(
    expected: list[TextLine],
    again: list[TextLine],
    actual: list[TextLine],
    leeway: Leeway,
    found: ResultComparison,
    file: str = "",
) -> Mismatch | None:
    """Find the first line that differs. Set-up may describe GPUs and shares in other words."""

    def learn(first: list[TextLine], second: list[TextLine]) -> Variation:
        variation, place = Variation(first, second), f" in {file}" * bool(file)
        found.varying += [f'part of "{shown(line.text)}"{place}' for line in variation.examples]
        return variation

    if not first_mismatch(expected, actual, learn(expected, again), leeway):
        return None
    ours, repeated, theirs = ([t for t in run if t.is_setup] for run in (expected, again, actual))
    variation = learn(ours, repeated)
    if 2 * len(variation.parsed(actual)) < len(variation.parsed(ours)) and file:
        return first_mismatch(ours, actual, variation, leeway)
    excused = []
    for mismatch, is_excused in setup_mismatches(ours, theirs, variation, leeway):
        if not is_excused:
            return mismatch
        excused.append(f'"{comparable((mismatch.expected or mismatch.line).text).strip()}"')
    found.leave_out(excused, "set-up that the patch may change", file)
    ours, repeated, theirs = map(_after_setup, (expected, again, actual))
    return first_mismatch(ours, theirs, learn(ours, repeated), leeway)


def _after_setup(lines: list[TextLine]) -> list[TextLine]:
    return [line for line in lines if not line.is_setup]


class _Files:
    def __init__(
        self,
        whole: Results,
        again: Results,
        split: Results,
        leeway: Leeway,
        found: ResultComparison,
    ) -> None:
        self._whole, self._again, self._split = whole, again, split
        self._leeway, self._found = leeway, found

    def differences(self, project: str) -> Iterator[Difference]:
        whole, again, split = runs = self._whole, self._again, self._split
        # A temporary file is a result only if it has a name of the script's choosing.
        lasting = whole.files.keys() & again.files.keys()
        names = [
            [
                TextLine(name)
                for name in sorted(run.files, key=lambda name: run.files[name].time)
                if name in lasting or not is_temporary(run.left[name], project)
            ]
            for run in runs
        ]
        variation = Variation(names[0], names[1])
        expected, repeated, actual = (
            by_shape(sorted(variation.parsed(run), key=lambda name: order(name, variation)))
            for run in names
        )
        numbers = NumberCheck(variation.parsed(names[0]), variation, self._leeway)
        self._found.varying += [f"the name of {name.text}" for name in variation.examples]
        for shape in {**expected, **actual}:
            if shape in variation.irregular:
                self._found.varying.append(expected[shape][0].line.text)
                continue
            ours = expected.get(shape, [])
            theirs = [
                name for name in actual.get(shape, []) if not self._is_a_ranks_own(name, ours)
            ]
            for old, twin, new in zip_longest(ours, repeated.get(shape, []), theirs):
                if old and new and numbers.agree(old, new):
                    yield from self._in_content(old.line.text, twin.line.text, new.line.text)
                elif self._leeway.is_complete and (old or new):
                    yield self._in_name(old, new)
        for name in sorted(whole.removed ^ split.removed) if self._leeway.is_complete else ():
            if (name in whole.removed) == (name in again.removed) and name not in split.left:
                verb = "does not remove" if name in whole.removed else "removes"
                yield Difference("file", 0, f"{verb} {name}")

    def _is_a_ranks_own(self, name: Parsed, expected: list[Parsed]) -> bool:
        """Warn, and return True, for a file such as `rank1.log` beside the compared `rank0.log`."""
        text = name.line.text
        is_own = bool(expected and _OF_ANOTHER_RANK.search(text)) and not any(
            _OF_ANOTHER_RANK.search(other.line.text) for other in expected
        )
        if is_own:
            self._found.warnings.append(f"{text} is another rank's, and was not compared")
        return is_own

    def _in_name(self, old: Parsed | None, new: Parsed | None) -> Difference:
        expected, actual = (name.line.text if name else "" for name in (old, new))
        self._found.lacks_a_twin = not (old and new) and not self._found.printed
        if not actual:
            return Difference("file", 0, f"does not leave {expected}")
        text = f"leaves {actual} in place of {expected}" if expected else f"also leaves {actual}"
        return Difference("file", 0, text, location=self._split.writers.get(actual, ""))

    def _in_content(self, name: str, twin_name: str, new_name: str) -> Iterator[Difference]:
        runs = (self._whole, name), (self._again, twin_name), (self._split, new_name)
        old, twin, new = (run.files[own] for run, own in runs)
        lines = [_marked(run.files[own], run.setup.get(own, b"")) for run, own in runs]
        leeway, found = self._leeway, self._found
        if (leeway.is_complete or old.lines) and old.digest == twin.digest:
            found.files.append(name)
        text = ""
        if mismatch := _text_mismatch(lines[0], lines[1], lines[2], leeway, found, name):
            text = f"it {mismatch.describe('has', 'lacks')}"
            own, whole = (sum(bool(line.text) for line in file.lines) for file in (new, old))
            text += f", and {count(own, 'line')} for {whole}" * (own != whole)
        elif leeway.is_complete:
            values = compare_values(old.values, twin.values, new.values, leeway)
            text = values.difference
            found.varying += [f"{path} in {name}" for path in values.varying]
            found.unreadable += [f"{p} in {new_name}" for p in dict.fromkeys(values.unreadable)]
            for reason, paths in values.excused.items():
                found.leave_out(paths, reason, name)
        elif old.values or old.digest:
            found.leave_out([name], "the runs stop at different places")
        if old.digest != twin.digest:
            found.varying.append(name)
        elif old.digest != new.digest and leeway.is_complete and not text:
            found.unreadable.append(new_name)
        if text:
            location = self._split.writers.get(new_name, "")
            yield Difference("file", 0, f"leaves another {new_name}: {text}", location=location)


def _marked(file: WrittenFile, setup: bytes) -> list[TextLine]:
    early = setup.decode(errors="surrogateescape").split("\n")
    pairs = zip(file.lines, early, strict=False)
    length = sum(1 for _ in takewhile(lambda pair: pair[0].text == pair[1], pairs))
    return [replace(line, is_setup=place < length) for place, line in enumerate(file.lines)]
