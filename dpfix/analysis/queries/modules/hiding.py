"""Signs that layers are kept out of a module on purpose, or that registering them does harm."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Items,
    Module,
    Site,
    Tensor,
    forced_leaves,
    options,
)
from dpfix.analysis.graph.value_graph import are_related
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File
from dpfix.analysis.project.syntax import Located
from dpfix.analysis.queries.modules.holders import Holder, held_layers
from dpfix.analysis.queries.modules.uses import attribute_uses, is_without_gradients
from dpfix.analysis.queries.wrappers.wrapping import contents

_FROZEN = "The layers are frozen, and `train()` and optimizers would now reach them."


def reason_to_stay_hidden(program: Program, cls: Class, holder: Holder) -> str:
    """The risk in registering a container's layers, or "" if none shows."""
    containers = [value for value in options(holder.attribute.value) if type(value) is Items]
    modules = [m for m in held_layers(program, holder.attribute) if type(m) is Module]
    blueprint = program.blueprint(cls)
    runs = [blueprint.facts, *(module.made_by.facts for module in modules if module.made_by)]
    made = {m.site.node for module in modules for m in contents(program, module) if m.site}
    if any(_were_given(facts, Happening.FREEZE, made) for facts in runs):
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
    if _registers_weights_by_hand(cls):
        return "Their weights seem to be registered already, and would get a second set of keys."
    if _walks_children(program, cls.file) or _lists_children(program, cls):
        return "Other code loops over a model's children, and would meet the container."
    if _were_given(blueprint.facts, Happening.PRESET, made) and _may_reinitialise(
        program, cls.file
    ):
        return "Their weights are preset, and a later initialisation would now overwrite them."
    return ""


def _were_given(facts: Facts, happening: str, made: set[Located]) -> bool:
    """Whether one of the layers that are made at these nodes, or its weight, is the receiver."""
    for event in facts.of(happening):
        site = (
            event.receiver.made
            if type(event.receiver) is Tensor
            else getattr(event.receiver, "site", None)
        )
        if site and site.node in made:
            return True
    return False


def _is_without_gradients(site: Site) -> bool:
    return isinstance(site.node, ast.expr) and is_without_gradients(
        syntax.mention_of(site.file.source, site.node)
    )


def _handled_by_hand(program: Program, cls: Class, name: str) -> str:
    for _, mention in attribute_uses(program, cls, name):
        statement = mention.statement
        nodes = list(ast.walk(statement))
        if any(map(_freezes, nodes)):
            return _FROZEN
        names = syntax.identifiers(statement)
        collects = not names.isdisjoint(
            ("parameters", "named_parameters", "optim", "add_param_group")
        ) or any(
            "params" in (getattr(node, "value", ""), getattr(node, "arg", "")) for node in nodes
        )
        if collects and not any(map(_initialises, syntax.calls_in(statement))):
            return "Other code collects these parameters, and an optimizer would get them twice."
    return ""


def _initialises(call: ast.Call) -> bool:
    package = syntax.last_name(getattr(call.func, "value", None))
    return package.endswith("init") or syntax.last_name(call.func).endswith(("normal_", "uniform_"))


def _freezes(node: ast.AST) -> bool:
    if isinstance(node, ast.Assign):
        return (
            syntax.last_name(node.targets[0]) == "requires_grad"
            and syntax.literal(node.value) is False
        )
    if not isinstance(node, ast.Call):
        return False
    turns_off = syntax.literal(syntax.argument(node, 0, "requires_grad")) is False
    return syntax.last_name(node.func) == ("requires_grad_" if turns_off else "eval")


def _registers_weights_by_hand(cls: Class) -> bool:
    return bool(cls.mentions("ParameterList", "register_parameter")) and any(
        use.call and not use.is_own for use in cls.mentions("parameters", "named_parameters")
    )


def _loops_over(program: Program, file: File, *methods: str) -> Iterator[syntax.Mention]:
    """Find each `for ... in model.method()` in a file's users."""
    for _, use in program.references(file, *methods):
        if use.call and getattr(use.parents[-2], "iter", None) is use.call:
            yield use


def _walks_children(program: Program, file: File) -> bool:
    """Whether code loops over the children of a model other than `self`."""
    for use in _loops_over(program, file, "children", "named_children"):
        model = use.receiver
        model = (
            model.value if isinstance(model, ast.Attribute) and model.attr == "module" else model
        )
        if (
            isinstance(model, ast.Name)
            and not syntax.is_self(model)
            and isinstance(use.parents[-2], ast.For)
        ):
            return True
    return False


def _lists_children(program: Program, cls: Class) -> bool:
    """Whether code has `list(model.children())` for a model that may be of this class."""
    for file, use in program.references(cls.file, "children", "named_children"):
        if use.call and use.receiver and not use.is_own:
            facts = program.setup(file.enclosing(use.parents) or file)
            calls = facts.of(f"torch.nn.Module.{syntax.last_name(use.node)}")
            models = [call.receiver for call in calls if call.node is use.call]
            classes = (getattr(model, "cls", None) for model in models)
            if not models or any(other and are_related(program, cls, other) for other in classes):
                return True
    return False


def _may_reinitialise(program: Program, file: File) -> bool:
    walks = _loops_over(program, file, "modules", "named_modules", "parameters", "named_parameters")
    return any(program.calls(file, "apply")) or any(walks)


def initialises_in_a_loop(program: Program, file: File) -> bool:
    """Whether a loop over a model's parameters gives them new values."""
    loops = (
        use.parents[-2]
        for use in _loops_over(program, file, *program.names_ending(file, "parameters"))
    )
    return any(_initialises(call) for loop in loops for call in syntax.calls_in(loop))
