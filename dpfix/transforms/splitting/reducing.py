"""Merges the GPUs' values of a scalar into the one that the whole batch would have given."""

import ast
from dataclasses import dataclass, field

from dpfix.analysis.domain.values import Site, Tensor, Wrapper, force
from dpfix.analysis.graph.calls import named_arguments
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.per_gpu import Output
from dpfix.analysis.queries.wrappers.wrapping import called_paths
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, signatures, spelling
from dpfix.transforms.edits.attempts import NoFixError

_HELPERS = {
    "mean_over_samples": ("batch", "samples", "len(part)", ""),
    # The mean of a GPU that counts nothing is NaN.
    "mean_over_counted": ("counted", "counted items", "part.sum().item()", "[counts > 0]"),
}
"""For each weighted mean: its parameter, what it counts, how, and which GPUs it keeps."""


@dataclass(frozen=True, slots=True)
class Merge:
    """The code that goes around the GPUs' values, and what to tell the user."""

    after: str
    note: str
    risk: str = field(default="", compare=False)
    helper: str = ""

    @property
    def before(self) -> str:
        return self.helper and f"{self.helper}("


def merge_for(output: Output, site: Site) -> Merge:
    """Choose how to merge an output at `site`."""
    kind = output.reduction.kind
    if kind == "mixed":
        raise NoFixError("no one reduction is right")
    if kind in ("sum", "max", "min"):
        return Merge(f".{kind}()", f"Take the `{kind}` of the GPUs' values.")
    if weighted := _weighted_mean(output, site):
        return weighted
    risk = ""
    if kind == "unknown":
        risk = "That is right only if forward takes a plain mean. A summed loss needs `.sum()`."
    elif kind == "masked" or (kind == "mean" and output.uneven_batch):
        risk = "The GPUs count different numbers of items, so the result is not exact."
    return Merge(".mean()", "Take the `mean` of the GPUs' values.", risk)


def _weighted_mean(output: Output, site: Site) -> Merge | None:
    """Weigh each GPU's mean by its number of items, if those can be counted at `site`."""
    reduction, call = output.reduction, output.call
    if site.file is not call.site.file or site.function is not call.site.function:
        return None
    if reduction.kind == "masked" and (counted := reduction.counted) and output.has_samples_first:
        argument = _spelled(output, counted.argument, counted.parameter, site)
        subscripts = counted.subscripts.replace("'", spelling.string(site, "")[0])
        helper, weights = "mean_over_counted", argument and argument + subscripts + counted.test
        risk = "If forward divides by a count of zero, the gradients are still NaN."
    elif reduction.kind == "mean" and output.uneven_batch:
        helper, weights = "mean_over_samples", _a_batch(output, site)
        risk = "On one GPU the result may differ by rounding."
    else:
        return None
    if not weights or syntax.f_string_around(site.file.source, site.node):
        return None
    note = f"Weigh each GPU's value by its number of {_HELPERS[helper][1]}."
    return Merge(f", {weights})", note, risk, helper)


def _a_batch(output: Output, site: Site) -> str:
    """Return code for any tensor that the call splits."""
    assert type(output.call.receiver) is Wrapper
    for path in called_paths(output.share.scope.program, output.call.receiver):
        for name, node, value in named_arguments(output.call, path.entry):
            if type(force(value)) is Tensor and (code := _spelled(output, node, name, site)):
                return code
    return ""


def _spelled(output: Output, node: ast.expr, parameter: str, site: Site) -> str:
    """Return code that gives an argument of the call again at `site`. Empty if there is none."""
    call, key = output.call, ""
    if isinstance(node, ast.Starred) and node not in call.node.args:  # `model(**batch)`
        node, key = node.value, f"[{spelling.string(site, parameter)}]"
    while isinstance(node, ast.Call) and syntax.last_name(node.func) in ("to", "cuda", "long"):
        node = getattr(node.func, "value", node.func)
    scope = site.function.node if site.function else None
    is_rebound = any(
        use.is_store and call.site.node.lineno <= use.node.lineno < site.node.lineno
        for name in syntax.identifiers(node)
        for use in site.file.mentions(name, scope)
    )
    read = node
    if isinstance(node, ast.Call) and syntax.last_name(node.func) in ("t", "transpose"):
        read = node.func  # A transpose is as cheap to repeat as a name.
    return site.file.source.segment(node) + key if syntax.is_pure(read) and not is_rebound else ""


def helper_for(merge: Merge, site: Site) -> list[Edit]:
    """Define the function that a weighted mean calls, ahead of the file's other definitions."""
    file, source = site.file, site.file.source
    if not merge.helper or merge.helper in file.bindings:
        return []
    parameter, what, count, kept = _HELPERS[merge.helper]
    statements = (s for s in source.tree.body if not isinstance(s, ast.Import | ast.ImportFrom))
    first = next(
        s
        for s in statements
        if isinstance(s, ast.FunctionDef | ast.ClassDef) or (s.end_lineno or 0) >= site.node.lineno
    )
    inner = (s.body[0] for s in file.definitions if s.body[0].lineno > s.lineno)
    indent = next((rewrite.indentation(source, statement) for statement in inner), "    ")
    counts = f"[{count} for part in {parameter}.chunk(means.numel())]"
    lines = [
        f"def {merge.helper}(means, {parameter}):",
        f'{indent}"""Merges the means of the GPUs, which differ in their number of {what}."""',
        f"{indent}counts = means.new_tensor({counts})",
        f"{indent}return (means * counts){kept}.sum() / counts.sum()",
    ]
    start = signatures.start_above(source, first)
    return [Edit(start, start, "\n".join(lines) + "\n\n\n")]
