"""Finds the faults that a wrap would leave, before it is offered as a safe fix.

One look at the wrapped program is not enough: a safe fix may mend only a part of its fault, or
uncover another. The engine's loop would see that too late, as it does not take the wrap back.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from dpfix.analysis.domain.values import Module
from dpfix.analysis.program import Program
from dpfix.analysis.queries.training.trained_models import TrainedModel
from dpfix.analysis.queries.wrappers.wrapping import contents
from dpfix.source.edits import Edit
from dpfix.source.files import SourceFile
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.target import Target

_PASSES = 6
_Found = list[tuple[SourceFile, Diagnostic]]
_Edits = dict[Path, list[Edit]]


@dataclass(frozen=True, slots=True)
class Trial:
    left: _Found
    """The faults of the wrapped model that have no safe fix."""
    edited: set[Path]
    """The files that the fixes which follow the wrap may change."""


def try_wrap(target: Target, trained: TrainedModel, wrap: Fix) -> Trial:
    """Apply a wrap in memory, and then safe fixes until none is left. Raises `SourceError`."""
    program, scopes = target.program, _scopes(target.program, trained)
    # The model's results may reach any file that its runs enter.
    runs = {call.run for call in trained.calls}
    frames = (frame for run in runs for frame in (run.start, *run.frames.values()) if frame)
    paths = sorted({frame.file.path for frame in frames} | {path for path, _ in scopes})
    before = {_identity(*found) for found in _findings(target, program, paths)}
    edits, edited = _edits_of(target.source, wrap), set[Path]()
    found: _Found = []
    for _ in range(_PASSES):
        program = _patched(program, edits)
        found = [
            (source, diagnostic)
            for source, diagnostic in _findings(target, program, paths)
            if _identity(source, diagnostic) not in before
            or (source.path, diagnostic.scope.partition(".")[0]) in scopes
        ]
        edited.update(path for s, d in found if d.fix for path in _edits_of(s, d.fix))
        if not (edits := _safe_edits(found)):
            break
    left = [fault for fault in found if target.rules[fault[1].code].severity != "portability"]
    return Trial(left, edited)


def _identity(source: SourceFile, diagnostic: Diagnostic) -> tuple[object, ...]:
    return source.path, diagnostic.code, diagnostic.scope, diagnostic.message


def _scopes(program: Program, trained: TrainedModel) -> set[tuple[Path, str]]:
    """Find the classes and functions that replicas run, whose old faults now matter too."""
    parts = (part for call in trained.calls for part in contents(program, call.model))
    own = {part.cls for part in parts if type(part) is Module and part.cls}
    classes = {base for cls in own for base in program.lineage(cls).classes}
    paths = filter(None, map(program.forward, classes))
    functions = (function for path in paths for function in path.facts.entered)
    return {(cls.file.path, cls.name) for cls in classes} | {
        (function.file.path, function.qualified_name.partition(".")[0]) for function in functions
    }


def _findings(target: Target, program: Program, paths: list[Path]) -> _Found:
    options = replace(target.options, to=None, assume_wrapped=False)
    rules = [rule for rule in target.rules.values() if rule.severity != "note"]
    files = filter(None, map(program.file, paths))
    targets = (Target(program, file.source, options, target.rules) for file in files)
    return [
        (one.source, replace(found, fix=None) if rule.code in options.turned_off else found)
        for one in targets
        for rule in rules
        for found in rule.check(one)
    ]


def _edits_of(source: SourceFile, fix: Fix) -> _Edits:
    edits = {source.path: list(fix.edits)}
    for other in fix.elsewhere:
        edits.setdefault(other.source.path, []).extend(other.edits)
    return edits


def _safe_edits(found: _Found) -> _Edits:
    """Collect the safe fixes' edits. One that touches an earlier one waits for the next pass."""
    taken: _Edits = {}
    for source, diagnostic in found:
        if diagnostic.fix and diagnostic.fix.safety == "safe":
            edits = _edits_of(source, diagnostic.fix)
            if not any(
                new.start <= old.end and old.start <= new.end
                for path, own in edits.items()
                for new in own
                for old in taken.get(path, ())
            ):
                for path, own in edits.items():
                    taken.setdefault(path, []).extend(own)
    return taken


def _patched(program: Program, edits: _Edits) -> Program:
    patched = program
    for path, own in edits.items():
        if file := program.file(path):
            document = file.source.document
            edited = document.edited(document.stored_edits(own))
            patched = patched.with_source(SourceFile(path, edited))
    return patched
