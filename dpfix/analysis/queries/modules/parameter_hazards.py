"""What could go wrong if a tensor attribute became a Parameter."""

import ast

from dpfix.analysis.libraries import torch_api
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File
from dpfix.analysis.queries.modules.hiding import initialises_in_a_loop
from dpfix.analysis.queries.modules.uses import attribute_uses, is_without_gradients

_BLANK = torch_api.RANDOM_FACTORIES | torch_api.LIKE | torch_api.DRAWS | {"empty", "zeros", "ones"}


def parameter_risk(program: Program, cls: Class, name: str) -> str:
    """What other code does with the attribute that only a plain tensor allows."""
    attribute = program.attributes(cls).get(name)
    steps = attribute.assignments if attribute else []
    if not all(step.initialised for step in steps):
        return "It is assigned before `super().__init__()`, which a Parameter does not allow."
    made = {s.site.node for s in steps if getattr(s.value, "tag", "") == "parameter" and not s.late}
    for _, mention in attribute_uses(program, cls, name):
        parent = mention.parent
        if (
            mention.is_store
            and parent not in made
            and not _suits_a_parameter(getattr(parent, "value", None))
        ):
            return "Other code assigns a plain tensor to it, which would now raise."
        is_method = isinstance(parent, ast.Attribute) and parent.attr.endswith("_")
        is_item = isinstance(parent, ast.Subscript) and mention.outward().is_store
        if (is_method or is_item) and not is_without_gradients(mention):
            return "Other code changes it in place, which a Parameter does not allow."
    return ""


def _suits_a_parameter(value: ast.expr | None) -> bool:
    if value is None:
        return False
    while (
        isinstance(value, ast.Call)
        and isinstance(value.func, ast.Attribute)
        and isinstance(value.func.value, ast.Call)
    ):
        value = value.func.value
    return (
        syntax.literal(value) is None
        or syntax.last_name(getattr(value, "func", None)) == "Parameter"
    )


def would_be_overwritten(program: Program, file: File, data: ast.expr) -> bool:
    """Whether a tensor has chosen values, which an initialisation of all parameters would undo."""
    return not any(map(_starts_blank, syntax.calls_in(data))) and initialises_in_a_loop(
        program, file
    )


def _starts_blank(call: ast.Call) -> bool:
    name = syntax.last_name(call.func)
    are_sizes = all(isinstance(size, ast.Name | ast.Attribute | ast.Constant) for size in call.args)
    is_drawn = name.endswith(("normal_", "uniform_"))
    return name in _BLANK or is_drawn or (name in torch_api.LEGACY_TYPES and are_sizes)
