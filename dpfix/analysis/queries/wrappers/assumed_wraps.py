"""What a script that wraps nothing would do if its models were wrapped."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from dpfix.analysis.domain.events import Arguments, Happening
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import Choice, Module, Place, Site, Value, Wrapper, wrappers_in
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries.modules.subclasses import construct_subclass
from dpfix.analysis.program import Program
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.runs.setup_run import SetupRun
from dpfix.analysis.runs.starts import run_setup


@dataclass(slots=True, eq=False)
class _AssumingRun(SetupRun):
    moves: dict[ast.AST, Site] = field(default_factory=dict)
    """For each call that builds a model, where the script moves it. A wrap would go there."""

    def construct(self, frame: Frame, cls: Class, arguments: Arguments) -> Value | None:
        model = construct_subclass(frame, cls, arguments)
        if type(model) is not Module or arguments.node not in self.moves:
            return model
        self.has_choices = True
        # It is bare until somebody wraps it, so a fix has to serve both.
        return Choice((model, Wrapper(self.moves[arguments.node], model)))


def scripts_as_if_wrapped(program: Program, file: File) -> list[Facts]:
    def find() -> Iterator[Facts]:
        trains = (file.enclosing(use.parents) or file for use in file.mentions("backward"))
        covered: set[Function | File] = set()
        for start in dict.fromkeys([file, *trains] if file.mentions("backward") else []):
            if start not in covered and (moves := _models(program, start)):
                run = _AssumingRun(program, is_script=True, moves=moves)
                run_setup(run, start)
                _forget_what_precedes_the_wrap(run.facts)
                covered.update(run.facts.entered)
                yield run.facts

    return program.remember(("as if wrapped", file), lambda: list(find()), [])


def _models(program: Program, start: Function | File) -> dict[ast.AST, Site]:
    """Those of the project's modules with weights that a run builds, moves to a GPU and calls."""
    facts = program.setup(start, is_script=True)
    return {
        model.site.node: model.placed[0][0]
        for _, model in facts.receivers(Module, Happening.MODULE_CALL)
        if model.cls and model.site and model.made_by and model.made_by.facts is facts
        if model.placed and model.placed[0][1].place is not Place.CPU
        if not (model.registered or model.escaped) and program.has_state(model)
    }


def _forget_what_precedes_the_wrap(facts: Facts) -> None:
    for name in (Happening.WRAPPER_READ, Happening.WRAPPER_WRITE):
        facts.events[name] = [
            event
            for event in facts.of(name)
            if all(event.site.order > w.site.order for w in wrappers_in(event.receiver))
        ]
