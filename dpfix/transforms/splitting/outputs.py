"""Makes forward return tensors for what cannot be gathered, and callers convert them back."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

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
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.computation import Term, TermScope
from dpfix.analysis.queries.batches.reductions import reduction_of
from dpfix.analysis.queries.devices.anchors import Context, anchor_for
from dpfix.analysis.runs.starts import Summary
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.edits.attempts import NoFixError, Step, line_of
from dpfix.transforms.splitting import callers
from dpfix.transforms.splitting.call_results import (
    Conversion,
    ResultPath,
    convert,
    where_bound,
    where_taken,
)

_TO_THE_HOST = ("item", "tolist", "numpy", "cpu", "detach")
_DISTRIBUTIONS = {
    **torch_api.DISTRIBUTION_ARGUMENTS,
    "Categorical": ("logits",),
    "Bernoulli": ("logits",),
}


@dataclass(frozen=True, slots=True)
class _Change:
    edits: list[Edit]
    suffix: str
    """What gives a caller the old value back."""
    distribution: str = ""


def describe(program: Program, value: Value) -> tuple[str, Site | None] | None:
    """What a value is and where it was made, if it cannot be gathered."""
    if type(value) is Plain and value.kind in ("number", "array"):
        return "a Python number" if value.kind == "number" else "a NumPy array", value.site
    if type(value) is Plain and value.kind == "data" and value.site:
        return "a list of Python numbers", value.site
    if type(value) is Tensor and value.tag == "distribution":
        return "a distribution", None
    if type(value) is Tensor:
        sent = next((origin.site for origin in value.origins if origin.kind == "sent"), None)
        return ("a CPU tensor", sent) if sent else None
    if type(value) is Object and not program.lineage(value.cls).external:
        return f"a `{value.cls.name}` object", value.site
    return None


def as_tensors(program: Program, summary: Summary) -> list[Step]:
    """Changes every such result, and every caller in sight."""
    scope = TermScope(program, summary.facts)
    results = [
        found for site, value in summary.facts.returns for found in _results(site, value, ())
    ]
    changes: dict[ResultPath, list[_Change]] = {}
    steps: list[Step] = []
    for path, site, value in results:
        if any(describe(program, leaf) for leaf in forced_leaves(value)):
            if (change := _change(site, scope.term(value))) is None:
                raise NoFixError(f"no one tensor can stand for the value on {line_of(site)}")
            changes.setdefault(path, []).append(change)
            steps.append((site.file, change.edits))
    for path, found in changes.items():
        on_this_path = [other for other, _, _ in results if other == path[: len(other)]]
        if len(found) < len(on_this_path) or len({(c.suffix, c.distribution) for c in found}) > 1:
            raise NoFixError("forward's `return` statements differ")
        for call in callers.every_call(program, summary):
            for site in where_taken(call.site, path):
                steps += _convert_back(site, found[0])
    return steps


def _convert_back(site: Site, change: _Change) -> list[Step]:
    if not change.distribution:
        return [convert(site, Conversion("", change.suffix))]
    cls, imports = spelling.spell(site, f"torch.distributions.{change.distribution}")
    fields = _DISTRIBUTIONS[change.distribution]
    opening = f"{cls}({fields[0]}=" if len(fields) == 1 else f"{cls}(**"
    return [(site.file, imports), convert(site, Conversion(opening, ")"))]


def _results(
    site: Site, value: Value, path: ResultPath
) -> Iterator[tuple[ResultPath, Site, Value]]:
    """Each value that is returned, with its expression."""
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
    """The value in `{key: value}`, `dict(key=value)` or `result[key] = value`."""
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


def _change(site: Site, term: Term) -> _Change | None:
    value, source, node = term.value, site.file.source, site.node
    if not isinstance(value, Plain | Tensor) or not isinstance(node, ast.expr):
        return None
    if type(value) is Tensor and value.tag == "distribution":
        return _parameters_of(site, term)
    kind = value.kind if type(value) is Plain else "tensor"
    suffix = {"array": ".cpu().numpy()", "data": ".tolist()", "tensor": ".cpu()"}.get(kind)
    suffix = suffix or _merged_number(term, where_bound(site))
    if suffix is None:
        return None
    made = _only_made_for(site)
    if term.function in ("python float", "python int") and term.site and term.site.node is made:
        tensor = term.inputs[0][0] if type(term.operands[0].value) is Tensor else None
    else:
        tensor = _before_the_host(made)
    if tensor is not None:
        (start, end), (inner_start, inner_end) = source.span(made), source.span(tensor)
        keeps_gradient = kind == "tensor" and not syntax.calls_in(made, "detach")
        is_detached = keeps_gradient or syntax.last_name(tensor) == "data"
        opening = source.text[start:inner_start]
        if (
            isinstance(tensor, ast.Call | ast.Name | ast.Attribute | ast.Subscript)
            and "#" not in opening
        ):
            edits = [
                Edit(start, inner_start, ""),
                Edit(inner_end, end, "" if is_detached else ".detach()"),
            ]
            return _Change([edit for edit in edits if edit.start < edit.end], suffix)
    anchor = anchor_for(term.scope.program, [Context(site)])
    if anchor is None or kind == "data":
        return None
    if kind == "tensor":
        return _Change(rewrite.append(source, node, f".to({anchor}.device)"), suffix)
    factory, imports = spelling.spell(
        site, "torch.tensor" if kind == "number" else "torch.as_tensor"
    )
    edits = rewrite.surround(source, node, f"{factory}(", f", device={anchor}.device)")
    return _Change(imports + edits, suffix)


def _merged_number(term: Term, made: Site) -> str | None:
    kind, node = reduction_of(term).kind, made.node
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):  # `correct / len(labels)`
        kind = "mean" if _counts_rows(made.at(node.right)) else kind
    if kind in ("sum", "max", "min"):
        return f".{kind}().item()"
    if kind == "constant":
        return ".max().item()"  # The copies are equal, and unlike `mean`, this takes integers.
    return ".mean().item()" if kind in ("mean", "masked") else None


def _counts_rows(site: Site) -> bool:
    size = where_bound(site).node
    return isinstance(size, ast.expr) and syntax.size_query(size)[1] == 0


def _only_made_for(site: Site) -> ast.expr:
    """The expression that a variable was given, if nothing but this place reads it."""
    node, made = site.node, where_bound(site).node
    assert isinstance(node, ast.expr) and isinstance(made, ast.expr)
    is_a_variable = isinstance(node, ast.Name) and site.function is not None
    uses = site.function.mentions(syntax.last_name(node)) if site.function and is_a_variable else []
    is_direct = any(getattr(use.parent, "value", None) is made for use in uses)
    return made if len(uses) == 2 and is_direct else node


def _before_the_host(node: ast.expr) -> ast.expr | None:
    """`x` in `x.detach().cpu().numpy()`."""
    tensor = node
    while (
        isinstance(tensor, ast.Call)
        and isinstance(tensor.func, ast.Attribute)
        and tensor.func.attr in _TO_THE_HOST
    ):
        tensor = tensor.func.value
    is_sent = any(syntax.last_name(call.func) == "cpu" for call in syntax.calls_in(tensor))
    return None if tensor is node or is_sent else tensor


def _parameters_of(site: Site, term: Term) -> _Change | None:
    fields, source, node = _DISTRIBUTIONS.get(term.function), site.file.source, site.node
    assert isinstance(node, ast.expr)
    if fields and len(fields) == 1:
        given = syntax.keyword(node, fields[0]) if isinstance(node, ast.Call) else None
        if given and syntax.is_pure(given) and term.site and term.site.node is node:
            return _Change(rewrite.replace(source, node, source.segment(given)), "", term.function)
        return _Change(rewrite.append(source, node, f".{fields[0]}"), "", term.function)
    if fields is None or not syntax.is_pure(node):
        return None
    name = source.segment(node)
    pairs = ", ".join(f"{spelling.string(site, field)}: {name}.{field}" for field in fields)
    return _Change(rewrite.replace(source, node, f"{{{pairs}}}"), "", term.function)
