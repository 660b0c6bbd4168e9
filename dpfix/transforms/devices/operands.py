"""Writes the moves of operands, with as few of them as will do."""

import ast
from dataclasses import dataclass
from keyword import iskeyword
from typing import Literal

from dpfix.analysis.domain.conditions import simple_tests
from dpfix.analysis.domain.values import Items, Site, Tensor, Value
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.devices.anchors import is_sure_tensor
from dpfix.source.edits import Edit
from dpfix.transforms.devices import distributions
from dpfix.transforms.devices.anchoring import Anchor
from dpfix.transforms.devices.plan import Plan
from dpfix.transforms.edits import members, rewrite, signatures, spelling

Guard = Literal["", "none", "other"]
"""What else a value may be than a tensor."""

_MAY_SKIP_A_PART = (
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    *(ast.Lambda, ast.IfExp, ast.BoolOp),
)
_BIND_TIGHTER = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.Attribute, ast.Subscript, ast.Starred, ast.comprehension, ast.FormattedValue),
)
_READS_WORTH_A_LOCAL = 3


@dataclass(frozen=True, slots=True)
class Movable:
    """An expression to move, and its value on each way that leads to it."""

    site: Site
    values: list[Value]
    anchor: Anchor
    guard: Guard = ""
    is_written: bool = False
    """Whether the operation changes it in place, so that a moved copy has to take its name."""


def operand_guard(values: list[tuple[Value, Site]], is_doubtful: bool) -> Guard:
    """Return what an operand may be instead of a tensor."""
    kinds = {"other"} if is_doubtful else set()
    for value, site in values:
        if type(value) is Tensor:
            is_unproved = value.subject and not value.subject.is_tensor(site.branch)
            kinds.add("other" if is_unproved else value.otherwise)
    if "other" in kinds:
        return "other"
    return "none" if "none" in kinds and not all(_is_not_none(s) for _, s in values) else ""


def _is_not_none(site: Site) -> bool:
    """Whether it has been tested, or the statement would fail on None anyway."""
    parents = syntax.parents_of(site.file.source, site.node)
    statement = _statement_of(site)
    is_looked_into = any(
        isinstance(node, ast.Attribute | ast.Subscript) and syntax.same_code(node.value, site.node)
        for node in (
            ast.walk(statement) if statement and _is_unconditional(statement) else parents[-1:]
        )
    )
    return is_looked_into or any(
        isinstance(test, ast.Compare)
        and isinstance(test.ops[0], ast.IsNot if passed else ast.Is)
        and syntax.literal(test.comparators[0]) is None
        and syntax.same_code(test.left, site.node)
        for test, passed in simple_tests(site.branch)
    )


def _is_unconditional(statement: ast.stmt) -> bool:
    return not any(isinstance(node, _MAY_SKIP_A_PART) for node in ast.walk(statement))


def can_move(operand: Movable) -> bool:
    if operand.is_written and isinstance(operand.site.node, ast.Name):
        is_sure = all(is_sure_tensor(value, operand.site) for value in operand.values)
        return is_sure and _statement_of(operand.site) is not None
    return _in_line(operand) is not None


def move_operands(
    note: str, operands: list[Movable], *, keeps_the_original: bool = False
) -> Plan | None:
    """Plan the moves. With `keeps_the_original`, no variable is rebound to its moved copy."""
    plan, done = Plan(note), set[ast.AST]()
    in_order = sorted(operands, key=lambda o: (o.site.node.lineno, o.site.node.col_offset))
    edits: dict[ast.AST, list[Edit] | None] = {}
    for operand in in_order:
        if operand.site.node not in done:
            others = [other for other in in_order if other.site.node not in done]
            once = _once(_variable_behind(operand), others, keeps_the_original)
            edits[operand.site.node] = once[0] if once else _in_line(operand)
            done.update(other.site.node for other in (operand, *(once[1] if once else ())))
    for operand in operands:
        if (step := edits.get(operand.site.node, [])) is None:
            return None
        if step:
            plan.add(operand.site, step, operand.anchor)
    return plan


def _variable_behind(operand: Movable) -> Movable:
    """Return `table` for `table[:n].unsqueeze(0)`. A lookup stays, as it may pick few rows."""
    node = operand.site.node
    while True:
        if isinstance(node, ast.Subscript) and _is_a_range(node.slice):
            node = node.value
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in torch_api.RESHAPES:
            assert isinstance(node.func, ast.Attribute)
            node = node.func.value
        else:
            break
    value = operand.site.names.get(node.id) if isinstance(node, ast.Name) else None
    if node is operand.site.node or value is None or not is_sure_tensor(value, operand.site):
        return operand
    return Movable(operand.site.at(node), [value], operand.anchor)


def _is_a_range(index: ast.expr) -> bool:
    return all(isinstance(p, ast.Slice | ast.Constant) for p in getattr(index, "elts", [index]))


def _once(
    first: Movable, operands: list[Movable], keeps_the_original: bool
) -> tuple[list[Edit], list[Movable]] | None:
    """Return a move on a line of its own and the operands that it serves, if it is worth it."""
    site, node, function = first.site, first.site.node, first.site.function
    statement = _statement_of(site) if _are_tensors(first) else None
    if statement is None or function is None or not isinstance(node, ast.Name | ast.Attribute):
        return None
    # Every way to the rest of the block passes the new line.
    end = members.block_of(site.file.source, statement)[-1].end_lineno or 0
    later = [
        other
        for other in operands
        if other.site.function is function and statement.lineno <= other.site.node.lineno <= end
    ]
    if isinstance(node, ast.Name) and node.id in function.local_names:
        # What the moved variable then meets is the next pass's to mend.
        served = [other for other in later if _reads(other, node.id, first.values[0])]
        if first.is_written or (not keeps_the_original and (first.guard or len(served) > 1)):
            return _rebind(first, statement, node.id, first.guard), served
        return None
    served = [other for other in later if syntax.same_code(other.site.node, node)]
    guard = max(other.guard for other in served)
    name = syntax.last_name(node).strip("_")
    is_free = name.isidentifier() and not iskeyword(name)
    is_free = is_free and signatures.free_name(function, name) == name
    uses = function.mentions(syntax.last_name(node))
    is_stored = any(use.is_store and use.node.lineno >= statement.lineno for use in uses)
    if not is_free or is_stored or not syntax.is_pure(node) or first.is_written:
        return None
    if not guard and len(served) < _READS_WORTH_A_LOCAL:
        return None
    edits = _rebind(first, statement, name, guard)
    for other in served:
        edits += rewrite.replace(site.file.source, other.site.node, name)
    return edits, served


def _reads(operand: Movable, name: str, value: Value) -> bool:
    """Whether an operand is a variable with this value, or is computed from it."""
    site = operand.site
    return site.names.get(name) is value and any(
        isinstance(node, ast.Name) and node.id == name for node in ast.walk(site.node)
    )


def _are_tensors(operand: Movable) -> bool:
    return all(type(value) is Tensor and value.tag != "distribution" for value in operand.values)


def _in_line(operand: Movable) -> list[Edit] | None:
    """Move an operand within its own expression."""
    site, device, first = operand.site, operand.anchor.device, operand.values[0]
    node, source = site.node, site.file.source
    if not isinstance(node, ast.expr) or isinstance(node, ast.Starred):
        return None
    if type(first) is Tensor and first.tag == "distribution":
        return None if operand.guard == "other" else distributions.rebuilt(site, first, device)
    if all(type(value) is Items for value in operand.values):
        return _move_each(operand, node)
    if not _are_tensors(operand):
        return None
    if not operand.guard:
        return rewrite.append(source, node, f".to({device})")
    if not syntax.is_pure(node):
        return None
    text = source.segment(node)
    test, imports = _test_for(site, text, operand.guard)
    otherwise = text if operand.guard == "other" else "None"
    is_whole = not isinstance(syntax.parents_of(source, node)[-1], _BIND_TIGHTER)
    closing = f".to({device}) if {test} else {otherwise}" + ")" * (not is_whole)
    return imports + rewrite.surround(source, node, "(" * (not is_whole), closing)


def _move_each(operand: Movable, node: ast.expr) -> list[Edit] | None:
    """Move each member of a flat tuple or list of tensors, such as an LSTM's state."""
    site, device = operand.site, operand.anchor.device
    containers = [value for value in operand.values if type(value) is Items]
    kinds = {items.kind for items in containers}
    sure = all(is_sure_tensor(member, site) for items in containers for member in items.members)
    if (
        not sure
        or kinds not in ({"tuple"}, {"list"})
        or not isinstance(node, ast.Name | ast.Attribute | ast.Call)
    ):
        return None
    taken = syntax.identifiers(ast.parse(device))
    name = next(name for name in ("t", "part", "part_") if name not in taken)
    opening, closing = ("tuple(", ")") if kinds == {"tuple"} else ("[", "]")
    return rewrite.surround(
        site.file.source, node, f"{opening}{name}.to({device}) for {name} in ", closing
    )


def _statement_of(site: Site) -> ast.stmt | None:
    """Return the statement that always evaluates a site, if a line can be put before it."""
    parents = syntax.parents_of(site.file.source, site.node)
    statement = syntax.statement_among(parents)
    if any(isinstance(p, _MAY_SKIP_A_PART) for p in parents[parents.index(statement) :]):
        return None
    is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign | ast.Return)
    return statement if is_simple and rewrite.stands_alone(site.file.source, statement) else None


def _rebind(operand: Movable, statement: ast.stmt, name: str, guard: Guard) -> list[Edit]:
    """Insert `name = operand.to(device)` before a statement."""
    site, source, device = operand.site, operand.site.file.source, operand.anchor.device
    value = source.segment(site.node)
    if not guard:
        return rewrite.insert_before(source, statement, f"{name} = {value}.to({device})")
    test, imports = _test_for(site, name, guard)
    step = rewrite.indentation_step(source, statement)
    lines = [f"{name} = {value}"] if name != value else []
    lines += [f"if {test}:", f"{step}{name} = {name}.to({device})"]
    return imports + rewrite.insert_before(source, statement, *lines)


def _test_for(site: Site, code: str, guard: Guard) -> tuple[str, list[Edit]]:
    """Return the test that a guarded value is a tensor, and any import that it needs."""
    if guard == "none":
        return f"{code} is not None", []
    is_tensor, imports = spelling.spell(site, "torch.is_tensor")
    return f"{is_tensor}({code})", imports
