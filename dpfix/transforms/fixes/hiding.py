"""Signs that layers are kept out of a module on purpose, or that registering them does harm."""

import ast
import re

from dpfix.analysis import holders, syntax
from dpfix.analysis.holders import Holder
from dpfix.analysis.program import Program
from dpfix.analysis.scopes import Class
from dpfix.analysis.uses import attribute_uses
from dpfix.analysis.values import UNKNOWN, Items, Module, Site, forced_leaves, options
from dpfix.analysis.wrapping import contents

_FROZEN = "The layers are frozen, and `train()` and optimizers would now reach them."
_FREEZES = re.compile(r"\.eval\(\)|requires_grad(?: = |_\()False")
_COLLECTS = re.compile(r"parameters\(\)|optim\.|'params'")
_LISTS_PARAMETERS = re.compile(r"ParameterList|register_parameter")
_TAKES_PARAMETERS = re.compile(r"(?<!self)\.(?:named_)?parameters\(")
_REINITIALISES = re.compile(
    r"\.\s*apply\s*\(|\bin\s+[\w.]+\.(?:named_)?(?:modules|parameters)\s*\("
)
_WALKS_CHILDREN = re.compile(
    r"\bin\s+(?!self\b)\w+(?:\.module)?\.(?:named_)?children\s*\(\s*\)\s*:"
)


def reason_to_stay_hidden(program: Program, cls: Class, holder: Holder) -> str:
    """The risk in registering a container's layers, or "" if none shows."""
    containers = [value for value in options(holder.attribute.value) if type(value) is Items]
    modules = [m for m in holders.members(program, holder.attribute) if type(m) is Module]
    blueprint = program.blueprint(cls)
    runs = [blueprint.facts, *(module.made_by.facts for module in modules if module.made_by)]
    made = {m.site.node for module in modules for m in contents(program, module) if m.site}
    if any(site.node in made for facts in runs for site in facts.frozen):
        return _FROZEN
    if holder.uses and all(_is_without_gradients(use.site) for use in holder.uses):
        return _FROZEN
    if not all(module.certain for module in modules):
        return "It raises if a member is not a module."
    if any(items.exact and len(items.members) == 1 for items in containers):
        if any(module.made_by is not blueprint.module.made_by for module in modules):
            return "A list of one is a common way to keep a module out on purpose."
    if any(
        leaf is UNKNOWN for items in containers for key in items.keys for leaf in forced_leaves(key)
    ):
        return "It raises if a key is not a plain string."
    if reason := _handled_by_hand(program, cls, holder.attribute.name):
        return reason
    if _LISTS_PARAMETERS.search(cls.text) and _TAKES_PARAMETERS.search(cls.text):
        return "Their weights seem to be registered already, and would get a second set of keys."
    if program.shows(cls.file, _WALKS_CHILDREN):
        return "Other code loops over a model's children, and would meet the container."
    if any(site.node in made for site in blueprint.facts.preset) and program.shows(
        cls.file, _REINITIALISES
    ):
        return "Their weights are preset, and a later initialisation would now overwrite them."
    return ""


def _is_without_gradients(site: Site) -> bool:
    blocks = (p for p in syntax.parents_of(site.file.source, site.node) if isinstance(p, ast.With))
    return any("no_grad" in ast.unparse(item) for block in blocks for item in block.items)


def _handled_by_hand(program: Program, cls: Class, name: str) -> str:
    for _, mention in attribute_uses(program, cls, name):
        statement = next(p for p in reversed(mention.parents) if isinstance(p, ast.stmt))
        code = ast.unparse(statement)
        if _FREEZES.search(code):
            return _FROZEN
        if _COLLECTS.search(code) and "init." not in code:
            return "Other code collects these parameters, and an optimizer would get them twice."
    return ""
