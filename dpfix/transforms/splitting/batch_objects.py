"""Passes what a batch object holds in a form that DataParallel splits."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.values import Object, Site, Value, constant_of
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.argument_uses import Use, parameter_uses
from dpfix.analysis.queries.batches.inputs import Input, per_sample_parts
from dpfix.analysis.queries.wrappers.wrapping import contents
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite, signatures, spelling
from dpfix.transforms.edits.attempts import NoFixError, Step, line_of
from dpfix.transforms.splitting import callers
from dpfix.transforms.target import Target

_DICT_READS = ("get", "items", "keys", "values")
_READ_THE_KEYS = (ast.Compare, ast.For, ast.comprehension)
_DICT_WRITES = ("pop", "update", "setdefault")
_BATCH_FIRST = "Each tensor among them must have the batch in the dim that is split."
_Read = tuple[Use, list[str]]
"""An expression in forward, and the fields that it gives."""


def as_dict(target: Target, given: Input) -> Fix:
    callers.require_a_value(given)
    changes = False
    for use in given.uses:
        parent = use.mention.parent
        method = getattr(parent, "attr", "")
        changes |= method in _DICT_WRITES or bool(use.index and use.outward().mention.is_store)
        is_spread = isinstance(parent, ast.keyword) and parent.arg is None
        is_read = use.index or is_spread or isinstance(parent, _READ_THE_KEYS)
        if not (is_read or method in (*_DICT_READS, *_DICT_WRITES)):
            raise NoFixError(f"{line_of(use.site)} may need more than a dict")
    if "dict" in target.file.bindings:
        raise NoFixError("`dict` means something else in this file")
    # A class of the project's may compute its items.
    is_own = any(
        given.program.lineage(value.cls).method(name)
        for name in ("__getitem__", "__missing__")
        for value in given.given
        if type(value) is Object
    )
    risk = " Forward changes it, and would now change a copy." if changes else ""
    risk = risk or (" Its items are all read before the call." if is_own else "")
    edits = rewrite.pass_to(target.source, given.node, "dict")
    return Fix("unsafe" if risk else "safe", f"Pass it as a dict.{risk}", tuple(edits))


def as_tensors(target: Target, given: Input) -> Fix:
    """Forward takes the fields one by one. If it hands the object on, they go in a named tuple."""
    if any(use.field == "edge_index" for use in given.uses):
        raise NoFixError("a batch of graphs needs `torch_geometric.nn.DataParallel` to split it")
    try:
        return _as_parameters(target, given)
    except NoFixError:
        if not all(use.field for use in given.uses):
            raise
        return _as_named_tuple(target, given)


def _as_parameters(target: Target, given: Input) -> Fix:
    reads = [_read(given, use) for use in parameter_uses(given.path, given.name)]
    if not reads:
        raise NoFixError("forward does not read it by name")
    names, steps = _name_the_fields(given, reads)
    steps.append(signatures.replace_parameter(given.path.entry, given.name, names.values()))
    for call, node in callers.every_passing(given):
        batch, edits = callers.named(call, node, given.name)
        keyword = callers.keyword_of(call, node)
        passed = ", ".join(
            f"{name}=" * bool(keyword) + _field_of(given, call, batch, field)
            for field, name in names.items()
        )
        steps.append((call.file, [*edits, Edit(*call.file.source.span(keyword or node), passed)]))
    listed = ", ".join(f"`{name}`" for name in names.values())
    note = f"Make forward take {listed}. {_BATCH_FIRST} {callers.UNSEEN}"
    return target.fix("unsafe", note, steps)


def _read(given: Input, use: Use) -> _Read:
    """`batch.text`, or `batch.decompose()` if that method only returns fields."""
    if use.field:
        return use.outward(), [use.field]
    batch, name = given.given[0], getattr(use.mention.parent, "attr", "")
    method = given.program.lineage(batch.cls).method(name) if type(batch) is Object else None
    if method and len(method.parameters) == 1 and use.outward().mention.call:
        statements = [*syntax.statements(method.node)]
        code = [s for s in statements if not isinstance(getattr(s, "value", None), ast.Constant)]
        if len(code) == 1 and isinstance(code[0], ast.Return):
            parts = code[0].value.elts if isinstance(code[0].value, ast.Tuple) else [code[0].value]
            fields = [
                p.attr for p in parts if isinstance(p, ast.Attribute) and syntax.is_self(p.value)
            ]
            if len(fields) == len(parts):
                return use.outward().outward(), fields
    raise NoFixError(f"{line_of(use.site)} needs the object itself")


def _name_the_fields(given: Input, reads: list[_Read]) -> tuple[dict[str, str], list[Step]]:
    """The parameter for each field, and the edits that make forward use those."""
    forward = given.path.entry
    source, edits = forward.file.source, []
    names = {field: "" for _, fields in reads for field in fields}
    unpackings = dict(_unpackings(given, reads))
    for statement, assigned in unpackings.items():
        names.update(assigned)
        edits += rewrite.remove_statement(source, statement)
    taken = {node.id for node in ast.walk(forward.node) if isinstance(node, ast.Name)}
    for name, other in given.path.facts.arguments.items():
        taken.update(other.fields if name != given.name else ())
    taken.update(parameter.arg for parameter in forward.parameters)
    for field in (field for field, name in names.items() if not name):
        wishes = (name for name in (field, f"{given.name}_{field}") if name not in taken)
        names[field] = next(wishes, "")
        if not names[field]:
            raise NoFixError(f"the name `{field}` is taken")
    for read, fields in reads:
        if read.mention.statement not in unpackings:
            text = ", ".join(names[field] for field in fields)
            is_bare = len(fields) == 1 or isinstance(read.mention.parent, ast.Assign)
            edits += rewrite.replace(source, read.mention.node, text if is_bare else f"({text})")
    return names, [(forward.file, edits)]


def _unpackings(given: Input, reads: list[_Read]) -> Iterator[tuple[ast.stmt, dict[str, str]]]:
    """`x, y = batch.text, batch.label` can go, if `x` and `y` become the parameters."""
    forward, by_node = given.path.entry, {read.mention.node: fields for read, fields in reads}
    every_field = [field for _, fields in reads for field in fields]
    assert isinstance(forward.node, ast.FunctionDef)
    seen = {parameter.arg for parameter in forward.parameters}
    for statement in forward.node.body:
        if isinstance(statement, ast.Assign) and rewrite.stands_alone(
            forward.file.source, statement
        ):
            values = getattr(statement.value, "elts", [statement.value])
            fields = [field for value in values for field in by_node.get(value, [""])]
            stored = [getattr(node, "id", "") for node in syntax.stores(statement)]
            is_the_only_read = all(every_field.count(field) == 1 for field in fields)
            if is_the_only_read and len(stored) == len(fields) and seen.isdisjoint(stored):
                if all(stored) and len(statement.targets) == 1:
                    yield statement, dict(zip(fields, stored, strict=True))
        seen.update(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))


def _field_of(given: Input, call: Site, batch: str, field: str) -> str:
    """A field that forward reads on one branch only, such as a label, may be missing."""
    reads = (use.mention for use in given.uses if use.field == field)
    is_optional = {any(isinstance(p, ast.If | ast.IfExp) for p in read.parents) for read in reads}
    if is_optional != {True} or all(_always_has(value, field) for value in given.given):
        return f"{batch}.{field}"
    return f"getattr({batch}, {spelling.string(call, field)}, None)"


def _always_has(batch: Value, field: str) -> bool:
    if type(batch) is not Object:
        return False
    if attribute := batch.attributes.get(field):
        return bool(batch.site and attribute.assigned_on.covers(batch.site.branch))
    return field in map(syntax.last_name, (getattr(s, "target", None) for s in batch.cls.node.body))


def _as_named_tuple(target: Target, given: Input) -> Fix:
    for field, site in per_sample_parts(given):
        raise NoFixError(f"`{field}`, which {line_of(site)} uses, is no tensor")
    if _is_time_major(given):
        raise NoFixError("the model is time-major, so its fields may not have the batch in dim 0")
    source, call = target.source, given.call.site
    fields = list(dict.fromkeys(use.field for use in given.uses))
    name = f"{given.path.cls.name}{given.name.title().replace('_', '')}"
    if name in target.file.bindings or any(field.startswith("_") for field in fields):
        raise NoFixError(f"a named tuple `{name}` cannot be defined here")
    batch, edits = callers.named(call, given.node, given.name)
    passed = ", ".join(_field_of(given, call, batch, field) for field in fields)
    edits += rewrite.replace(source, given.node, f"{name}({passed})")
    edits += _define_named_tuple(target, name, fields)
    note = f"Pass its fields in a named tuple, which is split. {_BATCH_FIRST}"
    return Fix("unsafe", note, tuple(edits))


def _is_time_major(given: Input) -> bool:
    """The fields of a named tuple are not followed, so no finding would be left to say so."""
    classes = (
        getattr(module, "cls", None) for module in contents(given.program, given.call.receiver)
    )
    paths = filter(None, map(given.program.forward, filter(None, classes)))
    events = (event for path in paths for event in path.facts.of(Happening.SEQUENCE))
    return given.dim == 0 and any(constant_of(event.result) is False for event in events)


def _define_named_tuple(target: Target, name: str, fields: list[str]) -> list[Edit]:
    source, quote = target.source, target.file.quote
    imports: list[ast.stmt] = []
    for statement in source.tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            imports += [statement] if getattr(statement, "module", "") != "__future__" else []
        elif imports:
            break
    if not imports:
        raise NoFixError("the file has no imports to add to")
    line = f"{name} = namedtuple({quote}{name}{quote}, {quote}{' '.join(fields)}{quote})"
    edits = rewrite.insert_after(source, imports[-1], ["", line])
    if "namedtuple" not in target.file.bindings:
        edits += rewrite.insert_before(source, imports[0], "from collections import namedtuple")
    return edits
