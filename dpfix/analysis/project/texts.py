"""What a file's text shows without parsing it: its words, its imports, the names it may bind."""

import re
import sys
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from dpfix.analysis.project.syntax import words_of
from dpfix.analysis.project.workspace import Workspace

_SEARCHES_BEFORE_SPLITTING = 50
_IN_BRACKETS = r"[^)#]*+(?:#.*[^)#]*+)*"
# Starts with a literal, which makes scanning a whole project cheap.
_IMPORT = re.compile(rf"import[ \t]*(\({_IN_BRACKETS}\)|[^\n\\#;]*(?:\\\n[^\n\\#;]*)*)")
_FROM = re.compile(r"\s*from[ \t]+(\.*)[ \t]*([\w.]*)[ \t]*$")
_FROM_LIST = re.compile(rf"from[ \t]+[\w.]+[ \t]+{_IMPORT.pattern}")
_DEFINITION = re.compile(r"(?:class|def)[ \t]+(\w+)")
_ASSIGNED = re.compile(r"[\n;:][ \t]*+([\w, *]++(?=[=:])|[(\[].*=)")
_DOCTEST = re.compile(r"\n[ \t]*>>> .*")
_COMMENT = re.compile(r"#.*")
_BASES = re.compile(rf"class\s+\w+\s*\(({_IN_BRACKETS})\)")


class Import(NamedTuple):
    level: int
    module: str | None
    """What follows `from` and its dots. None for a plain `import`."""
    names: list[str]
    words: list[str]
    """The last part of each dotted name in it. `from .. import x` has an empty one."""


class Text:
    """One file, unparsed."""

    def __init__(self, workspace: Workspace, path: Path) -> None:
        self.path = path
        self._workspace = workspace
        self._searches = 0

    def read(self) -> str:
        return self._workspace.text(self.path)

    @cached_property
    def words(self) -> frozenset[str]:
        self._searches = _SEARCHES_BEFORE_SPLITTING
        return frozenset(map(sys.intern, words_of(self.read())))

    def has_word(self, word: str) -> bool:
        """Look for a whole word. Splitting the text pays only once many have been looked for."""
        self._searches += 1
        if self._searches >= _SEARCHES_BEFORE_SPLITTING:
            return word in self.words
        text = self.read()
        return word in text and bool(re.search(rf"{whole_word(word)}\b", text))

    @cached_property
    def bases(self) -> frozenset[str]:
        """The words in its lists of base classes."""
        return words_of(" ".join(_BASES.findall(self.read())))

    @cached_property
    def imports(self) -> list[Import]:
        text = self.read()
        found = (
            _parse_import(text[text.rfind("\n", 0, start) + 1 : start], match[1])
            for match in _IMPORT.finditer(text)
            for start in [match.start()]
        )
        return list(filter(None, found))

    @property
    def imported_words(self) -> set[str]:
        return set[str]().union(*[statement.words for statement in self.imports])

    @cached_property
    def code_names(self) -> frozenset[str]:
        """The words that may name one of its classes or functions, imported ones included."""
        return self._words_in(_DEFINITION, _FROM_LIST)

    @cached_property
    def bound_names(self) -> frozenset[str]:
        """The words that it may give any value."""
        return self._words_in(_DEFINITION, _FROM_LIST, _ASSIGNED, _IMPORT)

    def _words_in(self, *patterns: re.Pattern[str]) -> frozenset[str]:
        text = _DOCTEST.sub("", f"\n{self.read()}")
        return words_of(" ".join(found for pattern in patterns for found in pattern.findall(text)))


def whole_word(word: str) -> str:
    """Return a pattern for a word that no letter precedes. A leading `\\b` is 20 times as slow."""
    return rf"{re.escape(word)}(?<!\w{re.escape(word)})"


@lru_cache(maxsize=4096)
def _parse_import(before: str, after: str) -> Import | None:
    """Read the text on either side of the word `import`. Most such lines occur in many files."""
    origin = _FROM.match(before)
    if before.strip() and not origin:
        return None
    listed = _COMMENT.sub("", after).strip("()").split(",")
    names = [words[0] for words in map(str.split, listed) if words]
    words = [name.rpartition(".")[2] for name in ([origin[2], *names] if origin else names)]
    if origin:
        return Import(len(origin[1]), origin[2], names, words)
    return Import(0, None, names, words)
