"""Runs the user's files, reading patched ones from memory."""

from __future__ import annotations

import importlib.util
import linecache
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from dpfix.verify.child.inspection.inspector import Inspector
from dpfix.verify.child.startup import SetupError
from dpfix.verify.isolation.tree import real_name, resolved_name, seen_name
from dpfix.verify.protocol import Job
from dpfix.verify.virtual.placement import is_user_file


class Sources:
    def __init__(self, patched: dict[str, bytes], inspector: Inspector | None = None) -> None:
        self.patched = patched
        self.inspector = inspector
        self.imported: list[str] = []
        """The real path of every source file that was loaded, in order."""

    def intercept_imports(self) -> None:
        real_get_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            # A patched file must neither read nor write the bytecode cache.
            real_path = resolved_name(loader.path)
            is_copied = real_name(loader.path) != loader.path and "-packages" not in real_path
            is_inspected = self.inspector and self.inspector.covers(real_path)
            if real_path in self.patched or is_copied or is_inspected:
                return self._compile(loader.path)
            self.imported.append(real_path)
            return real_get_code(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]
        missing = {path for path in self.patched if not os.path.exists(path)}
        if missing:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _MissingFiles(missing))

    def intercept_main(self) -> None:
        """Patch the script in a spawned worker, which runs it again by its path."""

        def get_code(*arguments: str) -> object:
            code = self._compile(arguments[-1])
            return (code, arguments[-1]) if len(arguments) == 2 else code  # Before Python 3.12.

        vars(runpy).update(_get_code_from_file=get_code)

    def run(self, job: Job) -> None:
        if job.as_module:
            self._run_module(job.script, job.args)
        else:
            self._run_script(job.script, job.args)

    def _run_module(self, name: str, args: list[str]) -> None:
        """Do what `python -m name args` does."""
        sys.argv[:] = ["-m", *args]
        sys.path.insert(0, os.getcwd())
        try:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        except ImportError as error:
            files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
            if any(map(is_user_file, files)):
                raise
            raise SetupError(f"-m {name}: {error}") from None

    def _run_script(self, script: str, args: list[str]) -> None:
        """Do what `python script args` does."""
        path = seen_name(os.path.abspath(script))
        sys.argv[:] = [script, *args]
        sys.path.insert(0, seen_name(os.path.dirname(os.path.realpath(script))))
        module = sys.modules["__main__"] = ModuleType("__main__")
        module.__file__ = path
        exec(self._compile(path), vars(module))

    def prepare_module(self, file: str, args: list[str]) -> tuple[ModuleType, CodeType]:
        """Return an empty module and its code, named so that imports within its package work."""
        path = Path(seen_name(os.path.abspath(file)))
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
        """Compile a file under the user's own name for it, even if it is read from a copy."""
        real_path, name = resolved_name(path), real_name(path)
        self.imported.append(real_path)
        if real_path in self.patched:
            source = self.patched[real_path]
            # Tracebacks and TorchScript read this cache. With no time stamp, it never expires.
            lines = [f"{line}\n" for line in importlib.util.decode_source(source).split("\n")]
            linecache.cache[path] = linecache.cache[name] = (len(source), None, lines, name)
        else:
            source = Path(path).read_bytes()
        if self.inspector and self.inspector.covers(real_path):
            return self.inspector.compile(source, name, real_path)
        return compile(source, name, "exec", dont_inherit=True)


class _MissingFiles:
    """Finds the modules of an earlier revision that have since been moved or deleted."""

    def __init__(self, paths: set[str]) -> None:
        self.paths = paths

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        for folder in sys.path if path is None else path:
            stem = os.path.join(resolved_name(folder), name.rpartition(".")[2])
            for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if file in self.paths:
                    return importlib.util.spec_from_file_location(name, seen_name(file))
            if PathFinder.find_spec(name, [folder]):
                return None
            if any(file.startswith(stem + os.sep) for file in self.paths):
                package = ModuleSpec(name, None, is_package=True)
                package.submodule_search_locations = [seen_name(stem)]
                return package
        return None
