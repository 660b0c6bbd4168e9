"""Whether a project copies or pickles whole models, which takes their plain attributes along."""

from dpfix.analysis import hints
from dpfix.analysis.domain.values import UNKNOWN, Module, Wrapper, forced_leaves
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File


def pickles_a_model(program: Program, file: File) -> bool:
    """Whether it has `torch.save(model, path)`. Such a file lacks any attribute that a fix adds."""
    return _is_given_a_model(program, file, "torch.save", "obj")


def copies_a_model(program: Program, file: File) -> bool:
    """Whether it has `copy.deepcopy(model)`.

    A lambda in the copy still uses the original's layers.
    """
    return _is_given_a_model(program, file, "copy.deepcopy", "x")


def _is_given_a_model(program: Program, file: File, function: str, parameter: str) -> bool:
    def search() -> bool:
        for other, use in program.references(file, function.rpartition(".")[2], nearby=True):
            if use.call and use.call.args and other.dotted(use.node) == function:
                events = program.setup(other.enclosing(use.parents) or other).of(function)
                given = [event[parameter] for event in events if event.node is use.call]
                is_hinted = hints.looks_like_model(syntax.last_name(use.call.args[0]))
                for value in (leaf for v in given or [UNKNOWN] for leaf in forced_leaves(v)):
                    if isinstance(value, Module | Wrapper) or (value is UNKNOWN and is_hinted):
                        return True
        return False

    return program.remember((function, file), search, True)
