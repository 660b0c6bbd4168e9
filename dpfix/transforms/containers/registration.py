"""Turns a plain container of layers into a module container, if its uses allow that."""

import ast
from dataclasses import dataclass, field

from dpfix.analysis.domain.values import (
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
from dpfix.analysis.graph.aliases import alias_uses
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File
from dpfix.analysis.queries.modules import mutations
from dpfix.analysis.queries.modules.container_uses import (
    ITERATORS,
    is_truth_test,
    is_unpacked,
    only_reads,
)
from dpfix.analysis.queries.modules.uses import (
    attribute_uses,
    is_changed_after,
    is_reflected,
    is_surely_of,
    walks_own_children,
)
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.edits.attempts import NoFixError

_LIST_ONLY_READS = {"index", "count", "copy"}
_WORK_ON_ANY = (ast.For, ast.comprehension, ast.Subscript, ast.Starred)
_METHODS = {
    "list": {"append", "insert", "extend"},
    "dict": {"items", "keys", "values", "update", "clear"},
}


@dataclass(slots=True)
class Conversion:
    program: Program
    constructors: set[ast.AST]
    """The functions whose additions to the container the analysis has seen."""
    levels: list[str]
    """The container class for each depth of nesting, from the outside in."""
    edits: list[tuple[File, list[Edit]]] = field(default_factory=list)
    risk: str = ""


def convert(program: Program, cls: Class, attribute: Attribute) -> Conversion:
    """Return the edits to the attribute and its uses. Raise if the result would not run."""
    lineage = program.lineage(cls)
    if lineage.torch_layer == "Sequential" or any(map(walks_own_children, lineage.classes)):
        raise NoFixError("the module walks its children, and would find the container too")
    if lineage.declares(attribute.name) or attribute.name in torch_api.MODULE_ATTRIBUTES:
        raise NoFixError("the class has another member of that name")
    if is_reflected(program, cls, attribute.name, "set"):
        raise NoFixError("other code may replace it with `setattr`")
    filled = [a for a in attribute.assignments if getattr(a.value, "kind", "") != "none"]
    constructors = mutations.functions_that_build(program, cls)
    conversion = Conversion(program, constructors, _levels([a.value for a in filled]))
    for assignment in filled:
        if not assignment.initialised:
            raise NoFixError("it is assigned before `super().__init__()`")
        node = assignment.site.node
        value = syntax.assigned_value(node, attribute.name)
        if value is None:
            raise NoFixError("it is not assigned in a plain statement")
        _wrap(conversion, assignment.site, value, 0)
    if is_reflected(program, cls, attribute.name, "get"):
        conversion.risk = "Other code reaches it by its name, and may need a plain container."
    assigned = {assignment.site.node for assignment in attribute.assignments}
    for file, mention in attribute_uses(program, cls, attribute.name):
        if not mention.is_store:
            before = len(conversion.edits)
            _adapt_use(conversion, file, mention, 0, 2)
            # Another object may have an attribute of the same name.
            if len(conversion.edits) > before and not is_surely_of(cls, file, mention):
                raise _needs_plain(file, mention)
        elif isinstance(mention.parent, ast.AugAssign) and len(conversion.levels) == 1:
            _check_additions(conversion, mention, mention.parent.value)
        elif assigned.isdisjoint(mention.parents[-2:]):
            raise NoFixError(f"line {mention.node.lineno} of {file.path.name} assigns it again")
    return conversion


def _levels(values: list[Value]) -> list[str]:
    """Return the module container for each depth of nesting, from the outside in."""
    found = _other_than_none(values)
    containers = [value for value in found if type(value) is Items and value.kind != "set"]
    if len(containers) < len(found) or len({items.kind == "dict" for items in containers}) != 1:
        raise NoFixError("it is not always one kind of container")
    members = _other_than_none([member for items in containers for member in items.members])
    suffix = "Dict" if containers[0].kind == "dict" else "List"
    if suffix == "Dict":
        _check_keys([key for items in containers for key in items.keys])
    if members and all(type(member) is Items for member in members):
        return [f"Module{suffix}", *_levels(members)]
    if all(type(member) is Module for member in members):
        return [f"Module{suffix}"]
    if all(type(member) is Tensor and member.tag == "parameter" for member in members):
        return [f"Parameter{suffix}"]
    raise NoFixError("it also holds things that are not modules")


def _other_than_none(values: list[Value]) -> list[Value]:
    found = (force(option) for value in values for option in options(force(value)))
    return [value for value in found if getattr(value, "kind", "") != "none"]


def _check_keys(keys: list[Value]) -> None:
    for key in (leaf for value in keys for leaf in forced_leaves(value, 2)):
        if type(key) is Plain and key.kind not in ("text", "data"):
            raise NoFixError("a ModuleDict needs strings as keys")
        if type(key) is Plain and key.role == "dotted":
            raise NoFixError("a ModuleDict refuses keys with a dot in them")
        text = key.constant if type(key) is Plain else ...
        if isinstance(text, str) and (
            "." in text or not text or text in torch_api.MODULE_DICT_ATTRIBUTES
        ):
            raise NoFixError(f"a ModuleDict refuses the key {text!r}")
    if any(type(force(key)) is Items for key in keys):
        raise NoFixError("a ModuleDict needs strings as keys")


def _wrap(conversion: Conversion, site: Site, node: ast.expr, depth: int) -> None:
    """Wrap the expression that gives the container at `depth`, and those nested in it."""
    if depth == len(conversion.levels) or syntax.literal(node) is None:
        return
    if isinstance(node, ast.Call) and syntax.last_name(node.func) in ("defaultdict", "deque"):
        raise NoFixError("a module container cannot stand in for this one")
    source, name = site.file.source, conversion.levels[depth]
    constructor, imports = spelling.spell(site, f"torch.nn.{name}")
    conversion.edits.append((site.file, imports))
    if _is_empty(node):
        conversion.edits.append((site.file, rewrite.replace(source, node, f"{constructor}()")))
        return
    if isinstance(node, ast.Name) and site.function and is_changed_after(site.function, node):
        raise NoFixError(f"`{node.id}` is changed later, and the container would be a copy")
    conversion.edits.append((site.file, rewrite.pass_to(source, node, constructor)))
    if depth + 1 < len(conversion.levels):
        for inner in _members(node):
            _wrap(conversion, site, inner, depth + 1)


def _is_empty(node: ast.expr) -> bool:
    match node:
        case ast.Call(function, [], []):
            return syntax.last_name(function) in ("list", "dict", "OrderedDict")
        case ast.List([]) | ast.Dict([]):
            return True
    return False


def _members(node: ast.expr) -> list[ast.expr]:
    """Return the expressions that give a literal or a comprehension its members."""
    match node:
        case ast.List(parts) | ast.Tuple(parts) if ast.Starred not in map(type, parts):
            return parts
        case ast.Dict(keys, values) if all(keys):
            return values
        case ast.ListComp(member) | ast.DictComp(_, member):
            return [member]
    raise NoFixError("its inner lists are built elsewhere")


def _adapt_use(
    conversion: Conversion, file: File, mention: syntax.Mention, depth: int, hops: int
) -> None:
    """Check one use of the container at `depth`, and follow it through `hops` aliases."""
    if depth == len(conversion.levels) or is_truth_test(mention):
        return
    parent = mention.parent
    if isinstance(parent, ast.Subscript) and parent.value is mention.node:
        _adapt_item(conversion, file, mention.outward(), depth, hops)
    elif isinstance(parent, ast.Attribute) and parent.attr not in _LIST_ONLY_READS:
        _adapt_method(conversion, file, mention.outward(), depth)
    elif isinstance(parent, ast.Return):
        conversion.risk = "A method returns it, and its callers may need a plain list."
    elif is_unpacked(mention) and depth + 1 == len(conversion.levels):
        return
    elif isinstance(parent, ast.Call | ast.keyword | ast.Assign):
        if isinstance(parent, ast.Call) and syntax.last_name(parent.func) in ITERATORS:
            return
        aliases = alias_uses(conversion.program, file, mention) if hops else None
        is_local = isinstance(parent, ast.Assign)
        if not is_local and only_reads(conversion.program, file, mention):
            if aliases is None or not all(isinstance(m.parent, _WORK_ON_ANY) for _, m in aliases):
                _copy_to_list(conversion, file, mention, depth)
        elif aliases is None:
            raise _needs_plain(file, mention)
        else:
            before = len(conversion.edits)
            for other, alias in aliases:
                _adapt_use(conversion, other, alias, depth, hops - 1)
            # A helper has other callers, which pass other things.
            if not is_local and len(conversion.edits) > before:
                raise _needs_plain(file, mention)
    elif isinstance(parent, ast.IfExp):
        _adapt_use(conversion, file, mention.outward(), depth, hops)
    elif isinstance(parent, ast.BinOp | ast.Attribute) or (
        isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Eq | ast.NotEq)
    ):
        _copy_to_list(conversion, file, mention, depth)
    elif isinstance(parent, ast.BoolOp) or (mention.is_store and len(conversion.levels) > 1):
        raise _needs_plain(file, mention)


def _adapt_item(
    conversion: Conversion, file: File, item: syntax.Mention, depth: int, hops: int
) -> None:
    assert isinstance(item.node, ast.Subscript)
    if isinstance(item.node.slice, ast.Slice):
        if item.is_store or conversion.levels[depth] != "ModuleList":
            raise _needs_plain(file, item)
        _adapt_use(conversion, file, item, depth, hops)
    elif not item.is_store:
        _adapt_use(conversion, file, item, depth + 1, hops)
    elif isinstance(item.parent, ast.Assign):
        _adapt_addition(conversion, file, item, item.parent.value, depth)


def _adapt_method(conversion: Conversion, file: File, method: syntax.Mention, depth: int) -> None:
    name, call = syntax.last_name(method.node), method.call
    if name not in _METHODS["dict" if conversion.levels[depth].endswith("Dict") else "list"]:
        raise _needs_plain(file, method)
    if call is None or not call.args:
        return
    if name == "insert" and (
        conversion.levels[depth] != "ModuleList" or type(syntax.literal(call.args[0])) is not int
    ):
        raise _needs_plain(file, method)
    if name in ("append", "insert"):
        _adapt_addition(conversion, file, method, call.args[-1], depth)
    elif depth + 1 < len(conversion.levels):
        for inner in _members(call.args[0]):
            _adapt_addition(conversion, file, method, inner, depth)
    else:
        _check_additions(conversion, method, call.args[0])


def _check_additions(conversion: Conversion, at: syntax.Mention, added: ast.expr) -> None:
    members = getattr(added, "elts", None) or [getattr(added, "elt", syntax.untouchable(added))]
    for member in members:
        _check_addition(conversion, at, member)


def _check_addition(conversion: Conversion, at: syntax.Mention, added: ast.expr) -> None:
    """Note a risk if code outside the constructor adds what may not be a module."""
    is_built = (
        isinstance(added, ast.List) or syntax.last_name(getattr(added, "func", None))[:1].isupper()
    )
    if at.function not in conversion.constructors and not is_built:
        conversion.risk = "Other code adds to it, and that raises for anything but a module."


def _adapt_addition(
    conversion: Conversion, file: File, at: syntax.Mention, added: ast.expr, depth: int
) -> None:
    _check_addition(conversion, at, added)
    _wrap(conversion, Site(file, at.node, file.enclosing(at.parents)), added, depth + 1)


def _copy_to_list(conversion: Conversion, file: File, mention: syntax.Mention, depth: int) -> None:
    """Give code that only reads the container a plain copy."""
    if conversion.levels[depth:] not in (["ModuleList"], ["ParameterList"]):
        raise _needs_plain(file, mention)
    if any(use.is_store for name in ("list", "tuple") for use in file.mentions(name)):
        raise _needs_plain(file, mention)
    sides = (mention.parent.left, mention.parent.right) if type(mention.parent) is ast.BinOp else ()
    beside_a_tuple = any(isinstance(side, ast.Tuple) for side in sides)
    copy = rewrite.pass_to(file.source, mention.node, "tuple" if beside_a_tuple else "list")
    conversion.edits.append((file, copy))


def _needs_plain(file: File, mention: syntax.Mention) -> NoFixError:
    return NoFixError(f"line {mention.node.lineno} of {file.path.name} needs a plain container")
