"""Which of a project's files an import names."""

import os
import sys
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from dpfix.analysis.project.packages import HOST_LIBRARIES, TENSOR_LIBRARIES
from dpfix.analysis.project.workspace import Workspace

_INITIALISER = f"{os.sep}__init__.py"
_NEVER_LOCAL = HOST_LIBRARIES | {"torch", "torchvision", "os", "sys", "math", "copy"}


class Modules:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._resolved: dict[tuple[str, str, int], Path | None] = {}

    def resolve(self, importer: Path, name: str, level: int = 0) -> Path | None:
        """Find the project's file or package folder that `name` means in `importer`."""
        if not level and name.partition(".")[0] in _NEVER_LOCAL:
            return None
        key = (os.path.dirname(importer), name, level)
        if key not in self._resolved:
            self._resolved[key] = self._search(*key)
        return self._resolved[key]

    def member(self, package: Path, name: str) -> Path | None:
        """Find a package's submodule."""
        folder = str(package).removesuffix(_INITIALISER)
        return self._modules.get(f"{folder}{os.sep}{name}")

    @cached_property
    def _modules(self) -> dict[str, Path]:
        """Importable things by their path without a suffix; a folder is a namespace package."""
        files = {
            name: path for path in self._workspace.paths() if (name := str(path))[-3:] == ".py"
        }
        modules: dict[str, Path] = {}
        above = str(self._workspace.root.parent)
        for folder in set(map(os.path.dirname, files)):
            while folder != above and folder not in modules:
                modules[folder] = Path(folder)
                folder = os.path.dirname(folder)
        modules.update((name[:-3], path) for name, path in files.items())
        packages = (name for name in files if name.endswith(_INITIALISER))
        modules.update((os.path.dirname(name), files[name]) for name in packages)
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
        tail = os.sep.join(["", *parts])
        matches = [key for key in candidates if key.endswith(tail)]
        # The nearest folder above the importer wins, and then the project's `src`.
        above = [
            key for key in matches if (folder + os.sep).startswith(key[: len(key) - len(tail) + 1])
        ]
        if above:
            return self._modules[max(above, key=len)]
        if found := self._modules.get(os.path.join(self._workspace.root, "src", *parts)):
            return found
        if parts[0] in sys.stdlib_module_names or parts[0] in TENSOR_LIBRARIES:
            return None
        # Scripts often extend sys.path. Follow that only when one file can be meant.
        return self._modules[matches[0]] if len(matches) == 1 else None
