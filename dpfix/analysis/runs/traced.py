"""Runs of a training script that keep their frames, to be asked about afterwards."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.values import UNKNOWN, Site, Value
from dpfix.analysis.interpreter.frame import Analysis, Frame
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File, Function
from dpfix.analysis.runs.setup_run import SetupRun
from dpfix.analysis.runs.starts import run_setup


@dataclass(slots=True, eq=False)
class TracedRun(SetupRun):
    frames: dict[Site, Frame] = field(default_factory=dict)
    """By the call that opened each."""
    unread: list[Event] = field(default_factory=list)
    """The calls to values that cannot be read."""
    start: Frame | None = None

    def enter(
        self, frame: Frame, callee: Frame, arguments: Arguments, run: Callable[[], Value]
    ) -> Value:
        if callee.caller:
            self.frames[callee.caller] = callee
        return SetupRun.enter(self, frame, callee, arguments, run)

    def call_unknown(self, frame: Frame, arguments: Arguments) -> Value:
        self.unread.append(Event("", frame.site(arguments.node), arguments=arguments))
        return SetupRun.call_unknown(self, frame, arguments)

    def value_at(self, site: Site, node: ast.expr) -> Value:
        """Return what a name or an attribute holds at the end of the call that a site is in."""
        frame = self.frames.get(site.caller) if site.caller else self.start
        return frame.eval(node) if frame and syntax.is_pure(node) else UNKNOWN

    def calls_named(self, *names: str) -> Iterator[Site]:
        """Yield the calls by these names in the code that ran, whatever their receivers are."""
        for frame in filter(None, (self.start, *self.frames.values())):
            within = frame.function.node if frame.function else None
            for use in (use for name in names for use in frame.file.mentions(name, within)):
                if use.call and frame.file.enclosing(use.parents) is frame.function:
                    yield Site(frame.file, use.call, frame.function, (), frame.caller)


def traced_runs(program: Analysis, script: File) -> list[TracedRun]:
    """Run a script's top level, and if that trains nothing, the functions a library may call."""

    def find() -> list[TracedRun]:
        runs = [_run(program, script)]
        if not any(runs[0].calls_named("backward")):
            for function in _entry_points(program, script):
                if not any(function in run.facts.entered for run in runs):
                    runs.append(_run(program, function))
        return runs

    return program.remember(("traced", script), find, [])


def _entry_points(program: Analysis, script: File) -> Iterator[Function]:
    """Yield the functions that no file calls, such as the `main` in `fire.Fire(main)`."""
    for node in reversed(script.definitions):
        if isinstance(node, ast.FunctionDef) and not any(program.calls(script, node.name)):
            function = script.function_at(node, None, None)
            is_imported = bool(program.imports.dependents(script.path))
            if script.mentions(node.name) or (function.calls("backward") and not is_imported):
                yield function


def _run(program: Analysis, start: Function | File) -> TracedRun:
    run = TracedRun(program, is_script=True)
    run_setup(run, start)
    run.start = (
        run.top if isinstance(start, File) else Frame(run, start.file, start, run.facts.names)
    )
    return run
