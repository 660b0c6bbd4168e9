"""Changes what a caller makes of one of forward's results, once, where it takes hold of it."""

import ast
from dataclasses import dataclass

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.argument_uses import passed_for
from dpfix.transforms.edits import rewrite
from dpfix.transforms.edits.attempts import NoFixError, Step, line_of

ResultPath = tuple[object, ...]
"""The indices and keys that lead to a value in what forward returns."""


@dataclass(frozen=True, slots=True)
class Conversion:
    """The code to put around a value."""

    before: str
    after: str


def convert(site: Site, conversion: Conversion) -> Step:
    """`site` is an expression, or a name that an assignment unpacks into."""
    source, node = site.file.source, site.node
    if not isinstance(node, ast.expr) or isinstance(node, ast.Starred):
        raise NoFixError(f"{line_of(site)} has no expression for the result")
    if not isinstance(getattr(node, "ctx", None), ast.Store):
        if conversion.before:
            return site.file, rewrite.surround(source, node, conversion.before, conversion.after)
        return site.file, rewrite.append(source, node, conversion.after)
    statement, name = syntax.mention_of(source, node).statement, source.segment(node)
    if not isinstance(statement, ast.Assign) or not rewrite.stands_alone(source, statement):
        raise NoFixError(f"{line_of(site)} has no room for a line after it")
    line = f"{name} = {conversion.before}{name}{conversion.after}"
    return site.file, rewrite.insert_after(
        source, statement, [rewrite.indentation(source, statement) + line]
    )


def where_bound(site: Site) -> Site:
    """Follows a variable back to the expression that it was given, or to its unpacking."""
    node = site.node
    if not isinstance(node, ast.Name | ast.Attribute):
        return site
    use = syntax.mention_of(site.file.source, node)
    stores = [
        store
        for store in _same_variable(site)
        if store.is_store
        and (store.statement.end_lineno or 0) < node.lineno
        and not isinstance(getattr(store.parent, "value", None), ast.Constant)
    ]
    if not stores:
        passed = _argument_behind(site)
        return where_bound(passed) if passed else site
    last = stores[-1]
    statement = last.statement
    always_runs = last.parents[last.parents.index(statement) - 1] in use.parents
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return site
    if not always_runs and (len(stores) > 1 or _argument_behind(site)):
        return site
    if last.parent is statement:
        return where_bound(site.at(statement.value))
    return site.at(last.node) if rewrite.stands_alone(site.file.source, statement) else site


def _same_variable(site: Site) -> list[syntax.Mention]:
    function = site.function.node if site.function else None
    return [
        use
        for use in site.file.mentions(syntax.last_name(site.node), function)
        if use.function is function and syntax.same_code(use.node, site.node)
    ]


def _argument_behind(site: Site) -> Site | None:
    """The argument for a parameter, in the call by which a run got here."""
    function, caller, name = site.function, site.caller, getattr(site.node, "id", "")
    if not (function and caller and any(p.arg == name for p in function.parameters)):
        return None
    argument = passed_for(caller.node, function, name)
    return caller.at(argument) if argument and not isinstance(argument, ast.Starred) else None


def where_taken(call: Site, path: ResultPath) -> list[Site]:
    """Where a caller takes one result out of a call's."""
    if (sites := _taken_from(call, path)) is None:
        raise NoFixError(f"{line_of(call)} does not unpack the result")
    return sites


def _taken_from(site: Site, path: ResultPath) -> list[Site] | None:
    assert isinstance(site.node, ast.expr)
    use = syntax.mention_of(site.file.source, site.node)
    parent = use.parent
    if isinstance(parent, ast.Expr):
        return []
    if use.is_store and isinstance(site.node, ast.Name) and not _is_ever_read(site):
        return []
    if not path:
        return [site]
    if use.is_store:
        return _taken_from_variable(site, path)
    if isinstance(parent, ast.Subscript) and parent.value is site.node:
        key = syntax.literal(parent.slice)
        if key is ... or use.outward().is_store:
            return None
        return _taken_from(site.at(parent), path[1:]) if key == path[0] else []
    if not isinstance(parent, ast.Assign) or len(parent.targets) > 1:
        return None
    target = parent.targets[0]
    if not isinstance(target, ast.Tuple | ast.List):
        return _taken_from(site.at(target), path)
    names, index = target.elts, path[0]
    if type(index) is not int or any(isinstance(n, ast.Starred) for n in names[: index + 1]):
        return None
    return _taken_from(site.at(names[index]), path[1:]) if index < len(names) else []


def _is_ever_read(variable: Site) -> bool:
    """Inner functions read it too, unless they have a variable of that name."""
    file, name, own = variable.file, syntax.last_name(variable.node), variable.function
    reads = (
        u for u in file.mentions(name, own.node if own else None) if not (u.is_store or u.receiver)
    )
    readers = (file.enclosing(use.parents) for use in reads)
    return name in file.global_words or any(
        reader in (own, None) or (reader and name not in reader.local_names) for reader in readers
    )


def _taken_from_variable(site: Site, path: ResultPath) -> list[Site] | None:
    """The reads of a local variable, up to its next assignment."""
    if not isinstance(site.node, ast.Name):
        return None
    found: list[Site] = []
    for use in _same_variable(site):
        if use.node.lineno > site.node.lineno:
            if use.is_store:
                return found if found and _ends_its_life(use, site) else None
            if (taken := _taken_from(site.at(use.node), path)) is None:
                return None
            found += taken
    return found


def _ends_its_life(store: syntax.Mention, earlier: Site) -> bool:
    """Whether an assignment always runs after an earlier one, and does not read the variable."""
    statement, name = store.statement, syntax.last_name(store.node)
    block = store.parents[store.parents.index(statement) - 1]
    value = getattr(statement, "value", None)
    is_read = value is not None and name in syntax.identifiers(value)
    return block in syntax.parents_of(earlier.file.source, earlier.node) and not is_read
