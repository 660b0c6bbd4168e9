"""What the scripts that construct a module then do with it."""

import ast

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import Module, Site, options
from dpfix.analysis.libraries.distributed.parallel import wraps_in
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File, Function


def constructing_scripts(program: Program, cls: Class) -> list[Facts]:
    def find() -> list[Facts]:
        starts: dict[Function | File, None] = {}
        for file, mention in program.references(cls.file, cls.name):
            function = file.enclosing(mention.parents)
            in_a_module = function and function.owner and program.lineage(function.owner).is_module
            if mention.call and not in_a_module:
                starts.update(dict.fromkeys([file, function or file]))
        return [program.setup(start, is_script=True) for start in starts]

    return program.remember(("constructing", cls), find, [])


def call_without_moving(program: Program, cls: Class) -> Site | None:
    """Find a call to an instance whose weights were left on the CPU."""
    blueprint = program.blueprint(cls)
    if not program.has_state(blueprint.module) or blueprint.facts.has(Happening.MOVE_MODULE):
        return None
    constructor = program.lineage(cls).method("__init__")
    if constructor and _makes_weights_on_a_device(constructor):
        return None
    for facts in constructing_scripts(program, cls):
        for site, module in facts.receivers(Module, Happening.MODULE_CALL):
            is_ours = module.cls is cls and module.made_by and module.made_by.facts is facts
            if is_ours and not (
                module.placed or module.escaped or module.registered or _is_wrapped(facts, module)
            ):
                return site
    return None


def _is_wrapped(facts: Facts, module: object) -> bool:
    return any(module in options(wrapper.inner) for wrapper in wraps_in(facts))


def _makes_weights_on_a_device(constructor: Function) -> bool:
    on_a_device = any(syntax.keyword(call, "device") for call in syntax.calls_in(constructor.node))
    return on_a_device or bool(constructor.calls("cuda") and constructor.calls("Parameter"))


def is_never_moved(program: Program, cls: Class) -> bool:
    """Whether some instance of a class with no weights, such as a loss, is never moved."""
    if program.has_state(program.blueprint(cls).module):
        return False
    for file, mention in program.references(cls.file, cls.name):
        holder = mention.parents[-2] if mention.call else None
        if isinstance(holder, ast.Assign):
            name = syntax.last_name(holder.targets[0])
            if not (name and any(map(_is_moved, file.mentions(name)))):
                return True
        elif isinstance(holder, ast.Call) and holder.func is mention.call:
            return True
    return False


def _is_moved(use: syntax.Mention) -> bool:
    if isinstance(use.parent, ast.Call):
        return syntax.last_name(use.parent.func).endswith("DataParallel")
    return syntax.last_name(use.parent) in ("to", "cuda")
