"""Where the helper module goes, so that every edited file can import it, and how they do."""

import ast
from dataclasses import dataclass
from pathlib import Path

from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite

NAMES = ("multi_gpu", "multi_gpu_support", "multi_gpu_support_2")


def is_helper(program: Program, path: Path) -> bool:
    """Of any release, and also one that its owner has changed since."""
    is_the_first = path.stem in NAMES and "\ndef synced(" in program.workspace.text(path)
    return is_the_first or is_current(program, path)


def is_current(program: Program, path: Path) -> bool:
    return path.stem in NAMES and "\nHELPER_FORMAT = 2" in program.workspace.text(path)


def imports_helper(program: Program, script: File) -> bool:
    """During the fix loop the helper is not on disk yet, so its import leads nowhere."""
    for name in NAMES:
        if any(binding.alias for binding in script.bindings.get(name, ())):
            found = [p for p in program.workspace.paths() if p.stem == name]
            if not found or any(is_helper(program, path) for path in found):
                return True
    return False


def free_name(program: Program, edited: list[File]) -> str | None:
    def is_free(name: str) -> bool:
        paths = program.workspace.paths()
        is_taken = any(
            name in (p.stem, p.parent.name) and not is_current(program, p) for p in paths
        )
        stores = (use for file in edited for use in file.mentions(name) if not use.receiver)
        return not is_taken and not any(
            use.is_store or (use.function and name in _parameters(use.function)) for use in stores
        )

    return next(filter(is_free, NAMES), None)


def _parameters(function: ast.FunctionDef) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


@dataclass(frozen=True)
class Home:
    folder: Path
    package: str = ""
    """Empty where the folder is on `sys.path`."""

    def import_edits(self, program: Program, file: File, name: str, first_use: int) -> list[Edit]:
        if any(binding.alias for binding in file.bindings.get(name, ())):
            return []
        line = f"from {self.package} import {name}" if self.package else f"import {name}"
        if not self.package and self._may_be_in_a_package(program, file):
            line = f"if __package__:\n    from . import {name}\nelse:\n    import {name}"
        if self.package and _has_relative_imports(file) and file.path.is_relative_to(self.folder):
            dots = "." * len(file.path.relative_to(self.folder).parts)
            line = f"from {dots} import {name}"
        return _add_import(file, line, first_use)

    def _may_be_in_a_package(self, program: Program, file: File) -> bool:
        """After `python -m lab.train` or `import lab.train`, the folder is not on `sys.path`."""
        folder, imports = self.folder, program.imports
        is_the_top = folder == program.workspace.root and not _top_package(file.path)
        if file.path.parent != folder or is_the_top or not folder.name.isidentifier():
            return False
        siblings = (imports.resolve(file.path, name) for name in _absolute_imports(file))
        if any(sibling and folder in sibling.parents for sibling in siblings):
            return False
        users = imports.dependents(file.path)
        return not users or any(user.parent != folder for user in users)


def home_for(program: Program, script: File, edited: list[File]) -> Home | None:
    """None if no one place suits them all."""
    shared = [f.path for f in edited if f is not script or program.imports.dependents(f.path)]
    folder = script.path.parent
    own = _top_package(script.path)
    namespace = None if own else _namespace_package(program, script)
    if own and (_has_relative_imports(script) or own.name in _absolute_imports(script)):
        shared.append(script.path)
    elif namespace and all(path.is_relative_to(namespace) for path in shared):
        return Home(namespace, namespace.name)
    elif all(path.is_relative_to(folder) for path in shared):
        users = (user for path in shared for user in program.imports.dependents(path))
        starts = (user for user in users if not program.imports.dependents(user))
        if all(user.parent == folder for user in starts) or all(p.parent == folder for p in shared):
            return Home(folder)
    for name in _absolute_imports(script):  # It may be a package with no `__init__.py`.
        if shared and all(path.is_relative_to(folder / name) for path in shared):
            return Home(folder / name, name)
    packages = {_top_package(path) for path in shared}
    if len(packages) == 1 and (package := next(iter(packages))):
        return Home(package, package.name)
    roots = {(_top_package(path) or path).parent for path in shared}
    if len(roots) > 1 and all(path.is_relative_to(folder) for path in shared):
        roots = (
            {folder} if all(root.parent == folder or root == folder for root in roots) else roots
        )
    return Home(roots.pop()) if len(roots) == 1 else None


def _top_package(path: Path) -> Path | None:
    top = None
    for folder in path.parents:
        if not (folder / "__init__.py").is_file() or not folder.name.isidentifier():
            break
        top = folder
    return top


def _namespace_package(program: Program, script: File) -> Path | None:
    """A folder above a script that has no `__init__.py`, and is a package to its imports."""
    for name in _absolute_imports(script):
        folder = program.imports.resolve(script.path, name)
        if folder and folder in script.path.parents:
            return folder
    return script.path.parent if _has_relative_imports(script) else None


def _import_statements(file: File) -> list[ast.Import | ast.ImportFrom]:
    return [s for s in file.source.tree.body if isinstance(s, ast.Import | ast.ImportFrom)]


def _has_relative_imports(file: File) -> bool:
    return any(getattr(statement, "level", 0) for statement in _import_statements(file))


def _absolute_imports(file: File) -> list[str]:
    """The first part of each."""
    statements = (s for s in _import_statements(file) if not getattr(s, "level", 0))
    names = (getattr(s, "module", None) or s.names[0].name for s in statements)
    return [name.partition(".")[0] for name in names]


def _add_import(file: File, line: str, first_use: int) -> list[Edit]:
    """After the imports that come before the first use, and so after any change to `sys.path`."""
    source, body = file.source, file.source.tree.body
    last = body[0] if ast.get_docstring(source.tree, clean=False) is not None else None
    for statement in body:
        is_code = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        if is_code or source.span(statement)[1] > first_use:
            break
        if isinstance(statement, ast.Import | ast.ImportFrom):
            last = statement
    if last is not None:
        return rewrite.insert_after(source, last, [line])
    start = source.line_starts[syntax.first_line(body[0]) - 1]
    return [Edit(start, start, f"{line}\n")]
