"""The calls of a program's models, and of their methods, outside any forward.

The helper leaves alone what turns out to be no model, so a name is a harmless hint here.
"""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.calls import arguments_in
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Function
from dpfix.analysis.queries.migration.code import Code
from dpfix.analysis.queries.training.trained_models import calls_of_models
from dpfix.analysis.runs.traced import traced_runs

_ONLY_MODELS_HAVE = ("eval", "parameters", "named_parameters")
_NO_FORWARD_PASS = ("generate", "get_", "set_", "load", "save", "resize_", "from_", "add_", "merge")


def model_calls(code: Code, seen: list[Site]) -> list[Site]:
    """Find the calls to split. `seen` are those that a real run has made."""
    read = [_outermost(code, site) for site in (*_interpreted(code), *seen)]
    names = _names_of_models(code, read)
    named = (site for site, call in code.calls() if _is_on_a_model(code, site, call, names))
    sites = code.reached
    found = {site.node: sites[site.node] for site in (*read, *named) if site.node in sites}
    return [
        site
        for site in found.values()
        if not (
            code.runs_in_forward(site) or code.is_for_data(site) or _has_a_caller(code, site, found)
        )
    ]


def _interpreted(code: Code) -> Iterator[Site]:
    for run in traced_runs(code.program, code.script):
        yield from (call.site for call in calls_of_models(code.program, run))
        yield from (event.site for event in run.facts.of(Happening.WRAPPED_CALL))


def _outermost(code: Code, site: Site) -> Site:
    """Return `model.encode(x)` for a call that this method makes to one of its layers."""
    while site.caller and _only_computes(code, site.function):
        site = site.caller
    return site


def _only_computes(code: Code, method: Function | None) -> bool:
    """Whether a model's method takes a batch, unlike one that runs a loop or a step."""
    if not (method and method.owner and method.is_method and method.name != "__init__"):
        return False
    is_a_models = code.program.lineage(method.owner).is_module
    return is_a_models and len(method.parameters) > 1 and not method.owner.calls("backward")


def _has_a_caller(code: Code, site: Site, found: dict[syntax.Located, Site]) -> bool:
    """Whether it is in a model's method, the calls of which are split."""
    if not (site.function and _only_computes(code, site.function)):
        return False
    return any(call in found for _, call in code.callers(site.function))


def _names_of_models(code: Code, calls: list[Site]) -> set[str]:
    asked = (call.func for _, call in code.calls(*_ONLY_MODELS_HAVE) if not call.args)
    receivers = [func.value for func in asked if isinstance(func, ast.Attribute)]
    callees = [
        site.node.func
        for site in calls
        if isinstance(site.node, ast.Call) and not code.functions_named(site, site.node.func)
    ]
    return set(map(_name, (*receivers, *callees))) - {"", "self", "forward"}


def _name(model: ast.expr) -> str:
    is_unwrapped = isinstance(model, ast.Attribute) and model.attr == "module"
    return syntax.last_name(getattr(model, "value", None) if is_unwrapped else model)


def _is_on_a_model(code: Code, site: Site, call: ast.Call, names: set[str]) -> bool:
    func = call.func
    given = arguments_in(call)
    if all(isinstance(value, ast.Constant) for value in given) or site.file.dotted(func):
        return False
    if _name(func) in names:
        return not (isinstance(func, ast.Name) and code.entered_by(site, call))
    if not (isinstance(func, ast.Attribute) and _name(func.value) in names):
        return False
    if func.attr == "forward":
        return True
    if func.attr in torch_api.MODULE_ATTRIBUTES or isinstance(code.parent(call), ast.Expr):
        return False
    if methods := code.callees(site, call):
        return any(_only_computes(code, m) and _calls_a_part(code, m) for m in methods)
    return not (func.attr.startswith(_NO_FORWARD_PASS) or func.attr in torch_api.METHODS)


def _calls_a_part(code: Code, method: Function) -> bool:
    """Whether a method may call a part of its model, as in `self(x)` or `self.encode(x)`."""
    callees = (call.func for _, call in code.within(method) if call.args or call.keywords)
    others = (c for c in callees if syntax.last_name(c) not in torch_api.METHODS)
    return any(syntax.is_self(node) for callee in others for node in ast.walk(callee))
