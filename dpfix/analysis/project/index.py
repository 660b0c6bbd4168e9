"""A project's files, and where they refer to a name, whether or not any run gets there.

Text only picks the files and lines to look at. Every answer comes from their syntax trees.
"""

import ast
import re
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from dpfix.analysis.project import syntax
from dpfix.analysis.project.imports import Imports
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.project.texts import Text, whole_word
from dpfix.analysis.project.workspace import Workspace
from dpfix.observations import Definition
from dpfix.source.files import SourceFile

T = TypeVar("T")
Reference = tuple[File, syntax.Mention]


class Index:
    """Opens a project's files, and finds references in a file's users.

    A file's *users* are itself and the files that import it, directly or through others. With
    `nearby`, a search also covers the helpers that those import, which may be handed a model
    without importing its class.
    """

    def __init__(self, workspace: Workspace, imports: Imports | None = None) -> None:
        self.workspace = workspace
        self.imports = imports or Imports(workspace)
        self._replaced: dict[Path, SourceFile] = {}
        self._files: dict[Path, File | None] = {}
        self._libraries: dict[File, bool] = {}
        self._answers: dict[Hashable, Any] = {}

    def remember(self, key: Hashable, compute: Callable[[], T], meanwhile: T | None = None) -> T:
        """Compute an answer once. A question that leads back to itself gets `meanwhile`."""
        if key not in self._answers:
            self._answers[key] = meanwhile
            try:
                self._answers[key] = compute()
            except BaseException:
                del self._answers[key]
                raise
        answer: T = self._answers[key]
        return answer

    def file(self, path: Path) -> File | None:
        if known := self._files.get(path):
            return known
        if path not in self._files:
            source = self._replaced.get(path) or (
                self.workspace.load(path) if path.suffix else None
            )
            self._files[path] = self._open(source) if source else None
        return self._files[path]

    def file_of(self, source: SourceFile) -> File:
        file = self._files.get(source.path)
        if file is None or file.source is not source:
            file = self._files[source.path] = self._open(source)
        return file

    def _open(self, source: SourceFile) -> File:
        return File(source, self.workspace.observed.values_in(source))

    def definition(self, seen: Definition) -> Class | Function | None:
        """Find the project's class or function that a real run has named."""
        file = self.file(Path(seen.path)) if seen.path else None
        if file is None:
            return None
        return self.remember(("definition", seen), lambda: file.defined_as(seen.name))

    def is_time_major(self, cls: Class | None) -> bool:
        """Tell whether `verify --repair` is trying a model with its batch in dim 1."""
        return cls is not None and cls in map(self.definition, self.workspace.observed.time_major)

    def is_library_to(self, file: File, function: Function) -> bool:
        """Tell whether a function belongs to a framework within the project, which is not read."""
        home = function.file
        if home is file:
            return False
        if home not in self._libraries:
            self._libraries[home] = home.is_helper or self.imports.is_framework(home.path)
        return self._libraries[home]

    def is_edited(self, path: Path) -> bool:
        """Tell whether a fix has changed a file, so that its text on disk is outdated."""
        return path in self._replaced

    def may_mention(self, path: Path, word: str) -> bool:
        """Look in a file's text, which spares parsing it."""
        return word in self.text(path)

    def paths_with(self, word: str) -> list[Path]:
        """Return the files of the whole project that may mention a word."""
        replaced = (path for path, source in self._replaced.items() if word in source.text)
        return sorted({*self.imports.paths_with(word), *replaced})

    def aliases(self, name: str) -> set[str]:
        """Return the names that `import ... as` gives something in any file of the project."""

        def find() -> set[str]:
            renaming = re.compile(rf"{whole_word(name)}[\s\\]+as\b")
            paths = (path for path in self.paths_with(name) if renaming.search(self.text(path)))
            pairs = (
                pair for file in map(self.file, paths) if file for pair in file.aliases.items()
            )
            return {alias for alias, original in pairs if original == name}

        return self.remember(("aliases", name), find)

    def may_bind(self, path: Path, name: str, *, to_code: bool = False) -> bool:
        is_added = any(name in file.bindings for file in map(self.file, self._replaced) if file)
        return (is_added and not to_code) or self.imports.may_bind(path, name, to_code)

    def text(self, path: Path) -> str:
        """Return a file's text, with the fixes that have been made so far."""
        file = self._files.get(path)
        source = file.source if file else self._replaced.get(path)
        return source.text if source else self.workspace.text(path)

    def references(self, file: File, *names: str, nearby: bool = False) -> Iterator[Reference]:
        """Yield every name or attribute with one of these spellings, in a file's users."""
        for name in names:
            for other in self._files_with(file, name, nearby):
                yield from ((other, mention) for mention in other.references(name))

    def calls(
        self, file: File, *names: str, nearby: bool = False
    ) -> Iterator[tuple[File, ast.Call]]:
        found = self.references(file, *names, nearby=nearby)
        return ((other, mention.call) for other, mention in found if mention.call)

    def names_ending(self, file: File, suffix: str) -> list[str]:
        """Return the words with a suffix in a file's users, as candidates for `references`."""
        users = (file.path, *self.imports.dependents(file.path))
        words = (self.imports.words(path) for path in users if self.may_mention(path, suffix))
        return sorted(
            {suffix, *(word for found in words for word in found if word.endswith(suffix))}
        )

    def strings(self, file: File, word: str) -> Iterator[Reference]:
        """Yield the string constants with a word in them, in a file's users."""
        for other in self._files_with(file, word, nearby=False):
            yield from ((other, string) for string in syntax.strings(other.source, word))

    def strings_equal_to(self, file: File, text: str) -> list[Reference]:
        def find() -> list[Reference]:
            quoted = (f"'{text}'", f'"{text}"')
            users = (u for u in self.users(file, text) if any(q in u.source.text for q in quoted))
            found = ((user, s) for user in users for s in syntax.strings(user.source, text))
            return [use for use in found if syntax.literal(use[1].node) == text]

        return self.remember(("strings", file, text), find)

    def users(self, file: File, word: str) -> Iterator[File]:
        """Yield those of a file's users that have a word."""
        return self._files_with(file, word, nearby=False)

    def _files_with(self, file: File, word: str, nearby: bool) -> Iterator[File]:
        if word in file.source.text:
            yield file
        for text in self._nearby(file) if nearby else self.imports.dependent_texts(file.path):
            if text.has_word(word) or (self._replaced and text.path in self._replaced):
                if other := self.file(text.path):
                    yield other

    def _nearby(self, file: File) -> list[Text]:
        def find() -> list[Text]:
            dependents = self.imports.dependents(file.path)
            users = [file.path, *dependents]
            helpers = {path for user in users for path in self.imports.imported_by(user)}
            return list(map(self.imports.text, dependents + sorted(helpers.difference(users))))

        return self.remember(("nearby", file), find)
