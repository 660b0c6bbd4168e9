"""Sends a training call through the wrapper, by having forward call the method."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.domain.values import Items, Plain, Site, Tensor, Value
from dpfix.analysis.graph.terms import Term, TermScope
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function
from dpfix.analysis.queries.batches.reductions import reduction_of
from dpfix.analysis.queries.training.training_calls import (
    Bypass,
    as_forward,
    bypasses,
    may_get_another_model,
)
from dpfix.analysis.queries.wrappers.wrapping import split_dim
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import members, rewrite, signatures, spelling
from dpfix.transforms.edits.attempts import NoFixError, Step, line_of
from dpfix.transforms.splitting import callers
from dpfix.transforms.target import Target

_SWITCH = "method"
_NOTE = (
    "Call the wrapper, and have forward run the method. Each GPU then gets a part of every "
    "tensor argument, and a mean of their losses is exact only for equal parts."
)


def through_the_wrapper(target: Target, bypass: Bypass) -> Fix:
    """Mend all the bypasses of one wrapper together, as mending one would hide the others."""
    program, cls, method = target.program, bypass.model.cls, bypass.method
    wrap = bypass.wrapper.site.node
    found = bypasses(program, target.file)
    group = [b for b in found if b.wrapper.site.node is wrap or b.call is bypass.call]
    if not (cls and method) or any((b.model.cls, b.method) != (cls, method) for b in group):
        raise NoFixError("training does not call just one method of one class")
    if any(may_get_another_model(program, other) for other in group):
        raise NoFixError("the call may also get a model of another class")
    if split_dim(bypass.wrapper) != 0:
        raise NoFixError("the wrapper does not split dim 0")
    if method.calls("backward"):
        raise NoFixError(f"`{method.name}` calls `backward`")
    forward, switch = program.entry(cls), ""
    if forward is None:
        steps = [_new_forward(program, cls, method)]
    elif forward is method:
        steps = []
    else:
        steps, switch = _extend_forward(program, forward, method)
    for other in group:
        steps += [_call_the_wrapper(other, method, forward, switch), *_reduce(program, other)]
    return target.fix("unsafe", _NOTE, steps)


def _parameters(method: Function) -> dict[str, str]:
    """Return a method's parameters after `self`, each with the code of its default, if any."""
    names, defaults, signature = method.parameter_names, method.defaults, method.node.args
    if signature.vararg or signature.kwarg or signature.kwonlyargs or signature.posonlyargs:
        raise NoFixError(f"`{method.name}` has `*` or `/` in its signature")
    if method.decorators or names[:1] != ["self"]:
        raise NoFixError(f"`{method.name}` is no plain method")
    if not all(isinstance(default, ast.Constant) for default in defaults.values()):
        raise NoFixError(f"`{method.name}` has a default that is no constant")
    segment = method.file.source.segment
    return {name: segment(defaults[name]) if name in defaults else "" for name in names[1:]}


def _new_forward(program: Program, cls: Class, method: Function) -> Step:
    if not set(program.lineage(cls).external) <= {"torch.nn.Module"}:
        raise NoFixError("a base class that cannot be read may have a `forward`")
    parameters = _parameters(method)
    declared = (f"{name}={default}" if default else name for name, default in parameters.items())
    signature = f"forward({', '.join(['self', *declared])})"
    body = [f"return self.{method.name}({', '.join(parameters)})"]
    return cls.file, rewrite.add_method(cls.file.source, cls.node, signature, body)


def _extend_forward(
    program: Program, forward: Function, method: Function
) -> tuple[list[Step], str]:
    """Give forward the method's further parameters, and have it call the method if it gets them.

    Where they do not tell the two apart, also return a keyword argument that does.
    """
    own, wanted = _parameters(forward), _parameters(method)
    owner = forward.owner if forward.name == "forward" else None
    if not (owner and program.lineage(owner).declares(method.name)):
        raise NoFixError(f"the class that defines `forward` has no `{method.name}`")
    if len(wanted) < len(own) or any(
        default not in ("", held)
        for held, default in zip(own.values(), wanted.values(), strict=False)
    ):
        raise NoFixError(f"`{method.name}` does not take what `forward` takes")
    added = dict(list(wanted.items())[len(own) :])
    call = f"return self.{method.name}({', '.join([*own, *added])})"
    required = (name for name, default in added.items() if not default)
    if telling := next((name for name in required if not _may_be_none(method, name)), None):
        test, switch = f"{telling} is not None", ""
    else:
        choice = spelling.string(Site(forward.file, forward.node), method.name)
        test, switch, added[_SWITCH] = f"{_SWITCH} == {choice}", f"{_SWITCH}={choice}", ""
    if (switch and _SWITCH in wanted) or any(signatures.free_name(forward, n) != n for n in added):
        raise NoFixError("`forward` already uses the name of a parameter that it would get")
    declared = ", ".join(f"{name}={default or None}" for name, default in added.items())
    dispatch = signatures.start_with(forward, f"if {test}:", members.indent_step(forward) + call)
    return [signatures.add_parameter(forward, declared), dispatch], switch


def _may_be_none(method: Function, name: str) -> bool:
    """Return whether a method tests a parameter for None, or hands it on as an option."""
    uses = method.mentions(name)
    return any(isinstance(use.parent, ast.keyword) or signatures.is_none_test(use) for use in uses)


def _call_the_wrapper(
    bypass: Bypass, method: Function, forward: Function | None, switch: str
) -> Step:
    source, call = bypass.site.file.source, bypass.call
    names = list(_parameters(method))
    pairs = zip(names, _parameters(forward or method), strict=False)
    keywords = set(names) - {name for name, in_forward in pairs if name != in_forward}
    if any(keyword.arg not in keywords for keyword in call.keywords):
        raise NoFixError(f"{line_of(bypass.site)} passes a keyword that `forward` does not have")
    edits = rewrite.replace(source, call.func, source.segment(_wrapper_in(bypass, method)))
    return bypass.site.file, edits + (rewrite.add_argument(source, call, switch) if switch else [])


def _wrapper_in(bypass: Bypass, method: Function) -> ast.expr:
    """Find `net` in `net.loss`, `net.module.loss` or `getattr(net, "module", net).loss`."""
    node = bypass.call.func
    if isinstance(node, ast.Attribute) and node.attr == method.name:
        node = node.value
        if bypass.raises:
            return node
    if isinstance(node, ast.Attribute) and node.attr == "module":
        return node.value
    if isinstance(node, ast.Call) and syntax.last_name(node.func) == "getattr" and node.args[2:]:
        return node.args[0]
    raise NoFixError(f"{line_of(bypass.site)} does not name the wrapper")


def _reduce(program: Program, bypass: Bypass) -> Iterator[Step]:
    """Reduce each scalar result, which will come back with one value for each GPU."""
    path = as_forward(program, bypass)
    scope = TermScope(program, path.facts)
    forms = {
        tuple((key, _reduction(path, scope.term(part))) for key, part in _results(site, value))
        for site, value in path.facts.returns
    }
    if len(forms) != 1:
        raise NoFixError("the method's `return` statements differ")
    for key, suffix in forms.pop():
        for site in callers.where_taken(bypass.site, key) if suffix else ():
            yield callers.convert(site, "", suffix)


def _results(returned: Site, value: Value) -> list[tuple[callers.ResultPath, Value]]:
    if isinstance(returned.node, ast.Tuple) and type(value) is Items and value.exact:
        return [((position,), member) for position, member in enumerate(value.members)]
    return [((), value)]


def _reduction(path: Summary, result: Term) -> str:
    """Return the call that merges the replicas' scalars, or nothing if the result has rows."""
    _take_defaults_as_settings(path.entry, result)
    if (kind := reduction_of(result).kind) in ("mean", "sum"):
        return f".{kind}()"
    if type(result.value) is Tensor and result.rank != 0 and _has_rows(path, result.value):
        return ""
    raise NoFixError("a result is neither a plain mean or sum, nor has a row for each sample")


def _take_defaults_as_settings(method: Function, result: Term) -> None:
    """Treat a factor such as `beta=1.0` as a constant, as it is the same in every replica."""
    for term in result.history():
        for position, (node, operand) in enumerate(term.inputs):
            default = syntax.literal(method.defaults.get(getattr(node, "id", "")))
            if isinstance(default, int | float) and not operand.function:
                term.inputs[position] = node, Term(term.scope, Plain("number", default))


def _has_rows(path: Summary, result: Tensor) -> bool:
    if result.axis:
        return result.axis.dim == 0
    events = (event for events in path.facts.events.values() for event in events)
    return not result.subject and all(getattr(e.result, "rank", None) != 0 for e in events)
