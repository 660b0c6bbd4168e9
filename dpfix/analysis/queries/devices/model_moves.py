"""Casts and moves of whole models, anywhere in a file's users.

Tensors have methods of the same names, so each receiver has to be told apart.
"""

import ast

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Module, Place
from dpfix.analysis.graph.calls import arguments_in
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.tensors.devices import as_device
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File

_CHAINED = torch_api.RETURNS_MODULE | {"to", "cuda", "cpu", "type"}
_ONLY_MODULES_HAVE = torch_api.MODULE_ATTRIBUTES - _CHAINED | {"train", "eval", "apply"}
_ONLY_TENSORS_HAVE = {
    *("shape", "size", "view", "reshape", "permute", "transpose", "squeeze", "unsqueeze"),
    *("detach", "numpy", "sum", "item", "contiguous", "repeat", "expand"),
}
_HALF_TYPES = ("half", "bfloat16", "float16")


def casts_a_model(program: Program, file: File, *, to_half: bool = False) -> bool:
    """Whether a model's precision may be changed after it is built."""

    def search() -> bool:
        for other, use in program.references(file, "half", "bfloat16"):
            if _is_on_a_model(program, other, use) is not False:
                return True
        for other, use in program.references(
            file, "to", *(() if to_half else ("float", "double", "type"))
        ):
            types = _types_in(other, use.call) if use.call else set()
            is_a_cast = syntax.last_name(use.node) != "to" or types
            if not types.isdisjoint(_HALF_TYPES) if to_half else is_a_cast:
                if _may_be_on_a_model(program, other, use):
                    return True
        return False

    return program.remember(("casts", file, to_half), search, True)


def _types_in(file: File, call: ast.Call) -> set[str]:
    """The dtypes that a `.to(...)` names, or "dtype" for one that it may be given."""
    given = arguments_in(call)
    nodes = (node for value in given for node in ast.walk(value) if isinstance(node, ast.expr))
    names = {
        syntax.last_name(node)
        for node in nodes
        if file.dotted(node).removeprefix("torch.") in torch_api.DTYPES
        or hints.looks_like_dtype(syntax.last_name(node))
    }
    may_have_one = len(call.args) > 1 or any(k.arg in ("dtype", None) for k in call.keywords)
    return names or ({"dtype"} if may_have_one else set())


def sends_a_model_to_the_cpu(program: Program, file: File) -> bool:
    def search() -> bool:
        return any(
            _may_be_on_a_model(program, other, use)
            for other, use in program.references(file, "cpu", "to")
            if use.call
            and (syntax.last_name(use.node) == "cpu" or _names_the_cpu(program, other, use.call))
        )

    return program.remember(("to cpu", file), search, True)


def _names_the_cpu(program: Program, file: File, call: ast.Call) -> bool:
    node = syntax.argument(call, 0, "device")
    device = as_device(program.top_level(file).eval(node), certain=False) if node else None
    return device is not None and device.place is Place.CPU


def _may_be_on_a_model(program: Program, file: File, method: syntax.Mention) -> bool:
    known = _is_on_a_model(program, file, method)
    if known is None and method.receiver:
        root = _start_of_chain(method.receiver)
        return hints.looks_like_model(
            syntax.last_name(root.func if isinstance(root, ast.Call) else root)
        ) and not _is_a_result(file, method, root)
    return bool(known)


def _is_a_result(file: File, method: syntax.Mention, root: ast.expr) -> bool:
    """Whether a receiver is a model's result, as `model(x)` is and `build_model()` is not."""
    return isinstance(root, ast.Call) and _is_used_as_a_model(file, method, root.func, calls=False)


def _is_on_a_model(program: Program, file: File, method: syntax.Mention) -> bool | None:
    """Whether a method is called on a model. None where nothing shows it."""
    if (
        method.receiver is None
        or method.is_store
        or file.dotted(method.receiver).startswith(("torch", "numpy"))
    ):
        return False
    if method.call is None:  # It may be called later, as in `{"fp16": model.half}[precision]()`.
        is_a_field = (
            method.is_own
            or syntax.last_name(method.node) == "type"
            or hints.looks_like_settings(syntax.last_name(method.receiver))
        )
        return False if is_a_field else None
    chain = method.outward()
    while syntax.last_name(chain.parent) in _CHAINED and chain.outward().call:
        chain = chain.outward().outward()
    root = _start_of_chain(method.receiver)
    # Only a module is changed in place, and only a module can be called.
    if isinstance(chain.parent, ast.Expr) or chain.call or syntax.is_self(root):
        return True
    stored = list(syntax.stores(chain.parent))
    if any(_is_used_as_a_model(file, method, name) for name in (root, *stored)):
        return True
    if _is_in_a_computation(chain) or _is_a_tensor(file, method, root, stored):
        return False
    function = file.enclosing(method.parents)
    if (
        function
        and function.owner
        and function.name != "__init__"
        and program.lineage(function.owner).is_module
    ):
        forward = program.forward(function.owner)
        return False if forward and function in forward.facts.entered else None
    name = syntax.last_name(method.node)
    facts = program.quick_setup(function or file)
    calls = facts.of(f"torch.nn.Module.{name}", f"torch.Tensor.{name}", f"torch.{name}")
    receivers = {type(call.receiver) for call in calls if call.site.node is method.call}
    return Module in receivers if receivers else None


def _is_a_tensor(file: File, near: syntax.Mention, root: ast.expr, stored: list[ast.expr]) -> bool:
    """Whether the syntax shows that a receiver is a tensor, which spares a run."""
    if isinstance(root, ast.BinOp | ast.Compare | ast.UnaryOp):
        return True
    if isinstance(root, ast.Call):
        name = syntax.last_name(root.func)
        is_torchs = file.dotted(root.func) == f"torch.{name}" and name not in ("load", "compile")
        return is_torchs or (isinstance(root.func, ast.Attribute) and name in _ONLY_TENSORS_HAVE)
    variables = (node.id for node in (root, *stored) if isinstance(node, ast.Name))
    uses = (use for name in variables for use in file.mentions(name, near.function))
    return any(
        use.function is near.function and _is_in_a_computation(use)
        for use in uses
        if not use.receiver
    )


def _is_in_a_computation(use: syntax.Mention) -> bool:
    return (
        isinstance(use.parent, ast.BinOp) or getattr(use.parent, "attr", "") in _ONLY_TENSORS_HAVE
    )


def _start_of_chain(node: ast.expr) -> ast.expr:
    while (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and node.func.attr in _CHAINED
    ):
        node = node.func.value
    return node


def _is_used_as_a_model(
    file: File, near: syntax.Mention, variable: ast.expr, calls: bool = True
) -> bool:
    if not isinstance(variable, ast.Name | ast.Attribute):
        return False
    scope = near.function if isinstance(variable, ast.Name) else None
    return any(
        ((calls and use.call) or syntax.last_name(use.parent) in _ONLY_MODULES_HAVE)
        and syntax.same_code(use.node, variable)
        for use in file.mentions(syntax.last_name(variable), scope)
    )
