"""What a file's text shows without parsing it: its words, its imports, the names it may bind."""

import re
import sys
from collections import Counter
from pathlib import Path

from dpfix.analysis.project.modules import Modules
from dpfix.analysis.project.syntax import words_of
from dpfix.analysis.project.workspace import Workspace

_SEARCHES_BEFORE_SPLITTING = 50
_Statement = tuple[int, str | None, list[str]]
"""An import's dots, the module after `from`, and its names."""
# Starts with a literal, which makes scanning a whole project cheap.
_IMPORT = re.compile(r"import[ \t]*(\((?:[^)#]|#.*)*\)|(?:[^\n\\#;]|\\\n)*)")
_FROM = re.compile(r"\s*from[ \t]+(\.*)[ \t]*([\w.]*)[ \t]*$")
_FROM_LIST = re.compile(rf"from[ \t]+[\w.]+[ \t]+{_IMPORT.pattern}")
_DEFINITION = re.compile(r"(?:class|def)[ \t]+(\w+)")
_ASSIGNED = re.compile(r"[\n;:][ \t]*+([\w, *]++(?=[=:])|[(\[].*=)")
_DOCTEST = re.compile(r"\n[ \t]*>>> .*")
_COMMENT = re.compile(r"#.*")
_BASES = re.compile(r"class\s+\w+\s*\(((?:[^)#]|#.*)*)\)")


def _has_word(text: str, word: str) -> bool:
    return (
        word in text
        and re.search(rf"{re.escape(word)}\b(?<!\w{re.escape(word)})", text) is not None
    )


class Texts(Modules):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._words: dict[Path, frozenset[str]] = {}
        self._holders: dict[str, list[Path]] = {}
        self._searches: Counter[Path] = Counter()
        self._bases: dict[Path, frozenset[str]] = {}
        self._statements_in: dict[Path, list[_Statement]] = {}
        self._starred: dict[Path, set[Path]] = {}
        self._bound: dict[tuple[Path, bool], frozenset[str]] = {}
        self._without: dict[tuple[str, bool], set[Path]] = {}

    def words(self, path: Path) -> frozenset[str]:
        if path not in self._words:
            self._words[path] = frozenset(map(sys.intern, words_of(self._workspace.text(path))))
        return self._words[path]

    def has_word(self, path: Path, word: str) -> bool:
        """Splitting a text into words pays only once many have been looked for."""
        if path not in self._words:
            self._searches[path] += 1
            if self._searches[path] < _SEARCHES_BEFORE_SPLITTING:
                return _has_word(self._workspace.text(path), word)
        return word in self.words(path)

    def paths_with(self, text: str) -> list[Path]:
        """The project's files that hold a piece of text."""
        if text not in self._holders:
            read = self._workspace.text
            self._holders[text] = [path for path in self._workspace.paths() if text in read(path)]
        return self._holders[text]

    def bases(self, path: Path) -> frozenset[str]:
        """The words in a file's lists of base classes."""
        if path not in self._bases:
            lists = _BASES.findall(self._workspace.text(path))
            self._bases[path] = words_of(" ".join(lists))
        return self._bases[path]

    def may_bind(self, path: Path, name: str, to_code: bool) -> bool:
        """False if neither a file nor any that it star-imports gives the name a value.

        With `to_code`, that has to be a class or a function.
        """
        without = self._without.setdefault((name, to_code), set())
        found, queue = {path}, [path]
        for file in () if path in without else queue:
            if name in self._workspace.text(file) and name in self._bound_words(file, to_code):
                return True
            fresh = self._starred_by(file) - found - without
            found |= fresh
            queue += fresh
        without |= found
        return False

    def _bound_words(self, path: Path, to_code: bool) -> frozenset[str]:
        if (path, to_code) not in self._bound:
            text = _DOCTEST.sub("", f"\n{self._workspace.text(path)}")
            places = _DEFINITION.findall(text) + _FROM_LIST.findall(text)
            if not to_code:
                places += _ASSIGNED.findall(text) + _IMPORT.findall(text)
            self._bound[path, to_code] = words_of(" ".join(places))
        return self._bound[path, to_code]

    def _starred_by(self, path: Path) -> set[Path]:
        if path not in self._starred:
            stars = ((m, level) for level, m, names in self._statements(path) if names == ["*"])
            found = (self.resolve(path, module or "", level) for module, level in stars)
            self._starred[path] = {file for file in found if file and file.suffix == ".py"}
        return self._starred[path]

    def _statements(self, path: Path) -> list[_Statement]:
        if path not in self._statements_in:
            found = self._statements_in[path] = []
            text = self._workspace.text(path)
            for match in _IMPORT.finditer(text):
                head = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
                origin = _FROM.match(head)
                if origin or not head.strip():
                    listed = _COMMENT.sub("", match[1]).strip("()").split(",")
                    names = [words[0] for words in map(str.split, listed) if words]
                    found.append((len(origin[1]), origin[2], names) if origin else (0, None, names))
        return self._statements_in[path]
