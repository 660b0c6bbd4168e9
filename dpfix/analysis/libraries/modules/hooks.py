"""Hooks, which anything that may be a module can register."""

from dpfix.analysis.domain.events import Arguments, Happening
from dpfix.analysis.domain.values import Object, Routine
from dpfix.analysis.interpreter.frame import Frame


def note_hook(frame: Frame, method: str, arguments: Arguments) -> None:
    if method.startswith("register_forward"):
        for _, hook in arguments.all()[:1]:
            if type(hook) is Object:
                call = frame.run.program.lineage(hook.cls).method("__call__")
                hook = Routine(call, hook) if call else hook
            if type(hook) is Routine:
                frame.note(Happening.HOOK, arguments.node, hook)
