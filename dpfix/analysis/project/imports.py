"""Which files a file imports, and which import it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from operator import attrgetter
from pathlib import Path

from dpfix.analysis.project.modules import Modules
from dpfix.analysis.project.packages import TENSOR_LIBRARIES
from dpfix.analysis.project.texts import Text
from dpfix.analysis.project.workspace import Workspace

MAX_DEPENDENTS = 300
FEW_DEPENDENTS = 20
_MODEL_LIBRARIES = TENSOR_LIBRARIES | {"torch", "nn"}
_DEFINED = re.compile(r"\n(?:class|def) (\w+)")
_PACKAGE_PREFIX = re.compile(r"""["']([\w.]*\w)\.[{%"']""")


class _Node(Text):
    """A file in the import graph, with what has been found out about it so far.

    The searches go from node to node, as hashing and comparing paths would take most of their time.
    """

    imported: set[Path] | None = None
    starred: set["_Node"] | None = None
    candidates: list["_Node"] | None = None
    importers: list["_Node"] | None = None
    dependents: list["_Node"] | None = None
    is_crowded = False
    is_framework: bool | None = None
    is_plumbing: bool | None = None

    @cached_property
    def parts(self) -> tuple[str, ...]:
        return self.path.parts


class Imports(Modules):
    """The project's import graph. It is read from text, so no file is parsed for it."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._nodes: dict[Path, _Node] = {}
        self._holders: dict[str, list[Path]] = {}
        self._takers: dict[str, list[tuple[_Node, set[Path | None]]]] = {}
        self._without: dict[tuple[str, bool], set[_Node]] = {}

    def text(self, path: Path) -> _Node:
        """Return the one object that stands for a file's text."""
        return self._nodes.get(path) or self._nodes.setdefault(path, _Node(self._workspace, path))

    def words(self, path: Path) -> frozenset[str]:
        return self.text(path).words

    def paths_with(self, text: str) -> list[Path]:
        """Return the project's files that hold a piece of text."""
        if text not in self._holders:
            self._holders[text] = [node.path for node in self._all if text in node.read()]
        return self._holders[text]

    def may_bind(self, path: Path, name: str, to_code: bool) -> bool:
        """Tell whether a file, or one that it star-imports, may give a name a value.

        With `to_code`, that has to be a class or a function.
        """
        without, start = self._without.setdefault((name, to_code), set()), self.text(path)
        found, queue = {start}, [start]
        for node in () if start in without else queue:
            if name in node.read() and name in (node.code_names if to_code else node.bound_names):
                return True
            fresh = self._starred_by(node) - found - without
            found |= fresh
            queue += fresh
        without |= found
        return False

    def imported_by(self, path: Path) -> set[Path]:
        """Return the project's files that `path` imports directly."""
        return self._imported_by(self.text(path))

    def needed_by(self, path: Path) -> list[Path]:
        """Return the files that `path` imports, directly or through others, and their packages."""
        found, queue = {path}, [path]
        for file in queue:
            packages = (self._modules.get(str(folder)) for folder in file.parents)
            above = {p for p in packages if p and p.name == "__init__.py" and file != path}
            fresh = (self.imported_by(file) | above) - found
            found |= fresh
            queue += fresh
        return sorted(found - {path})

    def may_be_run_by(self, script: Path) -> list[Path]:
        """Return what a script needs, and what `import_module("models." + name)` may pick."""
        found = {script, *self.needed_by(script)}
        for path in sorted(found):
            text = self._workspace.text(path)
            is_computed = "import_module" in text or "__import__" in text
            for name in _PACKAGE_PREFIX.findall(text) if is_computed else ():
                if package := self.resolve(path, name):
                    folder = package.parent if package.name == "__init__.py" else package
                    for member in self._modules.values():
                        if member.parent == folder and member.suffix == ".py":
                            found.update((member, *self.needed_by(member)))
        return sorted(found - {script})

    def dependents(self, path: Path) -> list[Path]:
        """Return the files that import `path`, directly or through others.

        In a large package nearly every file leads to every other. In such a crowd only those count
        that import it by name, and their users in turn while those are few.
        """
        return [node.path for node in self.dependent_texts(path)]

    def dependent_texts(self, path: Path) -> Sequence[Text]:
        node = self.text(path)
        if node.dependents is None:
            found = self._all_importers(node)
            if found is None:
                node.is_crowded, found = True, self._nearest_importers(node)
            node.dependents = sorted(found - {node}, key=attrgetter("parts"))
        return node.dependents

    def is_crowded(self, path: Path) -> bool:
        """Tell whether more files lead to a file than `dependents` lists."""
        if len(self._workspace.paths()) > MAX_DEPENDENTS:
            self.dependent_texts(path)
        return self.text(path).is_crowded

    def is_framework(self, path: Path) -> bool:
        """Tell whether so many files import a file that it is a library to them."""
        return self._is_framework(self.text(path))

    def is_plumbing(self, path: Path) -> bool:
        """Tell whether a file serves a crowd and has nothing of torch's: logs, say, or settings."""
        node = self.text(path)
        if node.is_plumbing is None:
            imported = (
                name for found in node.imports for name in (found.module or "", *found.names)
            )
            uses_torch = any(name.partition(".")[0] in _MODEL_LIBRARIES for name in imported)
            node.is_plumbing = not uses_torch and self.is_crowded(path)
        return node.is_plumbing

    def _is_framework(self, node: _Node) -> bool:
        if node.is_framework is None:
            node.is_framework = (
                len(self._workspace.paths()) > MAX_DEPENDENTS
                and len(self._may_import(node)) > MAX_DEPENDENTS
                and len(self._importers(node)) > MAX_DEPENDENTS
            )
        return node.is_framework

    def _all_importers(self, start: _Node) -> set[_Node] | None:
        """Find the files that lead to a file. None if they are too many."""
        found, queue = {start}, [start]
        for node in queue:
            if node.is_crowded or self._is_framework(node):
                return None
            fresh = [user for user in self._importers(node) if user not in found]
            found.update(fresh)
            queue += fresh
            if len(found) > MAX_DEPENDENTS + 1:
                return None
        return found

    def _nearest_importers(self, start: _Node) -> set[_Node]:
        ring = found = set(islice(self._importers_by_name(start), MAX_DEPENDENTS))
        while ring and len(found) <= FEW_DEPENDENTS:
            modules = (node for node in ring if node.path.name != "__init__.py")
            users = (user for node in modules for user in self._importers_by_name(node))
            ring = set(islice(_unseen(users, found), FEW_DEPENDENTS + 1))
            if len(found) + len(ring) > FEW_DEPENDENTS:
                break
            found = found | ring
        return found

    def _importers_by_name(self, node: _Node) -> Iterator[_Node]:
        """Yield the files that import a file, or take its definitions from a package above it."""
        yield from self._importers(node)
        packages = {folder / "__init__.py" for folder in node.path.parents}
        for name in _DEFINED.findall(node.read()):
            takers = self._taken_from(name)
            yield from (user for user, modules in takers if not packages.isdisjoint(modules))

    def _taken_from(self, name: str) -> list[tuple[_Node, set[Path | None]]]:
        """Return the files that import a name, each with the modules that it takes it from."""

        def modules(user: _Node) -> set[Path | None]:
            return {
                self.resolve(user.path, module, level)
                for level, module, names, _ in user.imports
                if module is not None and name in names
            }

        if name not in self._takers:
            users = self._by_imported_word.get(name, ())
            self._takers[name] = [(user, modules(user)) for user in users]
        return self._takers[name]

    def _importers(self, node: _Node) -> list[_Node]:
        """Return the files that import a file directly, up to the first that is one too many."""
        if node.importers is None:
            users = (u for u in self._may_import(node) if node.path in self._imported_by(u))
            node.importers = list(islice(users, MAX_DEPENDENTS + 1))
        return node.importers

    def _may_import(self, node: _Node) -> list[_Node]:
        """Return the files whose imports have a file's name. Resolving all imports is slow."""
        if node.candidates is None:
            path, is_package = node.path, node.path.name == "__init__.py"
            named = self._by_imported_word.get(path.parent.name if is_package else path.stem, [])
            relative = self._by_imported_word.get("", []) if is_package else []
            folder = os.path.join(path.parent, "")
            below = (user for user in relative if str(user.path).startswith(folder))
            seen = map(self.text, self._workspace.observed.imports)
            node.candidates = list(dict.fromkeys([*named, *below, *seen]))
        return node.candidates

    def _imported_by(self, node: _Node) -> set[Path]:
        if node.imported is None:
            path = node.path
            found: list[Path | None] = []
            for level, module, names, _ in node.imports:
                if module is None:
                    found += (self.resolve(path, name) for name in names)
                elif package := self.resolve(path, module, level):
                    found += (package, *(self.member(package, name) for name in names))
            seen = self._workspace.observed.imports.get(path, set()) - {path}
            node.imported = {file for file in found if file and str(file).endswith(".py")} | seen
        return node.imported

    def _starred_by(self, node: _Node) -> set[_Node]:
        if node.starred is None:
            stars = (found for found in node.imports if found.names == ["*"])
            files = (self.resolve(node.path, star.module or "", star.level) for star in stars)
            node.starred = {self.text(file) for file in files if file and file.suffix == ".py"}
        return node.starred

    @cached_property
    def _all(self) -> list[_Node]:
        return list(map(self.text, self._workspace.paths()))

    @cached_property
    def _by_imported_word(self) -> dict[str, list[_Node]]:
        index = defaultdict(list)
        for node in self._all:
            for word in node.imported_words:
                index[word].append(node)
        return index


def _unseen(nodes: Iterable[_Node], known: set[_Node]) -> Iterator[_Node]:
    seen = set(known)
    for node in nodes:
        if node not in seen:
            seen.add(node)
            yield node
