"""What the scripts that construct a module then do with it."""

import re

from dpfix.analysis.facts import Facts
from dpfix.analysis.program import Program
from dpfix.analysis.scopes import Class, File, Function
from dpfix.analysis.values import Site, options

_MAX_SCRIPTS = 8
_PLACES_WEIGHTS = re.compile(r"\([^()]*\bdevice\s*=[^=]|\.cuda\((?s:.*)Parameter\(")


def constructing_scripts(program: Program, cls: Class) -> list[Facts]:
    def find() -> list[Facts]:
        starts: dict[Function | File, None] = {}
        for file, mention in program.mentions(cls.file, cls.name):
            function = file.enclosing(mention.parents)
            in_a_module = function and function.owner and program.lineage(function.owner).is_module
            if mention.call and not in_a_module:
                starts.update(dict.fromkeys([file, function or file]))
        return [program.setup(start, is_script=True) for start in list(starts)[:_MAX_SCRIPTS]]

    return program.remember(("constructing", cls), find, [])


def call_without_moving(program: Program, cls: Class) -> Site | None:
    """A call to an instance whose weights were left on the CPU."""
    blueprint = program.blueprint(cls)
    if not program.has_state(blueprint.module) or blueprint.facts.placements:
        return None
    constructor = program.lineage(cls).method("__init__")
    if constructor and _PLACES_WEIGHTS.search(constructor.text.partition(":\n")[2]):
        return None
    for facts in constructing_scripts(program, cls):
        for site, module in facts.bare_calls:
            is_ours = module.cls is cls and module.made_by and module.made_by.facts is facts
            if is_ours and not (
                module.placed or module.escaped or module.registered or _is_wrapped(facts, module)
            ):
                return site
    return None


def _is_wrapped(facts: Facts, module: object) -> bool:
    return any(module in options(wrapper.inner) for wrapper in facts.wraps)
