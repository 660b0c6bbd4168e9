"""Where a name, an attribute or a call in a job gets its value, on any path."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import UNKNOWN, External, Namespace, Routine, Site, Value
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.queries.ranks.jobs import Job
from dpfix.analysis.runs.rank_run import ENTERED, SPAWNED_RANK


@dataclass(slots=True)
class Definitions:
    values: list[Site] = field(default_factory=list)
    """The expressions that it may be."""
    inputs: list[Site] = field(default_factory=list)
    """Those that it is taken from in some other way, as by unpacking."""
    is_open: bool = False
    """It may also be set where that cannot be read."""
    is_the_rank: bool = False
    """A launcher supplies it."""


def definitions_of(job: Job, site: Site) -> Definitions:
    def find() -> Definitions:
        found, node = Definitions(), site.node
        if isinstance(node, ast.Name):
            _of_name(job, site, node.id, found)
        elif isinstance(node, ast.Attribute):
            _of_attribute(job, site, node, found)
        elif isinstance(node, ast.Call):
            for function in _callees(job, site, node):
                _of_result(function, found)
        found.is_open |= bool(found.inputs) or not (found.values or found.is_the_rank)
        return found

    return job.program.remember(("definitions", job, site.node, site.caller), find)


def library_name(job: Job, site: Site, node: ast.expr) -> str:
    """Such as `torch.distributed.get_rank`. Empty for what no import leads to."""
    value = _declared(job, site, node)
    return value.name if type(value) is External else ""


def _declared(job: Job, site: Site, node: ast.expr) -> Value:
    """What a dotted name is, if it starts with an import, a function, a class or a builtin."""
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    if not isinstance(root, ast.Name) or (site.function and root.id in site.function.local_names):
        return UNKNOWN
    bindings = site.file.bindings.get(root.id, [])
    if any(isinstance(binding.statement, ast.Assign | ast.AnnAssign) for binding in bindings):
        return UNKNOWN
    return job.program.top_level(site.file).eval(node)


def _of_name(job: Job, site: Site, name: str, found: Definitions) -> None:
    function = site.function
    while function and (name not in function.local_names or _is_global(function, name)):
        function = function.outer
    if function is None:
        return _of_global(job, site.file, name, found)
    home = Site(
        site.file,
        function.node,
        function,
        caller=site.caller if function is site.function else None,
    )
    for use in site.file.mentions(name, function.node):
        if use.is_store and not use.receiver:
            _add_store(home, use, found)
    if name in function.parameter_names:
        _of_parameter(job, home, function, name, found)
    return None


def _is_global(function: Function, name: str) -> bool:
    return name in function.file.global_words and any(
        isinstance(node, ast.Global) and name in node.names
        for node in syntax.statements(function.node)
    )


def _of_global(job: Job, file: File, name: str, found: Definitions, hops: int = 3) -> None:
    for use in file.mentions(name):
        if use.is_store and not use.receiver:
            function = file.enclosing(use.parents)
            if function is None or _is_global(function, name):
                _add_store(Site(file, use.node, function), use, found)
    imports = [(b.statement, b.alias.name) for b in file.bindings.get(name, []) if b.alias]
    for statement, original in [*imports, *((star, name) for star in file.star_imports)]:
        if hops and isinstance(statement, ast.ImportFrom):
            path = job.program.imports.resolve(file.path, statement.module or "", statement.level)
            if path and (origin := job.program.file(path)):
                _of_global(job, origin, original, found, hops - 1)


def _add_store(home: Site, use: syntax.Mention, found: Definitions) -> None:
    statement = use.statement
    value = statement.iter if isinstance(statement, ast.For) else getattr(statement, "value", None)
    if isinstance(statement, ast.With):
        found.inputs += (home.at(item.context_expr) for item in statement.items)
    elif value is None:
        found.is_open = True
    elif use.parent is statement and isinstance(statement, ast.Assign | ast.AnnAssign):
        found.values.append(home.at(value))
    elif (
        isinstance(statement, ast.Assign)
        and isinstance(use.parent, ast.Tuple)
        and isinstance(value, ast.Tuple)
        and len(value.elts) == len(use.parent.elts)
    ):
        found.values.append(home.at(value.elts[use.parent.elts.index(use.node)]))
    else:
        found.inputs.append(home.at(value))


def _of_parameter(job: Job, home: Site, function: Function, name: str, found: Definitions) -> None:
    calls = _calls_by(job).get(function, [])
    calls = [call for call in calls if call.site is home.caller] or calls
    names = [parameter.arg for parameter in function.positional[function.is_method :]]
    found.is_open |= not calls
    for call in calls:
        given = dict(zip(names, call.arguments.positional, strict=False)) | call.arguments.named
        node, value = given.get(name, (None, UNKNOWN))
        if value is SPAWNED_RANK:
            found.is_the_rank = True
        elif node and not isinstance(node, ast.Starred):
            found.values.append(call.site.at(node))
        elif not (node or call.arguments.open_ended) and name in function.defaults:
            found.values.append(Site(function.file, function.defaults[name]))
        else:
            found.is_open = True


def _calls_by(job: Job) -> dict[object, list[Event]]:
    """The run's calls to the project's code, by the function and by the call's node."""

    def index() -> dict[object, list[Event]]:
        found: dict[object, list[Event]] = {}
        for call in job.facts.of(ENTERED):
            for key in (getattr(call.receiver, "function", None), call.node):
                found.setdefault(key, []).append(call)
        return found

    return job.program.remember(("calls by", job), index)


def _of_attribute(job: Job, site: Site, node: ast.Attribute, found: Definitions) -> None:
    owner = _declared(job, site, node.value)
    if type(owner) is Namespace:
        if file := job.program.file(owner.path):
            _of_global(job, file, node.attr, found)
        return
    cls = site.function.owner if site.function and syntax.is_self(node.value) else None
    found.is_open = cls is None
    for store, use in job.mentions(node.attr):
        other = store.function.owner if store.function and use.is_own else None
        if use.is_store and use.receiver and not (cls and other and _differ(job, cls, other)):
            _add_store(store, use, found)
    for method in _methods_named(job, node.attr):
        if method.is_property:
            _of_result(method, found)


def _differ(job: Job, first: Class, second: Class) -> bool:
    lineage = job.program.lineage
    return first not in lineage(second).classes and second not in lineage(first).classes


def _methods_named(job: Job, name: str) -> Iterator[Function]:
    classes = (cls for file in job.files_with(f"def {name}(") for cls in file.classes)
    return (cls.methods[name] for cls in classes if name in cls.methods)


def _callees(job: Job, site: Site, call: ast.Call) -> list[Function]:
    seen = [event.receiver for event in _calls_by(job).get(call, [])]
    values = seen or [_declared(job, site, call.func)]
    if values == [UNKNOWN] and isinstance(call.func, ast.Attribute):
        is_own = syntax.is_self(call.func.value)
        return list(_methods_named(job, call.func.attr)) if is_own else []
    return list(dict.fromkeys(value.function for value in values if type(value) is Routine))


def _of_result(function: Function, found: Definitions) -> None:
    body = function.node.body
    returns = (node for node in syntax.statements(function.node) if isinstance(node, ast.Return))
    results = [body] if isinstance(body, ast.expr) else [r.value for r in returns if r.value]
    found.values += (Site(function.file, result, function) for result in results)
