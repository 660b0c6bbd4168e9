"""What a class extends, and whether its instances hold weights."""

import ast

from dpfix.analysis.domain.values import External, Lazy, Module, Type, forced_leaves, options
from dpfix.analysis.interpreter.frame import Analysis, Frame
from dpfix.analysis.interpreter.names import global_value
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.layers import is_layer_class
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function, Lineage
from dpfix.analysis.runs.setup_run import SetupRun


def resolve_bases(program: Analysis, cls: Class) -> Lineage:
    classes = [cls]
    libraries: list[str] = []
    frame = Frame(SetupRun(program), cls.file, cls.outer)
    for base in cls.node.bases:
        base = base.value if isinstance(base, ast.Subscript) else base
        if isinstance(base, ast.Name) and len(cls.file.bindings.get(base.id, ())) > 1:
            value = global_value(frame.run, cls.file, base.id, before=cls.node.lineno)
        else:
            value = frame.eval(base)
        for option in options(value)[:1]:
            if type(option) is Type:
                parent = program.lineage(option.cls)
                classes = [c for c in classes if c is cls or c not in parent.classes]
                classes += [c for c in parent.classes if c is not cls]
                libraries += [name for name in parent.external if name not in libraries]
            elif type(option) is External:
                libraries.append(option.name)
    is_module = any(
        n.startswith("torch.nn.") or torch_api.MODULE_BASES.search(n) for n in libraries
    )
    if not is_module and any(map(_is_unread_library, libraries)):
        is_module = _is_written_like_a_module(cls)
    return Lineage(
        tuple(classes), tuple(libraries), is_module and "torch.nn.Parameter" not in libraries
    )


def _is_unread_library(name: str) -> bool:
    library = name.partition(".")[0]
    return library not in ("builtins", "abc", "typing", "torch") and not name.endswith("Function")


def _is_written_like_a_module(cls: Class) -> bool:
    calls = syntax.calls_in(cls.node) if "forward" in cls.methods else ()
    return any(is_layer_class(External(cls.file.dotted(call.func))) for call in calls)


def class_has_state(program: Analysis, cls: Class) -> bool:
    module = program.blueprint(cls).module
    bases = (name for name in program.lineage(cls).external if not name.startswith("builtins."))
    if any(name != "torch.nn.Module" for name in bases):
        return not module.layer.endswith("Loss")
    attributes = (module.attributes or {}).values()
    built = (
        leaf for a in attributes if type(a.value) is not Lazy for leaf in forced_leaves(a.value)
    )
    return (
        any(attribute.registered for attribute in attributes)
        or any(type(leaf) is Module and program.has_state(leaf) for leaf in built)
        or any(type(a.value) is Lazy and cls.calls_own(a.name) for a in attributes)
    )


def entry_as_seen(program: Analysis, cls: Class, declared: Function | None) -> Function | None:
    """Find the method that a real run showed to be forward, or to get all its arguments."""
    if declared is None:
        forwards = program.workspace.observed.forwards.items()
        seen = [ran for owner, ran in forwards if program.definition(owner) is cls]
    elif callee := _handed_everything(declared):
        seen = [option.definition for option in declared.file.seen.get((callee, True), ())]
    else:
        return declared
    found = {program.definition(definition) for definition in seen}
    classes = program.lineage(cls).classes
    methods = [f for f in found if isinstance(f, Function) and f.is_method and f.owner in classes]
    return methods[0] if len(methods) == 1 else declared


def _handed_everything(method: Function) -> ast.expr | None:
    """Find `f` in a method that ends in `return f(*args, **kwargs)` and takes nothing else."""
    body, extra = method.node.body, method.node.args.vararg
    last = body[-1] if isinstance(body, list) else None
    call = last.value if isinstance(last, ast.Return) else None
    if extra and len(method.parameters) == 1 and isinstance(call, ast.Call):
        if [ast.unparse(argument) for argument in call.args] == [f"*{extra.arg}"]:
            return call.func
    return None
