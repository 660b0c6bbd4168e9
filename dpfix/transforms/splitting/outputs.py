"""Makes forward return tensors for what cannot be gathered, and callers convert them back."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.domain.values import (
    Items,
    Object,
    Plain,
    Site,
    Tensor,
    Value,
    constant_of,
    forced_leaves,
)
from dpfix.analysis.graph.terms import Term, TermScope
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.reductions import reduction_of
from dpfix.analysis.queries.devices.anchors import Context, anchor_for
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.edits.attempts import NoFixError, Step, line_of
from dpfix.transforms.splitting import callers
from dpfix.transforms.splitting.callers import ResultPath, where_bound
from dpfix.transforms.target import Target

_TO_THE_HOST = ("item", "tolist", "numpy", "cpu", "detach")
_BACK_TO = {"array": ".cpu().numpy()", "data": ".tolist()", "tensor": ".cpu()"}
_DISTRIBUTIONS = {
    **torch_api.DISTRIBUTION_ARGUMENTS,
    "Categorical": ("logits",),
    "Bernoulli": ("logits",),
}


class _WayBack(NamedTuple):
    """What gives a caller the old value: calls to append, or a distribution's class."""

    suffix: str = ""
    distribution: str = ""


def ungatherable(program: Program, result: Value) -> Iterator[tuple[str, Site | None]]:
    """Describe each part of a result that cannot be gathered, and find where it was made."""
    for value in forced_leaves(result):
        if type(value) is Plain and value.kind in ("number", "array"):
            yield "a Python number" if value.kind == "number" else "a NumPy array", value.site
        elif type(value) is Plain and value.kind == "data" and value.site:
            yield "a list of Python numbers", value.site
        elif type(value) is Tensor and value.tag == "distribution":
            yield "a distribution", None
        elif type(value) is Tensor:
            if sent := next((o.site for o in value.origins if o.kind == "sent"), None):
                yield "a CPU tensor", sent
        elif type(value) is Object and not program.lineage(value.cls).external:
            yield f"a `{value.cls.name}` object", value.site


def as_tensors(target: Target, summary: Summary) -> Fix:
    """Make every result a GPU tensor, and have each caller in sight convert it back."""
    program, scope = target.program, TermScope(target.program, summary.facts)
    results = [
        found for site, value in summary.facts.returns for found in _results(site, value, ())
    ]
    ways: dict[ResultPath, list[_WayBack]] = {}
    steps: list[Step] = []
    for path, site, value in results:
        if any(ungatherable(program, value)):
            edits, way = _as_tensor(program, site, value, scope.term(value))
            ways.setdefault(path, []).append(way)
            steps.append((site.file, edits))
    for path, found in ways.items():
        on_this_path = [other for other, _, _ in results if other == path[: len(other)]]
        if len(found) < len(on_this_path) or len(set(found)) > 1:
            raise NoFixError("forward's `return` statements differ")
        for call in callers.every_call(program, summary):
            for site in callers.where_taken(call.site, path):
                steps += _convert_back(site, found[0])
    note = (
        "Return a tensor, and convert it back after each call. A caller that dpfix cannot see "
        "will get the tensor. A mean is exact only if the GPUs' shares are equal."
    )
    return target.fix("unsafe", note, steps)


def _results(
    site: Site, value: Value, path: ResultPath
) -> Iterator[tuple[ResultPath, Site, Value]]:
    """Take a result apart, and find the expression for each of its values."""
    node = where_bound(site).node if type(value) is Items else site.node
    parts: list[tuple[object, ast.expr | None]] = []
    if type(value) is Items and value.kind == "dict":
        keys = [constant_of(key) for key in value.keys]
        parts = [(key, _stored_under(site, node, key)) for key in keys if keys.count(key) == 1]
    elif type(value) is Items and value.exact and isinstance(node, ast.Tuple | ast.List):
        parts = list(enumerate(node.elts))
    if type(value) is Items and len(parts) == len(value.members) and all(n for _, n in parts):
        for (key, part), member in zip(parts, value.members, strict=True):
            assert part
            yield from _results(site.at(part), member, (*path, key))
    else:
        yield path, site, value


def _stored_under(site: Site, made: ast.AST, key: object) -> ast.expr | None:
    """Find the value in `{key: value}`, `dict(key=value)` or `result[key] = value`."""
    if isinstance(made, ast.Dict):
        found = [v for k, v in zip(made.keys, made.values, strict=True) if syntax.literal(k) == key]
    else:
        is_a_dict = syntax.last_name(getattr(made, "func", None)) in ("dict", "OrderedDict")
        found = [k.value for k in getattr(made, "keywords", ()) if k.arg == key and is_a_dict]
    if isinstance(site.node, ast.Name) and site.function:
        for use in site.function.mentions(site.node.id):
            if isinstance(use.parent, ast.Subscript) and syntax.literal(use.parent.slice) == key:
                statement = use.parents[-2]
                if isinstance(statement, ast.Assign) and statement.targets == [use.parent]:
                    found.append(statement.value)
                elif isinstance(statement, ast.AugAssign) and statement.target is use.parent:
                    return None
    return found[0] if len(found) == 1 and key is not ... else None


def _as_tensor(
    program: Program, site: Site, value: Value, term: Term
) -> tuple[list[Edit], _WayBack]:
    if not isinstance(value, Plain | Tensor) or not isinstance(site.node, ast.expr):
        raise NoFixError(f"no one tensor can stand for the value on {line_of(site)}")
    if type(value) is Tensor and value.tag == "distribution":
        return _parameters_of(site, term), _WayBack(distribution=term.function)
    kind = value.kind if type(value) is Plain else "tensor"
    way = _WayBack(_BACK_TO.get(kind) or _merged_number(term, site))
    return _left_on_gpu(site, term) or _sent_to_gpu(program, site, kind), way


def _convert_back(site: Site, way: _WayBack) -> list[Step]:
    if not way.distribution:
        return [callers.convert(site, "", way.suffix)]
    cls, imports = spelling.spell(site, f"torch.distributions.{way.distribution}")
    fields = _DISTRIBUTIONS[way.distribution]
    opening = f"{cls}({fields[0]}=" if len(fields) == 1 else f"{cls}(**"
    return [(site.file, imports), callers.convert(site, opening, ")")]


def _parameters_of(site: Site, term: Term) -> list[Edit]:
    """Replace a distribution with its one parameter, or with a dict of several."""
    fields, source, node = _DISTRIBUTIONS.get(term.function), site.file.source, site.node
    assert isinstance(node, ast.expr)
    if fields and len(fields) == 1:
        given = syntax.keyword(node, fields[0]) if isinstance(node, ast.Call) else None
        if given and syntax.is_pure(given) and term.site and term.site.node is node:
            return rewrite.replace(source, node, source.segment(given))
        return rewrite.append(source, node, f".{fields[0]}")
    if fields is None or not syntax.is_pure(node):
        raise NoFixError(f"the distribution's parameters are not at hand on {line_of(site)}")
    name = source.segment(node)
    pairs = ", ".join(f"{spelling.string(site, field)}: {name}.{field}" for field in fields)
    return rewrite.replace(source, node, f"{{{pairs}}}")


def _left_on_gpu(site: Site, term: Term) -> list[Edit]:
    """Take out the conversion that made a result of a GPU tensor, if there is one."""
    source, made = site.file.source, _only_made_for(site)
    if term.function in ("python float", "python int") and term.site and term.site.node is made:
        tensor = term.inputs[0][0] if type(term.operands[0].value) is Tensor else None
    else:
        tensor = _before_the_host(made)
    if not isinstance(tensor, ast.Call | ast.Name | ast.Attribute | ast.Subscript):
        return []
    keeps_gradient = type(term.value) is Tensor and not syntax.calls_in(made, "detach")
    suffix = "" if keeps_gradient or syntax.last_name(tensor) == "data" else ".detach()"
    return rewrite.replace(source, made, source.segment(tensor) + suffix)


def _sent_to_gpu(program: Program, site: Site, kind: str) -> list[Edit]:
    source, node, anchor = site.file.source, site.node, anchor_for(program, [Context(site)])
    assert isinstance(node, ast.expr)
    if anchor is None or kind == "data":
        raise NoFixError(f"no one tensor can stand for the value on {line_of(site)}")
    if kind == "tensor":
        return rewrite.append(source, node, f".to({anchor}.device)")
    factory, imports = spelling.spell(
        site, "torch.tensor" if kind == "number" else "torch.as_tensor"
    )
    return imports + rewrite.surround(source, node, f"{factory}(", f", device={anchor}.device)")


def _merged_number(term: Term, site: Site) -> str:
    """Return the calls that make one number of the replicas' numbers."""
    kind, node = reduction_of(term).kind, where_bound(site).node
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):  # `correct / len(labels)`
        divisor = where_bound(site.at(node.right)).node
        if isinstance(divisor, ast.expr) and syntax.size_query(divisor)[1] == 0:
            kind = "mean"
    # A constant's copies are equal, and unlike `mean`, `max` takes integers.
    method = {"constant": "max", "masked": "mean"}.get(kind, kind)
    if method not in ("sum", "max", "min", "mean"):
        raise NoFixError(f"nothing shows how to merge the GPUs' numbers on {line_of(site)}")
    return f".{method}().item()"


def _only_made_for(site: Site) -> ast.expr:
    """Return the expression that a variable was given, if nothing but this place reads it."""
    node, made = site.node, where_bound(site).node
    assert isinstance(node, ast.expr) and isinstance(made, ast.expr)
    is_a_variable = isinstance(node, ast.Name) and site.function is not None
    uses = site.function.mentions(syntax.last_name(node)) if site.function and is_a_variable else []
    is_direct = any(getattr(use.parent, "value", None) is made for use in uses)
    return made if len(uses) == 2 and is_direct else node


def _before_the_host(node: ast.expr) -> ast.expr | None:
    """Return `x` for `x.detach().cpu().numpy()`."""
    tensor = node
    while (
        isinstance(tensor, ast.Call)
        and isinstance(tensor.func, ast.Attribute)
        and tensor.func.attr in _TO_THE_HOST
    ):
        tensor = tensor.func.value
    is_sent = any(syntax.last_name(call.func) == "cpu" for call in syntax.calls_in(tensor))
    return None if tensor is node or is_sent else tensor
