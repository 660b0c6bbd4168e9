"""Gives a model's training calls a second, wrapped handle, and leaves its variable bare."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.values import Plain, Site
from dpfix.analysis.graph.control import innermost_loop
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.analysis.queries.training.trained_models import TrainingCall
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.edits.attempts import Step

_HELPER = "on_all_gpus"
_SUMMARY = "Splits each batch between the GPUs, if the model is on one of several."


@dataclass(slots=True)
class _Handle:
    """A variable for a wrapped model, and the statement before which it is assigned."""

    name: str
    model: ast.expr
    before: ast.stmt


def wrapped_handles(calls: list[TrainingCall], *, shares_helper: bool = True) -> list[Step]:
    """Return the edits that wrap a model for these calls.

    A model whose wrapper a later fix will change must not share the function that wraps.
    """
    by_file: dict[File, dict[ast.AST, TrainingCall]] = {}
    for call in calls:
        by_file.setdefault(call.site.file, {})[call.site.node] = call
    return [
        (file, list(_in_file(file, list(own.values()), shares_helper)))
        for file, own in by_file.items()
    ]


def _in_file(file: File, calls: list[TrainingCall], shares_helper: bool) -> Iterator[Edit]:
    source = file.source
    calls.sort(key=lambda call: source.span(call.callee))
    helper, definition = _helper(file, calls[0].site, "" if shares_helper else _stem(calls[0]))
    yield from definition
    handles: list[_Handle] = []
    for call in calls:
        model, func = call.callee, call.event.node.func
        places = [] if _is_replaced_elsewhere(call) else list(_places(file, model))
        wrap = f"{helper}({source.segment(model)})"
        handle = next((h for h in handles if _serves(file, h, model)), None)
        if handle is None and places:
            handle = _Handle(_free_name(file, call), model, places[-1])
            handles.append(handle)
            start = _start_with_comments(file, handle.before)
            indent = rewrite.indentation(source, handle.before)
            yield Edit(start, start, f"{indent}{handle.name} = {wrap}\n")
        yield from rewrite.replace(source, func, handle.name if handle else wrap)
        yield from (Edit(*span, "") for span in _keywords_to_drop(call))


def _places(file: File, model: ast.expr) -> Iterator[ast.stmt]:
    """Find the statements before which a call's handle may be made, from the innermost outward."""
    parents = syntax.parents_of(file.source, model)
    statement = syntax.statement_among(parents)
    within = parents[parents.index(statement) :]
    # These bind names of their own, or may skip the call.
    if not syntax.is_pure(model) or not all(
        isinstance(node, ast.expr | ast.keyword | ast.Assign | ast.AugAssign | ast.AnnAssign)
        and not isinstance(node, ast.Lambda | ast.IfExp | ast.BoolOp)
        and not hasattr(node, "generators")
        for node in within[isinstance(statement, ast.Expr | ast.Return) :]
    ):
        return
    if rewrite.stands_alone(file.source, statement):
        yield statement
    for parent in reversed(parents[1 : parents.index(statement)]):
        if isinstance(parent, ast.FunctionDef | ast.ClassDef) or _changes(parent, model):
            return
        if isinstance(parent, ast.If | ast.Try) and not _is_used_before(file, parent, model):
            return
        if isinstance(parent, ast.For | ast.While):
            yield parent


def _is_used_before(file: File, statement: ast.stmt, model: ast.expr) -> bool:
    """Return whether code such as `model.train()` shows that the model exists on every path."""
    return any(
        isinstance(node, ast.Attribute | ast.Call)
        and syntax.same_code(node.value if isinstance(node, ast.Attribute) else node.func, model)
        for earlier in _earlier(file, statement)
        if not hasattr(earlier, "body")
        for node in ast.walk(earlier)
    )


def _earlier(file: File, statement: ast.stmt) -> Iterator[ast.stmt]:
    """Find the statements of a function that always run before this one."""
    chain = (*syntax.parents_of(file.source, statement), statement)
    for parent, child in zip(chain[-2::-1], chain[::-1], strict=False):
        for block in (getattr(parent, part, ()) for part in ("body", "orelse", "finalbody")):
            if child in block:
                yield from block[: block.index(child)]
        if isinstance(parent, ast.FunctionDef):
            return


def _changes(code: ast.AST, model: ast.expr) -> bool:
    """Return whether code may give the model's variable another value, or move the model."""
    names = syntax.identifiers(model)
    for node in ast.walk(code):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            stored = node.value if isinstance(node, ast.Subscript) else node
            if syntax.last_name(stored) in names:
                return True
        elif isinstance(node, ast.Attribute) and node.attr in ("to", "cuda", "cpu"):
            if syntax.last_name(node.value) in names:
                return True
    return False


def _is_replaced_elsewhere(call: TrainingCall) -> bool:
    """Return whether a function that a loop calls may give `self.net` or a global a new model."""
    name = syntax.last_name(call.callee)
    return any(
        use.is_store and (use.receiver or name in frame.global_names) and innermost_loop(site)
        for site, frame in call.run.frames.items()
        if frame.function
        for use in frame.function.mentions(name)
    )


def _serves(file: File, handle: _Handle, model: ast.expr) -> bool:
    """Return whether an earlier handle is always there at a call, and still holds its model."""
    parents = syntax.parents_of(file.source, model)
    statement = syntax.statement_among(parents)
    scope = max((n for n, p in enumerate(parents) if isinstance(p, syntax.FunctionNode)), default=0)
    passed = [*_earlier(file, statement), *parents[scope:]]
    if not syntax.same_code(handle.model, model) or handle.before not in passed:
        return False
    if any(hasattr(parent, "generators") for parent in parents):
        return False
    # A notebook's cells may be run again in any order, with a new model.
    cell, span = file.source.document.cell, file.source.span
    if cell(span(handle.before)[0]) != cell(span(model)[0]):
        return False
    since = (n for n in passed if isinstance(n, ast.stmt) and n.lineno >= handle.before.lineno)
    return not any(_changes(node, model) for node in since)


def _stem(call: TrainingCall) -> str:
    """Make a name from all the words of a model's expression, so that no two models share one."""
    words = re.findall(r"\w+", ast.unparse(call.callee))
    function = call.site.function
    if words[0] == "self" and not (function and words[1:2] and words[1] in function.local_names):
        del words[0]
    return "_".join(word.strip("_") for word in words) or "model"


def _free_name(file: File, call: TrainingCall) -> str:
    name, function = f"parallel_{_stem(call)}", call.site.function
    while name in file.bindings or file.mentions(name, function.node if function else None):
        name += "_"
    return name


def _start_with_comments(file: File, statement: ast.stmt) -> int:
    """Return the offset of a statement's line, or of the comments right above it."""
    source, line = file.source, syntax.first_line(statement) - 1
    others = syntax.statements(syntax.parents_of(source, statement)[-1])
    ends = (other.end_lineno or 0 for other in others if isinstance(other, ast.stmt))
    floor = max((end for end in ends if end <= line), default=0)
    while line > floor and source.text[source.line_starts[line - 1] :].lstrip(" \t")[:1] == "#":
        line -= 1
    return source.line_starts[line]


def _helper(file: File, site: Site, only_for: str) -> tuple[str, list[Edit]]:
    """Return the name of the function that wraps, and the edits that define it."""
    source = file.source
    top = syntax.parents_of(source, site.node)[1]
    assert isinstance(top, ast.stmt)
    for node in () if only_for else file.definitions:
        is_helper = node.name.rstrip("_") == _HELPER and ast.get_docstring(node) == _SUMMARY
        if is_helper and node.lineno < top.lineno:
            return node.name, []
    name = f"{only_for}_{_HELPER}" if only_for else _HELPER
    while name in file.bindings or file.mentions(name):
        name += "_"
    at = _home(file, top)
    outside = Site(file, at)
    wrapper, imports = spelling.spell(outside, "torch.nn.DataParallel")
    count, more = spelling.spell(outside, "torch.cuda.device_count")
    step = _indentation_step(file, site)
    lines = [
        f'"""{_SUMMARY}"""',
        f"device, count = next(model.parameters()).device, {count}()",
        f"if device.type != {spelling.string(outside, 'cuda')} or count < 2:",
        f"{step}return model",
        "others = [index for index in range(count) if index != device.index]",
        f"return {wrapper}(model, device_ids=[device.index] + others)",
    ]
    start = _start_with_comments(file, at)
    is_a_cell = any(start == first for first, _ in source.document.cell_ranges)
    blank = len(source.text[:start]) - len(source.text[:start].rstrip("\n")) - 1
    gap = "" if is_a_cell or not start else "\n" * max(2 - blank, 0)
    text = f"{gap}def {name}(model):\n" + "".join(f"{step}{line}\n" for line in lines) + "\n\n"
    return name, [*imports, *more, Edit(start, start, text)]


def _home(file: File, top: ast.stmt) -> ast.stmt:
    """Choose the statement that the helper goes before: a function, in the cell that trains."""
    source = file.source
    cell = source.document.cell(source.span(top)[0])
    imports = (s.lineno for s in source.tree.body if isinstance(s, ast.Import | ast.ImportFrom))
    imported = max((line for line in imports if line < top.lineno), default=0)
    functions = (
        node
        for node in file.definitions
        if isinstance(node, ast.FunctionDef) and imported < node.lineno < top.lineno
        if source.document.cell(source.span(node)[0]) == cell
    )
    return top if isinstance(top, ast.FunctionDef | ast.ClassDef) else next(functions, top)


def _indentation_step(file: File, site: Site) -> str:
    blocks = syntax.parents_of(file.source, site.node)[2:]
    first = next((block for block in blocks if isinstance(block, ast.stmt)), None)
    return (rewrite.indentation(file.source, first) if first else "") or "    "


def unsplit_keywords(call: TrainingCall) -> list[str]:
    """Find keywords like `train` in `model(x, train=True)` that cannot be passed by position.

    Such a call reaches every GPU, even those for which a short batch has left no rows.
    """
    is_harmless = _has_split_keywords(call) or _keywords_to_drop(call)
    return [] if is_harmless else list(call.event.arguments.named)


def _has_split_keywords(call: TrainingCall) -> bool:
    return any(type(value) is not Plain for _, value in call.event.arguments.named.values())


def _keywords_to_drop(call: TrainingCall) -> list[tuple[int, int]]:
    """Return the spans of each `name=`, if all are plain data that can go by position."""
    node, given = call.event.node, call.event.arguments
    forward = call.run.program.entry(call.model.cls) if call.model.cls else None
    if not forward or given.open_ended or _has_split_keywords(call):
        return []
    following = [parameter.arg for parameter in forward.positional[len(given.positional) + 1 :]]
    if [keyword.arg for keyword in node.keywords] != following[: len(node.keywords)]:
        return []
    source = call.site.file.source
    starts = (source.span(keyword)[0] for keyword in node.keywords)
    return [(start, source.text.index("=", start) + 1) for start in starts]
