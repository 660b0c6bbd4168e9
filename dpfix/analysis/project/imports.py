"""Which file an import names, and which files import a given one."""

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from dpfix.analysis.project.packages import HOST_LIBRARIES, TENSOR_LIBRARIES
from dpfix.analysis.project.workspace import Workspace

MAX_DEPENDENTS = 300
FEW_DEPENDENTS = 20
_SEARCHES_BEFORE_SPLITTING = 50
_Statement = tuple[int, str | None, list[str]]
"""An import's dots, the module after `from`, and its names."""
_DEFINED = re.compile(r"\n(?:class|def) (\w+)")
_NEVER_LOCAL = HOST_LIBRARIES | {"torch", "torchvision", "os", "sys", "math", "copy"}
# Starts with a literal, which makes scanning a whole project cheap.
_IMPORT = re.compile(r"import[ \t]*(\((?:[^)#]|#.*)*\)|(?:[^\n\\#;]|\\\n)*)")
_DEFINITION = re.compile(r"(?:class|def)[ \t]+(\w+)")
_FROM_LIST = re.compile(rf"from[ \t]+[\w.]+[ \t]+{_IMPORT.pattern}")
_ASSIGNED = re.compile(r"[\n;:][ \t]*+([\w, *]++(?=[=:])|[(\[].*=)")
_COMMENT = re.compile(r"#.*")
_BASES = re.compile(r"class\s+\w+\s*\(((?:[^)#]|#.*)*)\)")
_PACKAGE_PREFIX = re.compile(r"""["']([\w.]*\w)\.[{%"']""")
_WORD = re.compile(r"\w+")
_FROM = re.compile(r"\s*from[ \t]+(\.*)[ \t]*([\w.]*)[ \t]*$")


def _has_word(text: str, word: str) -> bool:
    return (
        word in text
        and re.search(rf"{re.escape(word)}\b(?<!\w{re.escape(word)})", text) is not None
    )


def _without(paths: Iterable[Path], known: set[Path]) -> Iterator[Path]:
    """Each new one once."""
    seen = set(known)
    for path in paths:
        if path not in seen:
            seen.add(path)
            yield path


class Imports:
    """The project's import graph. It is read from text, so no file is parsed for it."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._resolved: dict[tuple[str, str, int], Path | None] = {}
        self._imported: dict[Path, set[Path]] = {}
        self._words: dict[Path, frozenset[str]] = {}
        self._bases: dict[Path, frozenset[str]] = {}
        self._statements_in: dict[Path, list[_Statement]] = {}
        self._bound: dict[tuple[Path, bool], set[str]] = {}
        self._without: dict[tuple[str, bool], set[Path]] = {}
        self._crowded: set[Path] = set()
        self._starred: dict[Path, set[Path]] = {}
        self._candidates: dict[Path, list[Path]] = {}
        self._frameworks: dict[Path, bool] = {}
        self._searches: Counter[Path] = Counter()
        self._dependents: dict[Path, list[Path]] = {}

    def resolve(self, importer: Path, name: str, level: int = 0) -> Path | None:
        """The file or package folder that `name` means in `importer`, if the project has it."""
        if not level and name.partition(".")[0] in _NEVER_LOCAL:
            return None
        key = (os.path.dirname(importer), name, level)
        if key not in self._resolved:
            self._resolved[key] = self._search(*key)
        return self._resolved[key]

    def member(self, package: Path, name: str) -> Path | None:
        """A package's submodule."""
        folder = str(package).removesuffix(f"{os.sep}__init__.py")
        return self._modules.get(f"{folder}{os.sep}{name}")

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
            ring = set(islice(_without(users, found), FEW_DEPENDENTS + 1))
            if len(found) + len(ring) > FEW_DEPENDENTS:
                break
            found = found | ring
        return found

    def _importers_by_name(self, path: Path) -> Iterator[Path]:
        """Directly, or by taking one of its definitions from a package above it."""
        yield from self._importers(path)
        packages = {folder / "__init__.py" for folder in path.parents}
        for name in _DEFINED.findall(self._workspace.text(path)):
            users = self._by_imported_word.get(name, ())
            yield from (user for user in users if not packages.isdisjoint(self._gives(user, name)))

    def _gives(self, path: Path, name: str) -> Iterator[Path | None]:
        """The modules from which a file imports a name."""
        named = ((level, m) for level, m, names in self._statements(path) if name in names)
        return (self.resolve(path, module, level) for level, module in named if module is not None)

    def _importers(self, path: Path) -> Iterator[Path]:
        return (user for user in self._may_import(path) if path in self.imported_by(user))

    def is_framework(self, path: Path) -> bool:
        """Whether so many files import it that it is a library to them."""
        if path not in self._frameworks:
            is_large = len(self._workspace.paths()) > MAX_DEPENDENTS
            is_named = is_large and len(self._may_import(path)) > MAX_DEPENDENTS
            self._frameworks[path] = is_named and any(
                islice(self._importers(path), MAX_DEPENDENTS, None)
            )
        return self._frameworks[path]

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

    def words(self, path: Path) -> frozenset[str]:
        if path not in self._words:
            found = set(_WORD.findall(self._workspace.text(path)))
            self._words[path] = frozenset(map(sys.intern, found))
        return self._words[path]

    def has_word(self, path: Path, word: str) -> bool:
        """Splitting a text into words pays only once many have been looked for."""
        if path not in self._words:
            self._searches[path] += 1
            if self._searches[path] < _SEARCHES_BEFORE_SPLITTING:
                return _has_word(self._workspace.text(path), word)
        return word in self.words(path)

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

    def _bound_words(self, path: Path, to_code: bool) -> set[str]:
        if (path, to_code) not in self._bound:
            text = f"\n{self._workspace.text(path)}"
            places = _DEFINITION.findall(text) + _FROM_LIST.findall(text)
            if not to_code:
                places += _ASSIGNED.findall(text) + _IMPORT.findall(text)
            self._bound[path, to_code] = set(_WORD.findall(" ".join(places)))
        return self._bound[path, to_code]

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
        for level, module, names in self._statements(path):
            if module is None:
                found.update(self.resolve(path, name) for name in names)
            elif package := self.resolve(path, module, level):
                found.add(package)
                found.update(self.member(package, name) for name in names)
        return {file for file in found if file and str(file).endswith(".py")}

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

    def _starred_by(self, path: Path) -> set[Path]:
        if path not in self._starred:
            stars = ((m, level) for level, m, names in self._statements(path) if names == ["*"])
            found = (self.resolve(path, module or "", level) for module, level in stars)
            self._starred[path] = {file for file in found if file and file.suffix == ".py"}
        return self._starred[path]

    def _may_import(self, path: Path) -> list[Path]:
        """The files whose imports have its name. Resolving all of a large project's is slow."""
        if path not in self._candidates:
            is_package = path.name == "__init__.py"
            named = self._by_imported_word.get(path.parent.name if is_package else path.stem, [])
            relative = self._by_imported_word.get("", []) if is_package else []
            folder = os.path.join(path.parent, "")
            below = (file for file in relative if str(file).startswith(folder))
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
    def _by_imported_word(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path, words in self._imported_words.items():
            for word in words:
                index[word].append(path)
        return index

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
            index[os.path.basename(key)].append(key)
        return index

    def _search(self, folder: str, name: str, level: int) -> Path | None:
        parts = name.split(".") if name else []
        if level:
            for _ in range(level - 1):
                folder = os.path.dirname(folder)
            return self._modules.get(os.sep.join([folder, *parts]))
        candidates = self._by_last_part.get(parts[-1]) if parts else None
        if not candidates:
            return None
        in_package = os.path.join(folder, "__init__") in self._modules
        if in_package and parts[0] in sys.stdlib_module_names:
            return None
        for base in (Path(folder), *Path(folder).parents, self._workspace.root / "src"):
            if found := self._modules.get(os.path.join(base, *parts)):
                return found
        if parts[0] in sys.stdlib_module_names or parts[0] in TENSOR_LIBRARIES:
            return None
        # Scripts often extend sys.path. Follow that only when one file can be meant.
        matches = [key for key in candidates if key.endswith(os.sep.join(["", *parts]))]
        return self._modules[matches[0]] if len(matches) == 1 else None
