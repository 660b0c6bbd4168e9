"""Turns a plain container of layers into a module container, if its uses allow that."""

import ast
import re
from dataclasses import dataclass, field

from dpfix.analysis import syntax, torch_api
from dpfix.analysis.program import Program
from dpfix.analysis.scopes import Class, File
from dpfix.analysis.syntax import Mention
from dpfix.analysis.uses import attribute_uses
from dpfix.analysis.values import (
    Attribute,
    Items,
    Module,
    Plain,
    Site,
    Tensor,
    Value,
    force,
    forced_leaves,
    options,
)
from dpfix.source.edits import Edit
from dpfix.transforms.fixes import rewrite, spelling

_ACCEPTS_ANY_SEQUENCE = {
    *("len", "enumerate", "zip", "reversed", "list", "tuple", "iter", "map", "filter", "sum"),
    *("print", "any", "all", "sorted", "chain", "bool", "set", "ModuleList", "ParameterList"),
    *("ModuleDict", "ParameterDict", "extend", "zip_longest"),
}
_LIST_ONLY_READS = {"index", "count", "copy"}
_ADDERS = {"append": 0, "insert": 1}
_METHODS = {
    "list": {"append", "insert", "extend"},
    "dict": {"items", "keys", "values", "update", "clear"},
}


class NotConvertibleError(Exception):
    """The message says why a module container would not work here."""


@dataclass(slots=True)
class Conversion:
    file: File
    levels: list[str]
    """The container class for each depth of nesting, from the outside in."""
    edits: list[Edit] = field(default_factory=list)


def convert(program: Program, cls: Class, attribute: Attribute) -> Conversion:
    """Raises `NotConvertibleError` where the result would not run."""
    lineage = program.lineage(cls)
    if lineage.torch_layer == "Sequential" or any(
        "self.children()" in c.text for c in lineage.classes
    ):
        raise NotConvertibleError("the module walks its children, and would find the container too")
    if lineage.declares(attribute.name):
        raise NotConvertibleError("the class has another member of that name")
    filled = [a for a in attribute.assignments if getattr(a.value, "kind", "") != "none"]
    conversion = Conversion(filled[0].site.file, _levels([a.value for a in filled]))
    for assignment in filled:
        if not assignment.initialised:
            raise NotConvertibleError("it is assigned before `super().__init__()`")
        node = assignment.site.node
        if (
            isinstance(node, ast.Assign)
            and len(node.targets) > 1
            or not isinstance(node, ast.Assign | ast.AnnAssign)
        ):
            raise NotConvertibleError("it is not assigned in a plain statement")
        assert node.value
        if isinstance(node, ast.Assign) and not isinstance(node.targets[0], ast.Attribute):
            raise NotConvertibleError("it is not assigned in a plain statement")
        _wrap(conversion, assignment.site, node.value, 0)
    assigned = {assignment.site.node for assignment in attribute.assignments}
    for file, mention in attribute_uses(program, cls, attribute.name):
        if not mention.is_store:
            _adapt_use(conversion, file, mention, 0, 2)
        elif isinstance(mention.parent, ast.AugAssign) and len(conversion.levels) == 1:
            continue
        elif mention.parent not in assigned:
            raise NotConvertibleError(
                f"line {mention.node.lineno} of {file.path.name} assigns it again"
            )
    return conversion


def _levels(values: list[Value]) -> list[str]:
    containers = [force(option) for value in values for option in options(force(value))]
    containers = [value for value in containers if getattr(value, "kind", "") != "none"]
    kinds = {value.kind == "dict" for value in containers if type(value) is Items}
    if len(kinds) != 1 or not all(
        type(value) is Items and value.kind != "set" for value in containers
    ):
        raise NotConvertibleError("it is not always one kind of container")
    members = [
        force(m)
        for items in containers
        if type(items) is Items
        for member in items.members
        for m in options(force(member))
    ]
    members = [member for member in members if getattr(member, "kind", "") != "none"]
    suffix = "Dict" if kinds.pop() else "List"
    if suffix == "Dict":
        _check_keys([key for items in containers if type(items) is Items for key in items.keys])
    if members and all(type(member) is Items for member in members):
        return [f"Module{suffix}", *_levels(members)]
    if all(type(member) is Module for member in members):
        return [f"Module{suffix}"]
    if all(type(member) is Tensor and member.tag == "parameter" for member in members):
        return [f"Parameter{suffix}"]
    raise NotConvertibleError("it also holds things that are not modules")


def _check_keys(keys: list[Value]) -> None:
    for key in (leaf for value in keys for leaf in forced_leaves(value, 2)):
        if type(key) is Plain and key.kind not in ("text", "data"):
            raise NotConvertibleError("a ModuleDict needs strings as keys")
        text = key.constant if type(key) is Plain else ...
        if isinstance(text, str) and (
            "." in text or not text or text in torch_api.MODULE_DICT_ATTRIBUTES
        ):
            raise NotConvertibleError(f"a ModuleDict refuses the key {text!r}")
    if any(type(force(key)) is Items for key in keys):
        raise NotConvertibleError("a ModuleDict needs strings as keys")


def _wrap(conversion: Conversion, site: Site, node: ast.expr, depth: int) -> None:
    """Wraps the expression that gives the container at `depth`, and those nested in it."""
    if depth == len(conversion.levels) or syntax.literal(node) is None:
        return
    if site.file is not conversion.file:
        raise NotConvertibleError(f"{site.file.path.name} fills it too")
    source, name = site.file.source, conversion.levels[depth]
    constructor, imports = spelling.spell(site, f"torch.nn.{name}")
    conversion.edits += imports
    if _is_empty(node):
        conversion.edits += rewrite.replace(source, node, f"{constructor}()")
        return
    if isinstance(node, ast.Name) and site.function:
        changes = rf"\b{node.id}(?:\.(?:append|extend|insert|update)\(| \+=|\[[^\]]*\] =)"
        if re.search(
            changes, source.text[source.span(node)[1] : source.span(site.function.node)[1]]
        ):
            raise NotConvertibleError(
                f"`{node.id}` is changed later, and the container would be a copy"
            )
    conversion.edits += rewrite.pass_to(source, node, constructor)
    if depth + 1 < len(conversion.levels):
        for inner in _members(node):
            _wrap(conversion, site, inner, depth + 1)


def _is_empty(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return syntax.last_name(node.func) in ("list", "dict", "OrderedDict") and not (
            node.args or node.keywords
        )
    return isinstance(node, ast.List | ast.Dict) and not any(
        ast.iter_child_nodes(node) if isinstance(node, ast.Dict) else node.elts
    )


def _members(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.List | ast.Tuple) and not any(
        isinstance(e, ast.Starred) for e in node.elts
    ):
        return node.elts
    if isinstance(node, ast.Dict) and all(node.keys):
        return node.values
    if isinstance(node, ast.ListComp | ast.DictComp):
        return [node.elt if isinstance(node, ast.ListComp) else node.value]
    raise NotConvertibleError("its inner lists are built elsewhere")


def _adapt_use(conversion: Conversion, file: File, mention: Mention, depth: int, hops: int) -> None:
    """Checks one use of the container at `depth`, and edits it if it needs a real list."""
    if depth == len(conversion.levels):
        return
    node, parent = mention.node, mention.parent
    site = Site(file, node, file.enclosing(mention.parents))
    kind = "dict" if conversion.levels[depth].endswith("Dict") else "list"
    problem = f"line {node.lineno} of {file.path.name} needs a plain {kind}"
    needs_list = False
    if isinstance(parent, ast.Subscript) and parent.value is node:
        outer = mention.outward()
        if isinstance(parent.slice, ast.Slice):
            if outer.is_store or conversion.levels[depth] != "ModuleList":
                raise NotConvertibleError(problem)
            _adapt_use(conversion, file, outer, depth, hops)
        elif not outer.is_store:
            _adapt_use(conversion, file, outer, depth + 1, hops)
        elif isinstance(outer.parent, ast.Assign):
            _wrap(conversion, site, outer.parent.value, depth + 1)
    elif isinstance(parent, ast.Attribute):
        call = mention.outward().call
        if call and parent.attr in _ADDERS and len(call.args) > _ADDERS[parent.attr]:
            _wrap(conversion, site, call.args[-1], depth + 1)
        elif (
            call
            and parent.attr in ("extend", "update")
            and call.args
            and depth + 1 < len(conversion.levels)
        ):
            for inner in _members(call.args[0]):
                _wrap(conversion, site, inner, depth + 1)
        needs_list = kind == "list" and parent.attr in _LIST_ONLY_READS
        if parent.attr not in _METHODS[kind] and not needs_list:
            raise NotConvertibleError(problem)
    elif isinstance(parent, ast.Call):
        needs_list = syntax.last_name(
            parent.func
        ) not in _ACCEPTS_ANY_SEQUENCE and not _is_iterated_by(file, mention)
    elif isinstance(parent, ast.Compare):
        needs_list = not isinstance(parent.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn)
    elif (
        isinstance(parent, ast.Assign)
        and isinstance(parent.targets[0], ast.Name)
        and mention.function
        and hops
    ):
        for alias in file.mentions(parent.targets[0].id):
            if (
                alias.function is mention.function
                and not alias.is_store
                and isinstance(alias.node, ast.Name)
            ):
                _adapt_use(conversion, file, alias, depth, hops - 1)
    else:
        needs_list = isinstance(parent, ast.BinOp | ast.keyword | ast.Return)
    if needs_list:
        if file is not conversion.file or depth + 1 < len(conversion.levels):
            raise NotConvertibleError(problem)
        if conversion.levels[depth] != "ModuleList" and kind == "dict":
            raise NotConvertibleError(problem)
        conversion.edits += rewrite.pass_to(
            file.source, node, "tuple" if _was_a_tuple(parent) else kind
        )


def _was_a_tuple(parent: ast.AST) -> bool:
    return isinstance(parent, ast.BinOp) and any(
        isinstance(side, ast.Tuple) for side in (parent.left, parent.right)
    )


def _is_iterated_by(file: File, mention: Mention) -> bool:
    """Whether the container goes to a function of this file that only iterates or indexes it."""
    call = mention.parent
    assert isinstance(call, ast.Call)
    name = syntax.last_name(call.func)
    candidates = [cls.methods[name] for cls in file.classes if name in cls.methods]
    candidates += [
        file.function_at(b.statement, None, None)
        for b in file.bindings.get(name, [])
        if isinstance(b.statement, ast.FunctionDef)
    ]
    if len(candidates) != 1 or mention.node not in call.args:
        return False
    function = candidates[0]
    position = call.args.index(mention.node) + function.is_method
    if position >= len(function.positional):
        return False
    uses = [
        m for m in file.mentions(function.positional[position].arg) if m.function is function.node
    ]
    if any(isinstance(m.parent, ast.Attribute) and m.parent.value is m.node for m in uses):
        raise NotConvertibleError(f"`{name}` may change it")
    return all(isinstance(m.parent, ast.For | ast.comprehension | ast.Subscript) for m in uses)
