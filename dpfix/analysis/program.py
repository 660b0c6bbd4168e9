"""The entry point of the analysis: a project, and its runs, each made once and on demand."""

from __future__ import annotations

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Iterator, Set
from functools import partial
from pathlib import Path

from dpfix.analysis import interpreter, libraries
from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.facts import Blueprint, Facts, Summary
from dpfix.analysis.domain.values import Module, Routine, options
from dpfix.analysis.interpreter.frame import Analysis, Frame
from dpfix.analysis.libraries.modules.rnn import PACK, UNPACK_SEQUENCE
from dpfix.analysis.project.imports import Imports
from dpfix.analysis.project.scopes import Class, File, Function, Lineage
from dpfix.analysis.project.workspace import Workspace
from dpfix.analysis.runs.classes import class_has_state, entry_as_seen, resolve_bases
from dpfix.analysis.runs.quick_run import QuickRun
from dpfix.analysis.runs.rank_run import RankRun
from dpfix.analysis.runs.reach import outside_classes, visiting_children
from dpfix.analysis.runs.setup_run import SetupRun
from dpfix.analysis.runs.starts import (
    fill_blueprint,
    run_forward,
    run_setup,
    start_blueprint,
)
from dpfix.source.files import SourceFile

# Importing these registers the meanings that they define.
for _package in (interpreter, libraries):
    for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)


class Program(Analysis):
    """A project and its runs. Results are cached, so keep one for many targets."""

    def __init__(self, workspace: Workspace, imports: Imports | None = None) -> None:
        super().__init__(workspace, imports)
        self._settled: set[tuple[Path, str]] = set()
        self.eventful_functions: dict[Path, set[str]] = defaultdict(set)
        """By file and qualified name: those outside forward in whose runs a stray met something."""
        self._eventful_before: set[str] | None = None
        self._lineages: dict[Class, Lineage] = {}
        self._blueprints: dict[Class, Blueprint] = {}
        self._summaries: dict[Class, Summary | None] = {}
        self._setups: dict[tuple[Function | File, type[SetupRun], bool], Facts] = {}

    def with_source(self, source: SourceFile, reported: Set[str] | None = None) -> Program:
        """Return the same project with one file replaced.

        Pass `reported`, the functions that had findings, if dpfix's own edits are the only change.
        They cannot bring a fault to a forward path that had nothing of interest, so those are not
        run again.
        """
        program = Program(self.workspace, self.imports)
        program._replaced = {**self._replaced, source.path: source}
        if reported is not None and (file := self._files.get(source.path)):
            program._settled = _uneventful(self.forward_paths(file), reported)
            program._eventful_before = self.eventful_functions.get(source.path, set())
        return program

    def is_settled(self, function: Function | None = None) -> bool:
        earlier = self._eventful_before
        if earlier is None:
            return False
        return function.qualified_name not in earlier if function else not earlier

    def top_level(self, file: File) -> Frame:
        return Frame(SetupRun(self), file)

    def lineage(self, cls: Class) -> Lineage:
        if cls not in self._lineages:
            self._lineages[cls] = Lineage((cls,), (), False)
            self._lineages[cls] = resolve_bases(self, cls)
        return self._lineages[cls]

    def entry(self, cls: Class) -> Function | None:
        lineage = self.lineage(cls)
        method = lineage.method("forward") or lineage.method("__call__")
        if self.workspace.observed.forwards:
            method = entry_as_seen(self, cls, method)
        if (
            method is None
            and lineage.is_module
            and any(m.is_store for m in cls.mentions("forward"))
        ):
            bound = self.attributes(cls).get("forward")
            routines = (v for v in options(bound.value) if type(v) is Routine) if bound else ()
            return next((routine.function for routine in routines), None)
        return method

    def has_state(self, module: Module) -> bool:
        if module.cls:
            return self.remember(
                ("state", module.cls), partial(class_has_state, self, module.cls), True
            )
        if module.children is not None and module.children.members:
            members = (m for v in module.children.members for m in options(v))
            return any(type(m) is not Module or self.has_state(m) for m in members)
        return module.has_state

    def blueprint(self, cls: Class) -> Blueprint:
        if cls not in self._blueprints:
            self._blueprints[cls], run = start_blueprint(self, cls)
            fill_blueprint(run, cls)
        return self._blueprints[cls]

    def forward(self, cls: Class) -> Summary | None:
        if cls not in self._summaries:
            self._summaries[cls] = None
            entry = self.entry(cls)
            if entry and self.lineage(cls).is_module and entry.is_method:
                self._summaries[cls] = run_forward(self, cls, entry)
        return self._summaries[cls]

    def setup(self, start: Function | File, *, is_script: bool = False) -> Facts:
        return self._run_once(start, SetupRun, is_script)

    def quick_setup(self, start: Function | File) -> Facts:
        return self._run_once(start, QuickRun, False)

    def rank_setup(self, start: Function | File) -> Facts:
        """Run as `setup` does, but as one process of a DistributedDataParallel job."""
        return self._run_once(start, RankRun, True)

    def _run_once(self, start: Function | File, kind: type[SetupRun], is_script: bool) -> Facts:
        if isinstance(start, Function) and start.owner and self.lineage(start.owner).is_module:
            facts = self.blueprint(start.owner).facts
            if start in facts.entered or start.name == "__init__":
                return facts
        if (start, kind, is_script) not in self._setups:
            run = kind(self, is_script=is_script)
            self._setups[start, kind, is_script] = run.facts
            run_setup(run, start)
        return self._setups[start, kind, is_script]

    def forward_paths(self, file: File, *, even_uneventful: bool = False) -> list[Summary]:
        def find() -> list[Summary]:
            classes = dict.fromkeys([*file.classes, *outside_classes(self, file)])
            wanted = (cls for cls in classes if not settled or _identity(cls) not in settled)
            paths = [summary for cls in wanted if (summary := self.forward(cls))]
            return paths + visiting_children(self, file, paths)

        settled = () if even_uneventful else self._settled
        return self.remember(("paths", file, bool(settled)), find)


def _identity(cls: Class) -> tuple[Path, str]:
    return cls.file.path, cls.name


def _has_suspects(path: Summary) -> bool:
    """Tell whether a forward path does anything that a rule might report, wrapped or not."""
    facts = path.facts
    events = (Happening.FIRST_PARAMETER, Happening.HOST_USE, Happening.LIMIT, PACK, UNPACK_SEQUENCE)
    return (
        bool(facts.moves or facts.stale_uses)
        or facts.has(*events)
        or any(origin.meetings for origin in facts.origins)
    )


def _uneventful(paths: list[Summary], reported: Set[str]) -> set[tuple[Path, str]]:
    """Return the classes with no suspect, no finding, and no stray of a class that has one."""

    def strays(path: Summary) -> Iterator[object]:
        return (
            origin.attribute.name if origin.attribute else origin.site.node
            for origin in path.facts.origins
        )

    shared = {stray for path in paths if _has_suspects(path) for stray in strays(path)}
    eventful = [
        path for path in paths if _has_suspects(path) or not shared.isdisjoint(strays(path))
    ]
    eventful += (p for p in paths if any(f.qualified_name in reported for f in p.facts.entered))
    return {_identity(path.cls) for path in paths} - {_identity(path.cls) for path in eventful}
