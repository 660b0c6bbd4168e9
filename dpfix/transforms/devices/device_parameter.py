"""Turns a helper's bare `.cuda()` into a parameter."""

import ast

from dpfix.analysis.domain.strays import Move
from dpfix.analysis.domain.values import Site
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Function
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, spelling


def pass_the_device(
    program: Program, moves: list[Move], caller: Site, device: str
) -> list[Edit] | None:
    """`moves` are all those of the helper. The default serves its other callers as before."""
    helper, call = moves[0].site.function, caller.node
    assert helper and isinstance(call, ast.Call)
    if not all(m.form == "cuda" and not m.device_node for m in moves):
        return None
    is_direct = any(m.site.caller and m.site.caller.node is call for m in moves)
    if not (is_direct and helper.file is caller.file and _can_take_a_device(program, helper, call)):
        return None
    source, signature = helper.file.source, helper.node.args
    parameter = helper.parameters[-1]
    last = helper.defaults.get(parameter.arg, parameter)
    end = source.span(last)[1]
    in_parentheses = isinstance(last, ast.expr) and source.text[source.span(last)[0] - 1] == "("
    if signature.posonlyargs or in_parentheses:
        return None
    edits = [Edit(end, end, f", device={spelling.string(caller, 'cuda')}")]
    for node in dict.fromkeys(move.site.node for move in moves):
        assert isinstance(node, ast.Call)
        edits += rewrite.cuda_to(source, node, "device")
    return edits + rewrite.add_argument(source, call, f"device={device}")


def _can_take_a_device(program: Program, helper: Function, call: ast.Call) -> bool:
    """An override or a decorator would not know the new parameter."""
    signature = helper.node.args
    if helper.decorators - {"staticmethod"} or signature.vararg or signature.kwarg:
        return False
    if not helper.parameters or "device" in helper.local_names or helper.mentions("device"):
        return False
    classes = (cls for file in program.users(helper.file, helper.name) for cls in file.classes)
    return (
        syntax.last_name(call.func) == helper.name
        and all(keyword.arg for keyword in call.keywords)
        and all(cls.methods.get(helper.name, helper) is helper for cls in classes)
    )
