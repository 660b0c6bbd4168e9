"""Which dim of a term counts the samples of a replica, also in a child's forward.

It looks back from one value, and needs no second run as `batch_trace.py` does. So it is cheap
enough to ask about every wrapped model.
"""

import ast

from dpfix.analysis.domain.values import Plain, Site, Tensor, constant_of, leaves
from dpfix.analysis.graph.calls import arguments_in
from dpfix.analysis.graph.terms import COMBINING, EITHER, MAX_STEPS, Term
from dpfix.analysis.graph.variables import latest_edge
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.tensors.sizes import sizes_in
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.reductions import KEEP_THE_VALUE

KEEP_THE_DIMS = KEEP_THE_VALUE | torch_api.ELEMENTWISE | {"clamp", "linear"}
_FOLLOWED = KEEP_THE_DIMS | {
    *("t", "transpose", "unsqueeze", "index", "mean", "sum", "flatten", "view", "reshape"),
    *("permute", "max"),
    *("matmul", "mm", "adaptive_avg_pool2d", "avg_pool2d", "max_pool2d"),
}


def batch_dim(
    term: Term, node: ast.expr | None, site: Site | None, steps: int = MAX_STEPS
) -> int | None:
    """The dim that counts this replica's samples. `node` gives the term to the step at `site`."""
    value, scope = term.value, term.scope
    if type(value) is not Tensor or not steps or value.rank == 0:
        return None
    if isinstance(node, ast.Attribute) and node.attr == "T" and term.operands:
        return {0: 1, 1: 0, None: None}.get(
            batch_dim(term.operands[0], node.value, site, steps - 1)
        )
    if value.axis and value.axis.argument:
        argument = value.axis.argument
        if scope.is_outermost:
            return value.axis.dim if argument.from_caller else None
        passed, given = scope.given.get(argument.name, (None, None))
        is_first = given is not None and batch_dim(given, passed, scope.called_at, steps - 1) == 0
        return value.axis.dim if is_first else None
    if site and _was_given_the_batch(term, node, site):
        return 0
    return _from_operands(term, steps - 1)


def _from_operands(term: Term, steps: int) -> int | None:
    """Work out the batch's dim from a step's operands, where the interpreter has lost it."""
    function, call = term.function, term.call
    if not term.inputs:
        return None
    node, first = term.inputs[0]
    if function in COMBINING:
        node, first = max(term.inputs, key=lambda operand: _is_varied(operand[1]))
    elif function == EITHER:
        return batch_dim(first, None, None, steps)
    elif function in ("index", "squeeze") and getattr(first.value, "tag", "") == "hidden":
        return 0  # One layer of a recurrent state.
    elif function == "cat" and first.operands:
        return batch_dim(first.operands[0], None, None, steps)
    dim = (
        batch_dim(first, node, term.site, steps)
        if function in _FOLLOWED or term.layer or function in COMBINING
        else None
    )
    if dim is None or call is None:
        return None
    if function in ("t", "transpose"):
        swapped = {call.constant("dim0", 0), call.constant("dim1", 1)}
        return 1 - dim if swapped == {0, 1} and dim < 2 else None
    if function == "permute":
        order = [constant_of(size) for size in sizes_in(call.arguments.positional[1:])]
        return order.index(dim) if dim in order else None
    if function == "unsqueeze":
        at = call.constant("dim")
        return dim + (0 <= at <= dim) if type(at) is int else None
    if function == "index":
        parts = getattr(getattr(call.site.node, "slice", None), "elts", [])
        if parts and syntax.literal(parts[0]) is None:
            return dim + 1
        return 0 if dim == 0 and parts and isinstance(parts[0], ast.Slice) else None
    if function in ("mean", "sum", "max", "flatten"):
        dims = [
            constant_of(leaf)
            for leaf in leaves(call["start_dim" if function == "flatten" else "dim"])
        ]
        return 0 if dim == 0 and all(type(d) is int and d != 0 for d in dims) else None
    if function in ("view", "reshape"):
        sizes = call.arguments.positional[1:]
        is_grouped = len(sizes) > 4 and constant_of(sizes[1][1]) == -1  # `view(group, -1, c, h, w)`
        return 0 if dim == 0 and sizes and (is_grouped or _counts_rows(*sizes[0])) else None
    return dim


def _counts_rows(node: ast.expr, size: object) -> bool:
    return syntax.size_query(node)[1] == 0 or (type(size) is Plain and size.role == "rows")


def _is_varied(term: Term) -> bool:
    return type(term.value) is Tensor and term.rank != 0 and not term.is_from_weights()


def _was_given_the_batch(term: Term, node: ast.expr | None, site: Site) -> bool:
    """Whether it is an unread layer's result for an input, and so has the batch first."""
    value = term.value
    if type(value) is not Tensor or term.function or term.argument or site.function is None:
        return False
    if isinstance(node, ast.Name):
        edge = latest_edge(site.at(node))
        node = edge.source.node if edge and isinstance(edge.source.node, ast.expr) else None
    while isinstance(node, ast.Attribute | ast.Subscript):  # `self.bert(ids).pooler_output`
        node = node.value
    if not (isinstance(node, ast.Call) and syntax.is_self(getattr(node.func, "value", node))):
        return False
    given = arguments_in(node)
    names = {argument.id for argument in given if isinstance(argument, ast.Name)}
    return not names.isdisjoint(parameter.arg for parameter in site.function.parameters[1:])
