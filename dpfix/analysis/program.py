"""The entry point of the analysis."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from dpfix.analysis import parameters, reach, runs, settings, torch_api
from dpfix.analysis.facts import Facts
from dpfix.analysis.frame import Frame, Run
from dpfix.analysis.imports import Imports
from dpfix.analysis.runs import Blueprint, Summary
from dpfix.analysis.scopes import Class, File, Function, Lineage
from dpfix.analysis.semantics.names import global_value
from dpfix.analysis.syntax import Mention
from dpfix.analysis.values import (
    Attribute,
    External,
    Lazy,
    Module,
    Routine,
    Type,
    Value,
    forced_leaves,
    options,
)
from dpfix.analysis.workspace import Workspace
from dpfix.source.files import SourceFile
from dpfix.source.lexing import compact

T = TypeVar("T")

_GPU_DEFAULT = re.compile(
    r"set_default_(?:tensor_type\(\s*['\"]?torch\.cuda|device\(\s*(?!['\"]cpu))"
)


class Program:
    """A project, analysed on demand. Results are cached, so keep one for many targets."""

    def __init__(self, workspace: Workspace, imports: Imports | None = None) -> None:
        self.workspace = workspace
        self.imports = imports or Imports(workspace)
        self._replaced: dict[Path, SourceFile] = {}
        self._settled: set[tuple[Path, str]] = set()
        self._files: dict[Path, File | None] = {}
        self._lineages: dict[Class, Lineage] = {}
        self._blueprints: dict[Class, Blueprint] = {}
        self._summaries: dict[Class, Summary | None] = {}
        self._setups: dict[tuple[Function | File, bool], Facts] = {}
        self._answers: dict[Hashable, Any] = {}

    def with_source(self, source: SourceFile, *, after_fixes: bool = False) -> Program:
        """The same project with one file replaced.

        `after_fixes` says that dpfix's own edits are the only change. They cannot bring a fault
        to a forward path that had nothing of interest, so those are not run again.
        """
        program = Program(self.workspace, self.imports)
        program._replaced = {**self._replaced, source.path: source}
        if after_fixes and (file := self._files.get(source.path)):
            program._settled = _uneventful(self.forward_paths(file))
        return program

    def remember(self, key: Hashable, compute: Callable[[], T], meanwhile: T | None = None) -> T:
        """Computes an answer once. A question that leads back to itself gets `meanwhile`."""
        if key not in self._answers:
            self._answers[key] = meanwhile
            try:
                self._answers[key] = compute()
            except BaseException:
                del self._answers[key]
                raise
        answer: T = self._answers[key]
        return answer

    # Files.

    def file(self, path: Path) -> File | None:
        if path not in self._files:
            source = self._replaced.get(path) or (
                self.workspace.load(path) if path.suffix else None
            )
            self._files[path] = File(source) if source else None
        return self._files[path]

    def file_of(self, source: SourceFile) -> File:
        file = self._files.get(source.path)
        if file is None or file.source is not source:
            file = self._files[source.path] = File(source)
        return file

    def text(self, path: Path) -> str:
        source = self._replaced.get(path)
        return source.text if source else self.workspace.text(path)

    def related(self, file: File, word: str) -> Iterator[File]:
        """The file and those that depend on it, as far as they contain `word`."""
        if word in file.source.text:
            yield file
        for path in self.imports.dependents(file.path):
            if word in self.imports.words(path) and (other := self.file(path)):
                yield other

    def mentions(self, file: File, name: str) -> list[tuple[File, Mention]]:
        return list(self.each_mention(file, name))

    def each_mention(self, file: File, name: str) -> Iterator[tuple[File, Mention]]:
        return ((other, m) for other in self.related(file, name) for m in other.mentions(name))

    def shows(self, file: File, pattern: re.Pattern[str]) -> bool:
        """Whether the file, or one that depends on it, matches."""

        def search() -> bool:
            return any(self._matches(path, pattern) for path in self._users(file))

        return self.remember((file, pattern), search)

    def shows_nearby(self, file: File, pattern: re.Pattern[str]) -> bool:
        """Like `shows`, but also in the helpers that those files import."""

        def search() -> bool:
            return any(self._matches(path, pattern) for path in self._nearby(file))

        return self.remember(("near", file, pattern), search)

    def mentions_nearby(self, file: File, name: str) -> list[tuple[File, Mention]]:
        """Like `mentions`, but also in helpers, which get a model without importing its class."""
        paths = (p for p in self._nearby(file) if p == file.path or name in self.imports.words(p))
        files = (file if path == file.path else self.file(path) for path in paths)
        return [(other, m) for other in files if other for m in other.mentions(name)]

    def _users(self, file: File) -> list[Path]:
        return [file.path, *self.imports.dependents(file.path)]

    def _nearby(self, file: File) -> list[Path]:
        def find() -> list[Path]:
            users = self._users(file)
            helpers = {path for user in users for path in self.imports.imported_by(user)}
            return users + sorted(helpers.difference(users))

        return self.remember(("near", file), find)

    def _matches(self, path: Path, pattern: re.Pattern[str]) -> bool:
        def search() -> bool:
            code = self.remember(("compact", path), lambda: compact(self._code(path)))
            return bool(pattern.search(code))

        return self.remember((path, pattern), search)

    def _code(self, path: Path) -> str:
        file = self._files.get(path)
        return file.source.text if file else self.text(path)

    def defaults_to_gpu(self, file: File) -> bool:
        def search() -> bool:
            # Nearly every file asks, and nearly none has the word.
            has_word = any("set_default_" in self._code(path) for path in self._users(file))
            return has_word and self.shows(file, _GPU_DEFAULT)

        return self.remember(("defaults", file), search)

    # Classes.

    def lineage(self, cls: Class) -> Lineage:
        if cls not in self._lineages:
            self._lineages[cls] = Lineage((cls,), (), False)
            self._lineages[cls] = self._resolve_bases(cls)
        return self._lineages[cls]

    def _resolve_bases(self, cls: Class) -> Lineage:
        classes = [cls]
        external: list[str] = []
        frame = Frame(Run(self, in_replica=False), cls.file, cls.outer)
        for base in cls.node.bases:
            base = base.value if isinstance(base, ast.Subscript) else base
            if isinstance(base, ast.Name) and len(cls.file.bindings.get(base.id, ())) > 1:
                value = global_value(frame.run, cls.file, base.id, before=cls.node.lineno)
            else:
                value = frame.eval(base)
            for option in options(value)[:1]:
                if type(option) is Type:
                    parent = self.lineage(option.cls)
                    classes = [c for c in classes if c is cls or c not in parent.classes]
                    classes += [c for c in parent.classes if c is not cls]
                    external += parent.external
                elif type(option) is External:
                    external.append(option.name)
        is_module = any(
            n.startswith("torch.nn.") or torch_api.MODULE_BASES.search(n) for n in external
        )
        if not is_module and any(_is_unread_library(name) for name in external):
            # A base that cannot be read is a module if the class is written like one.
            is_module = "forward" in cls.methods and bool(
                re.search(r"= (?:torch\.)?nn\.[A-Z]", cls.text)
            )
        return Lineage(
            tuple(classes), tuple(external), is_module and "torch.nn.Parameter" not in external
        )

    def entry(self, cls: Class) -> Function | None:
        """The method that calling an instance runs."""
        lineage = self.lineage(cls)
        method = lineage.method("forward") or lineage.method("__call__")
        if method is None and lineage.is_module and "self.forward =" in cls.text:
            bound = self.attributes(cls).get("forward")
            routines = (v for v in options(bound.value) if type(v) is Routine) if bound else ()
            return next((routine.function for routine in routines), None)
        return method

    def has_state(self, module: Module) -> bool:
        """Whether a module has, or may have, parameters or buffers."""
        if module.cls:
            cls = module.cls
            return self.remember(("state", cls), lambda: self._class_has_state(cls), True)
        if module.children is not None and module.children.members:
            members = (m for v in module.children.members for m in options(v))
            return any(type(m) is not Module or self.has_state(m) for m in members)
        return module.has_state

    def _class_has_state(self, cls: Class) -> bool:
        module = self.blueprint(cls).module
        if any(
            name != "torch.nn.Module"
            for name in self.lineage(cls).external
            if "builtins" not in name
        ):
            return not torch_api.LOSS_LAYERS.search(module.layer)
        for attribute in (module.attributes or {}).values():
            value = attribute.value
            supplied = type(value) is Lazy and f"self.{attribute.name}(" in cls.text
            modules = () if type(value) is Lazy else forced_leaves(value)
            if (
                attribute.registered
                or supplied
                or any(type(m) is Module and self.has_state(m) for m in modules)
            ):
                return True
        return False

    # Runs.

    def blueprint(self, cls: Class) -> Blueprint:
        if cls not in self._blueprints:
            self._blueprints[cls], run = runs.start_blueprint(self, cls)
            runs.fill_blueprint(run, cls)
        return self._blueprints[cls]

    def attributes(self, cls: Class) -> dict[str, Attribute]:
        """What a module's constructor assigns, by name."""
        return self.blueprint(cls).module.attributes or {}

    def forward(self, cls: Class) -> Summary | None:
        if cls not in self._summaries:
            self._summaries[cls] = None
            entry = self.entry(cls)
            if entry and self.lineage(cls).is_module and entry.is_method:
                self._summaries[cls] = runs.run_forward(self, cls, entry)
        return self._summaries[cls]

    def setup(self, start: Function | File, *, is_script: bool = False) -> Facts:
        """What a function, or a file's top level, does outside any replica."""
        if isinstance(start, Function) and start.owner and self.lineage(start.owner).is_module:
            facts = self.blueprint(start.owner).facts
            if start in facts.entered or start.name == "__init__":
                return facts
        if (start, is_script) not in self._setups:
            run = Run(self, in_replica=False, is_script=is_script)
            self._setups[start, is_script] = run.facts
            runs.run_setup(run, start)
        return self._setups[start, is_script]

    def forward_paths(self, file: File, *, even_uneventful: bool = False) -> list[Summary]:
        """The forward paths that can pass through a file: its own, and those of its users."""

        def find() -> list[Summary]:
            classes = dict.fromkeys([*file.classes, *reach.outside_classes(self, file)])
            wanted = (
                cls for cls in classes if even_uneventful or _identity(cls) not in self._settled
            )
            paths = [summary for cls in wanted if (summary := self.forward(cls))]
            return paths + reach.visiting_children(self, file, paths)

        return self.remember(("paths", file, even_uneventful), find)

    # Values from elsewhere.

    def calls_to(self, function: Function) -> list[dict[str, Value]]:
        find = partial(parameters.calls_to, self, function)
        # A caller that is still running may itself need an argument. It gets the calls so far.
        calls: list[dict[str, Value]] | None = self.remember(("calls", function), find)
        return find() if calls is None else calls

    def setting(self, file: File, name: str) -> Value:
        value = Lazy(name, lambda: settings.setting(self, file, name))
        return self.remember(("setting", file, name), lambda: value)

    def assigned_globally(self, file: File, name: str) -> Value:
        return settings.assigned_globally(self, file, name)


def _is_unread_library(name: str) -> bool:
    library = name.partition(".")[0]
    return library not in ("builtins", "abc", "typing", "torch") and not name.endswith("Function")


def _identity(cls: Class) -> tuple[Path, str]:
    return cls.file.path, cls.name


def _uneventful(paths: list[Summary]) -> set[tuple[Path, str]]:
    """The classes that have no suspect, and share no stray with a class that has."""

    def strays(path: Summary) -> Iterator[object]:
        return (
            origin.attribute.name if origin.attribute else origin.site.node
            for origin in path.facts.origins
        )

    shared = {stray for path in paths if path.facts.has_suspects for stray in strays(path)}
    eventful = [
        path for path in paths if path.facts.has_suspects or not shared.isdisjoint(strays(path))
    ]
    return {_identity(path.cls) for path in paths} - {_identity(path.cls) for path in eventful}
