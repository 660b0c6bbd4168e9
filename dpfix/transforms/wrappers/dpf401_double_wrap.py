"""DPF401: DataParallel applied twice, or nested."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dpfix.analysis.domain.conditions import exclude_each_other
from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.values import Site, Wrapper, options, wrappers_in
from dpfix.analysis.libraries.distributed.parallel import wraps_in
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.modules.uses import has_unseen_callers
from dpfix.analysis.queries.wrappers.checkpoint_keys import LOAD
from dpfix.analysis.queries.wrappers.wrapping import contents, uses_one_gpu
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.edits import members, rewrite
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF401"


def check(target: Target) -> Iterable[Diagnostic]:
    by_node: dict[ast.AST, list[Wrapper]] = defaultdict(list)
    for wrapper in (wrapper for facts in target.scripts for wrapper in wraps_in(facts)):
        by_node[wrapper.site.node].append(wrapper)
    twice = [
        d
        for group in by_node.values()
        if target.holds(group[0].site) and (d := _twice(target, group))
    ]
    nested = [d for group in by_node.values() for d in _nested(target, group[0])]
    return once_per_node([*twice, *nested])


def _twice(target: Target, group: list[Wrapper]) -> Diagnostic | None:
    site = group[0].site
    earlier = [inner for wrapper in group for inner in wrappers_in(wrapper.inner)]
    # On one GPU the outer wrapper only passes the call on.
    if not earlier or all(uses_one_gpu(wrapper) for wrapper in group):
        return None
    always = all(type(wrapper.inner) is Wrapper for wrapper in group) and not _has_other_callers(
        target, group
    )
    edits = (_remove(target, site) if always else None) or _guard(target, site)
    risk = _risk(target, group, earlier)
    note = "Remove the second wrap." if always else "Wrap only a model that is not wrapped yet."
    note += " Checkpoint keys lose one `module.` prefix."
    return target.report(
        CODE,
        site,
        "the model is already wrapped in DataParallel",
        related=[(wrapper.site, "first wrapped here") for wrapper in earlier],
        fix=Fix("unsafe" if risk else "safe", f"{note} {risk}".strip(), tuple(edits))
        if edits
        else None,
        advice=""
        if edits
        else "Wrap the model once, or test `isinstance(model, nn.DataParallel)` first.",
    )


def _has_other_callers(target: Target, group: list[Wrapper]) -> bool:
    """Whether the wrapped value is an argument that some call out of sight supplies."""
    site = group[0].site
    function = site.function
    assert isinstance(site.node, ast.Call)
    argument = syntax.argument(site.node, 0, "module")
    if function is None or not isinstance(argument, ast.Name):
        return isinstance(argument, ast.Attribute)
    if all(parameter.arg != argument.id for parameter in function.parameters):
        return False
    seen: set[ast.AST] = {wrapper.site.caller.node for wrapper in group if wrapper.site.caller}
    return has_unseen_callers(target.program, function, seen)


def _options_of(wrapper: Wrapper) -> list[str]:
    call = wrapper.site.node
    assert isinstance(call, ast.Call)
    given = [
        syntax.argument(call, i + 1, name)
        for i, name in enumerate(("device_ids", "output_device", "dim"))
    ]
    return [syntax.last_name(node) or ast.unparse(node) if node else "" for node in given]


def _risk(target: Target, group: list[Wrapper], earlier: list[Wrapper]) -> str:
    if any(_options_of(wrapper) != _options_of(group[0]) for wrapper in earlier):
        return "The two wraps have different arguments."
    if any(wrapper.passes_reads_on for wrapper in group):
        return "The second wrapper lets other code read the model's attributes."
    files = dict.fromkeys(wrapper.site.file for wrapper in (*group, *earlier))
    unwraps = (use for file in files for _, use in target.program.references(file, "module"))
    reaches_through = any(syntax.last_name(use.receiver) == "module" for use in unwraps)
    strings = (string for file in files for _, string in target.program.strings(file, "module"))
    names_both = any("module.module" in str(syntax.literal(string.node)) for string in strings)
    if (
        reaches_through
        or names_both
        or any(facts.has(Happening.DOUBLE_UNWRAP) for facts in target.scripts)
    ):
        return "Other code reaches through both wrappers."
    loaded = (
        v for facts in target.scripts for load in facts.of(LOAD) for v in options(load.receiver)
    )
    if any(value in group for value in loaded):
        return "A checkpoint is loaded into the outer wrapper, and its keys would no longer match."
    return ""


def _rebinding(target: Target, site: Site) -> tuple[ast.Assign, ast.AST] | None:
    """The statement `m = DataParallel(m)` and its parent, if that is what the site is."""
    call = site.node
    assert isinstance(call, ast.Call)
    *_, parent, statement = syntax.parents_of(target.source, call)
    argument = syntax.argument(call, 0, "module")
    if (
        isinstance(statement, ast.Assign)
        and argument
        and rewrite.stands_alone(target.source, statement)
    ) and [ast.unparse(name) for name in statement.targets] == [ast.unparse(argument)]:
        return statement, parent
    return None


def _remove(target: Target, site: Site) -> list[Edit] | None:
    source = target.source
    if rebinding := _rebinding(target, site):
        statement, parent = rebinding
        if len(members.block_of(source, statement)) > 1:
            return rewrite.remove_statement(source, statement)
        if isinstance(parent, ast.If) and not parent.orelse and _is_removable(target, parent):
            return rewrite.remove_statement(source, parent)
        return None
    return _unwrap(target, site)


def _is_removable(target: Target, branch: ast.If) -> bool:
    """An `if` that would be empty can go, unless it has a comment, an effect or no siblings."""
    text = syntax.lines_text(target.source, branch)
    calls = {
        syntax.last_name(node.func) for node in ast.walk(branch.test) if isinstance(node, ast.Call)
    }
    parent = syntax.parents_of(target.source, branch)[-1]
    body = getattr(parent, "body", [])
    has_siblings = branch in body and len(body) > 1
    return has_siblings and "#" not in text and calls <= {"device_count", "is_available", "len"}


def _unwrap(target: Target, site: Site) -> list[Edit] | None:
    assert isinstance(site.node, ast.Call)
    argument = syntax.argument(site.node, 0, "module")
    if not isinstance(argument, ast.Name | ast.Attribute | ast.Call | ast.Subscript):
        return None
    (start, end), (inner_start, inner_end) = (
        target.source.span(site.node),
        target.source.span(argument),
    )
    return [Edit(start, inner_start, ""), Edit(inner_end, end, "")]


def _guard(target: Target, site: Site) -> list[Edit] | None:
    source, call = target.source, site.node
    assert isinstance(call, ast.Call)
    argument = syntax.argument(call, 0, "module")
    if argument is None or not syntax.is_pure(argument):
        return None
    model = source.segment(argument)
    test = f"isinstance({model}, {source.segment(call.func)})"
    rebinding = _rebinding(target, site)
    if (
        rebinding
        and isinstance(branch := rebinding[1], ast.If)
        and branch.body == [rebinding[0]]
        and not branch.orelse
    ):
        is_loose = isinstance(branch.test, ast.IfExp) or isinstance(
            getattr(branch.test, "op", None), ast.Or
        )
        return rewrite.surround(
            source, branch.test, "(" * is_loose, ")" * is_loose + f" and not {test}"
        )
    is_whole = isinstance(syntax.parents_of(source, call)[-1], ast.Assign | ast.Return)
    return rewrite.surround(
        source, call, "(" * (not is_whole) + f"{model} if {test} else ", ")" * (not is_whole)
    )


def _nested(target: Target, outer: Wrapper) -> Iterator[Diagnostic]:
    if uses_one_gpu(outer):
        return
    direct = options(outer.inner)
    for inner in contents(target.program, outer.inner):
        if type(inner) is Wrapper and inner not in direct and target.holds(inner.site):
            if exclude_each_other(inner.site.branch, outer.site.branch):
                continue
            edits = _remove(target, inner.site)
            note = (
                "Remove the inner wrap. Its `module.` leaves the checkpoint keys, "
                "and `.module` stops working."
            )
            yield target.report(
                CODE,
                inner.site,
                "this wrapper ends up inside another DataParallel",
                related=[(outer.site, "the outer wrap")],
                fix=Fix("unsafe", note, tuple(edits)) if edits else None,
                advice="Wrap only the outermost module.",
            )


RULE = Rule(
    code=CODE,
    name="double-wrap",
    summary="DataParallel is applied twice, or to a model that contains a wrapper.",
    why=(
        "The outer wrapper sends a copy of the inner one to each GPU. Each copy then tries to "
        "replicate from the first GPU, where its weights no longer are."
    ),
    fix_safety=(
        "Safe, though checkpoint keys lose one `module.` prefix. The wrap is guarded with "
        "`isinstance` if only some paths wrap twice. Unsafe when the wraps differ, when code "
        "uses `.module.module`, when a checkpoint is loaded into the outer wrapper, and for a "
        "nested wrapper."
    ),
    before="""\
model = nn.DataParallel(nn.Linear(4, 2).cuda())
model = nn.DataParallel(model)
""",
    after="""\
model = nn.DataParallel(nn.Linear(4, 2).cuda())
""",
    check=check,
)
