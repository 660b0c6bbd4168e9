"""Runs the user's files, reading patched ones from memory."""

from __future__ import annotations

import importlib.util
import linecache
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType


class Sources:
    def __init__(self, patched: dict[str, str]) -> None:
        self.patched = patched
        self.imported: list[str] = []
        """The real path of every source file that was loaded, in order."""

    def intercept_imports(self) -> None:
        real_get_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            # A patched file must neither read nor write the bytecode cache.
            if os.path.realpath(loader.path) in self.patched:
                return self._compile(loader.path)
            self.imported.append(os.path.realpath(loader.path))
            return real_get_code(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]

    def run_script(self, script: str, args: list[str]) -> None:
        """As `python script args` would."""
        path = os.path.abspath(script)
        sys.argv[:] = [script, *args]
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        module = sys.modules["__main__"] = ModuleType("__main__")
        module.__file__ = path
        exec(self._compile(path), vars(module))

    def prepare_module(self, file: str, args: list[str]) -> tuple[ModuleType, CodeType]:
        """The empty module and its code, named so that imports within its package work."""
        path = Path(os.path.abspath(file))
        root = path.parent
        while (root / "__init__.py").is_file() and root != root.parent:
            root = root.parent
        sys.argv[:] = [file, *args]
        sys.path[:0] = [str(root), os.getcwd()]
        sys.path.append(str(path.parent))
        package = ".".join(path.parent.relative_to(root).parts)
        name = package if path.stem == "__init__" else f"{package}.{path.stem}".lstrip(".")
        module = ModuleType(name)
        module.__file__, module.__package__ = str(path), package
        if not package:
            sys.modules.setdefault(name, module)  # Dataclasses and pickle look it up there.
        return module, self._compile(str(path))

    def _compile(self, path: str) -> CodeType:
        real_path = os.path.realpath(path)
        self.imported.append(real_path)
        if real_path not in self.patched:
            return compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
        source = self.patched[real_path].encode("latin-1")
        # Tracebacks and TorchScript read this cache. With no time stamp, the entry never expires.
        lines = [f"{line}\n" for line in importlib.util.decode_source(source).split("\n")]
        linecache.cache[path] = (len(source), None, lines, path)
        return compile(source, path, "exec", dont_inherit=True)
