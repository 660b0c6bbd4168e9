"""Which file an import names, and which files import a given one."""

import re
import sys
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from dpfix.analysis.project.packages import HOST_LIBRARIES, TENSOR_LIBRARIES
from dpfix.analysis.project.workspace import Workspace

_NEVER_LOCAL = HOST_LIBRARIES | {"torch", "torchvision", "os", "sys", "math", "copy"}
# Starts with a literal, which makes scanning a whole project cheap.
_IMPORT = re.compile(r"import[ \t]*(\((?:[^)#]|#.*)*\)|(?:[^\n\\#;]|\\\n)*)")
_COMMENT = re.compile(r"#.*")
_BASES = re.compile(r"class\s+\w+\s*\(((?:[^)#]|#.*)*)\)")
_PACKAGE_PREFIX = re.compile(r"""["']([\w.]*\w)\.[{%"']""")
_WORD = re.compile(r"\w+")
_FROM = re.compile(r"\s*from[ \t]+(\.*)[ \t]*([\w.]*)[ \t]*$")


class Imports:
    """The project's import graph. It is read from text, so no file is parsed for it."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._resolved: dict[tuple[Path, str, int], Path | None] = {}
        self._imported: dict[Path, set[Path]] = {}
        self._words: dict[Path, frozenset[str]] = {}
        self._bases: dict[Path, frozenset[str]] = {}
        self._dependents: dict[Path, list[Path]] = {}

    def resolve(self, importer: Path, name: str, level: int = 0) -> Path | None:
        """The file or package folder that `name` means in `importer`, if the project has it."""
        if not level and name.partition(".")[0] in _NEVER_LOCAL:
            return None
        key = (importer.parent, name, level)
        if key not in self._resolved:
            self._resolved[key] = self._search(*key)
        return self._resolved[key]

    def member(self, package: Path, name: str) -> Path | None:
        """A package's submodule."""
        folder = package.parent if package.name == "__init__.py" else package
        return self._modules.get(str(folder / name))

    def dependents(self, path: Path) -> list[Path]:
        """The files that import `path`, directly or through others."""
        if path not in self._dependents:
            found = {path}
            queue = [path]
            while queue:
                fresh = self._importers.get(queue.pop(), set()) - found
                found |= fresh
                queue += fresh
            self._dependents[path] = sorted(found - {path})
        return self._dependents[path]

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

    def words(self, path: Path) -> frozenset[str]:
        if path not in self._words:
            self._words[path] = frozenset(_WORD.findall(self._workspace.text(path)))
        return self._words[path]

    def bases(self, path: Path) -> frozenset[str]:
        """The words in a file's lists of base classes."""
        if path not in self._bases:
            lists = _BASES.findall(self._workspace.text(path))
            self._bases[path] = frozenset(_WORD.findall(" ".join(lists)))
        return self._bases[path]

    def imported_by(self, path: Path) -> set[Path]:
        """The project files that `path` imports directly."""
        if path not in self._imported:
            seen = self._workspace.observed.imports.get(path, set())
            self._imported[path] = self._scan(path) | (seen - {path})
        return self._imported[path]

    def _scan(self, path: Path) -> set[Path]:
        found: set[Path | None] = set()
        text = self._workspace.text(path)
        for match in _IMPORT.finditer(text):
            head = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
            listed = _COMMENT.sub("", match[1]).strip("()").split(",")
            names = [part.split()[0] for part in listed if part.split()]
            if not head.strip():
                found.update(self.resolve(path, name) for name in names)
            elif origin := _FROM.match(head):
                package = self.resolve(path, origin[2], len(origin[1]))
                if package:
                    found.add(package)
                    found.update(self.member(package, name) for name in names)
        return {file for file in found if file and file.suffix == ".py"}

    @cached_property
    def _importers(self) -> dict[Path, set[Path]]:
        importers = defaultdict(set)
        for path in self._workspace.paths():
            for imported in self.imported_by(path):
                importers[imported].add(path)
        return importers

    @cached_property
    def _modules(self) -> dict[str, Path]:
        """Importable things by their path without a suffix; a folder is a namespace package."""
        files = [path for path in self._workspace.paths() if path.suffix == ".py"]
        modules: dict[str, Path] = {}
        for folder in {path.parent for path in files}:
            while folder != self._workspace.root.parent and str(folder) not in modules:
                modules[str(folder)] = folder
                folder = folder.parent
        modules.update((str(path)[:-3], path) for path in files)
        modules.update((str(path.parent), path) for path in files if path.name == "__init__.py")
        return modules

    @cached_property
    def _by_last_part(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for key in self._modules:
            index[Path(key).name].append(key)
        return index

    def _search(self, folder: Path, name: str, level: int) -> Path | None:
        parts = name.split(".") if name else []
        if level:
            for _ in range(level - 1):
                folder = folder.parent
            return self._modules.get(str(folder.joinpath(*parts)))
        candidates = self._by_last_part.get(parts[-1]) if parts else None
        if not candidates:
            return None
        in_package = str(folder / "__init__") in self._modules
        if in_package and parts[0] in sys.stdlib_module_names:
            return None
        for base in (folder, *folder.parents, self._workspace.root / "src"):
            if found := self._modules.get(str(base.joinpath(*parts))):
                return found
        if parts[0] in sys.stdlib_module_names or parts[0] in TENSOR_LIBRARIES:
            return None
        # Scripts often extend sys.path. Follow that only when one file can be meant.
        matches = [key for key in candidates if Path(key).parts[-len(parts) :] == tuple(parts)]
        return self._modules[matches[0]] if len(matches) == 1 else None
