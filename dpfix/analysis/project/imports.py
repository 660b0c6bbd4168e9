"""Which files a file imports, and which import it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from dpfix.analysis.project.packages import TENSOR_LIBRARIES
from dpfix.analysis.project.texts import Texts
from dpfix.analysis.project.workspace import Workspace

MAX_DEPENDENTS = 300
FEW_DEPENDENTS = 20
_MODEL_LIBRARIES = TENSOR_LIBRARIES | {"torch", "nn"}
_DEFINED = re.compile(r"\n(?:class|def) (\w+)")
_PACKAGE_PREFIX = re.compile(r"""["']([\w.]*\w)\.[{%"']""")


class Imports(Texts):
    """The project's import graph. It is read from text, so no file is parsed for it."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._imported: dict[Path, set[Path]] = {}
        self._candidates: dict[Path, list[Path]] = {}
        self._dependents: dict[Path, list[Path]] = {}
        self._takers: dict[str, list[tuple[Path, set[Path | None]]]] = {}
        self._plumbing: dict[Path, bool] = {}
        self._crowded: set[Path] = set()
        self._frameworks: dict[Path, bool] = {}

    def imported_by(self, path: Path) -> set[Path]:
        """The project files that `path` imports directly."""
        if path not in self._imported:
            seen = self._workspace.observed.imports.get(path, set())
            self._imported[path] = self._scan(path) | (seen - {path})
        return self._imported[path]

    def imports_any(self, path: Path, names: set[str]) -> bool:
        return not names.isdisjoint(self._imported_words.get(path, ()))

    def needed_by(self, path: Path) -> list[Path]:
        """The files that `path` imports, directly or through others, and their packages."""
        found, queue = {path}, [path]
        for file in queue:
            packages = (self._modules.get(str(folder)) for folder in file.parents)
            above = {p for p in packages if p and p.name == "__init__.py" and file != path}
            fresh = (self.imported_by(file) | above) - found
            found |= fresh
            queue += fresh
        return sorted(found - {path})

    def may_be_run_by(self, script: Path) -> list[Path]:
        """What it needs, and the modules that `import_module("models." + name)` may pick."""
        found = {script, *self.needed_by(script)}
        for path in sorted(found):
            text = self._workspace.text(path)
            is_computed = "import_module" in text or "__import__" in text
            for name in _PACKAGE_PREFIX.findall(text) if is_computed else ():
                if package := self.resolve(path, name):
                    folder = package.parent if package.name == "__init__.py" else package
                    for member in (p for p in self._modules.values() if p.parent == folder):
                        found.update((member, *self.needed_by(member)) * (member.suffix == ".py"))
        return sorted(found - {script})

    def dependents(self, path: Path) -> list[Path]:
        """The files that import `path`, directly or through others.

        In a large package nearly every file leads to every other. In such a crowd only those count
        that import it by name, and their users in turn while those are few.
        """
        if path not in self._dependents:
            found = self._all_importers(path)
            if found is None:
                self._crowded.add(path)
                found = self._nearest_importers(path)
            self._dependents[path] = sorted(found - {path})
        return self._dependents[path]

    def is_crowded(self, path: Path) -> bool:
        """Whether more files lead to it than `dependents` lists."""
        if len(self._workspace.paths()) > MAX_DEPENDENTS:
            self.dependents(path)
        return path in self._crowded

    def is_framework(self, path: Path) -> bool:
        """Whether so many files import it that it is a library to them."""
        if path not in self._frameworks:
            is_large = len(self._workspace.paths()) > MAX_DEPENDENTS
            is_named = is_large and len(self._may_import(path)) > MAX_DEPENDENTS
            self._frameworks[path] = is_named and any(
                islice(self._importers(path), MAX_DEPENDENTS, None)
            )
        return self._frameworks[path]

    def is_plumbing(self, path: Path) -> bool:
        """Whether it serves a crowd and imports nothing of torch's: downloads, logs, settings."""
        if path not in self._plumbing:
            imported = (
                name
                for _, module, names in self._statements(path)
                for name in (module or "", *names)
            )
            uses_torch = any(name.partition(".")[0] in _MODEL_LIBRARIES for name in imported)
            self._plumbing[path] = not uses_torch and self.is_crowded(path)
        return self._plumbing[path]

    def _all_importers(self, path: Path) -> set[Path] | None:
        """None if they are too many."""
        found, queue = {path}, [path]
        for file in queue:
            if file in self._crowded or self.is_framework(file):
                return None
            fresh = [user for user in self._importers(file) if user not in found]
            found.update(fresh)
            queue += fresh
            if len(found) > MAX_DEPENDENTS + 1:
                return None
        return found

    def _nearest_importers(self, path: Path) -> set[Path]:
        ring = found = set(islice(self._importers_by_name(path), MAX_DEPENDENTS))
        while ring and len(found) <= FEW_DEPENDENTS:
            modules = (file for file in ring if file.name != "__init__.py")
            users = (user for file in modules for user in self._importers_by_name(file))
            ring = set(islice(_unseen(users, found), FEW_DEPENDENTS + 1))
            if len(found) + len(ring) > FEW_DEPENDENTS:
                break
            found = found | ring
        return found

    def _importers_by_name(self, path: Path) -> Iterator[Path]:
        """Directly, or by taking one of its definitions from a package above it."""
        yield from self._importers(path)
        packages = {folder / "__init__.py" for folder in path.parents}
        for name in _DEFINED.findall(self._workspace.text(path)):
            takers = self._taken_from(name)
            yield from (user for user, modules in takers if not packages.isdisjoint(modules))

    def _taken_from(self, name: str) -> list[tuple[Path, set[Path | None]]]:
        """The files that import a name, each with the modules that it takes the name from."""
        if name not in self._takers:
            self._takers[name] = [
                (
                    user,
                    {
                        self.resolve(user, module, level)
                        for level, module, names in self._statements(user)
                        if module is not None and name in names
                    },
                )
                for user in self._by_imported_word.get(name, ())
            ]
        return self._takers[name]

    def _importers(self, path: Path) -> Iterator[Path]:
        return (user for user in self._may_import(path) if path in self.imported_by(user))

    def _scan(self, path: Path) -> set[Path]:
        found: set[Path | None] = set()
        for level, module, names in self._statements(path):
            if module is None:
                found.update(self.resolve(path, name) for name in names)
            elif package := self.resolve(path, module, level):
                found.add(package)
                found.update(self.member(package, name) for name in names)
        return {file for file in found if file and str(file).endswith(".py")}

    def _may_import(self, path: Path) -> list[Path]:
        """The files whose imports have its name. Resolving all of a large project's is slow."""
        if path not in self._candidates:
            is_package = path.name == "__init__.py"
            named = self._by_imported_word.get(path.parent.name if is_package else path.stem, [])
            below = self._importing_a_parent.get(path.parent, []) if is_package else []
            seen = self._workspace.observed.imports
            self._candidates[path] = list(dict.fromkeys([*named, *below, *seen]))
        return self._candidates[path]

    @cached_property
    def _imported_words(self) -> dict[Path, set[str]]:
        """The last parts of what each file imports. `from .. import x` adds an empty one."""
        return {
            path: {
                word.rpartition(".")[2]
                for _, module, names in self._statements(path)
                for word in (names if module is None else (module, *names))
            }
            for path in self._workspace.paths()
        }

    @cached_property
    def _importing_a_parent(self) -> dict[Path, list[Path]]:
        """The files with `from .. import x`, under each folder that is above them."""
        index = defaultdict(list)
        for path in self._by_imported_word.get("", []):
            for folder in path.parents:
                index[folder].append(path)
        return index

    @cached_property
    def _by_imported_word(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path, words in self._imported_words.items():
            for word in words:
                index[word].append(path)
        return index


def _unseen(paths: Iterable[Path], known: set[Path]) -> Iterator[Path]:
    """Each new one once."""
    seen = set(known)
    for path in paths:
        if path not in seen:
            seen.add(path)
            yield path
