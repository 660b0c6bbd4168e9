"""Passes what a batch object holds in a form that DataParallel splits."""

import ast

from dpfix.analysis.domain.values import Object, Site, Value
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.argument_uses import Use, parameter_uses
from dpfix.analysis.queries.batches.inputs import Input
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite, signatures, spelling
from dpfix.transforms.edits.attempts import NoFixError, Step, line_of
from dpfix.transforms.splitting import callers
from dpfix.transforms.target import Target

_DICT_READS = ("get", "items", "keys", "values")
_READ_THE_KEYS = (ast.Compare, ast.For, ast.comprehension)
_DICT_WRITES = ("pop", "update", "setdefault")
_Read = tuple[Use, list[str]]
"""An expression in forward, and the fields that it gives."""


def as_dict(target: Target, given: Input) -> Fix:
    """Pass a mapping as a dict, if forward needs no more of it than a dict has."""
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


def as_parameters(target: Target, given: Input) -> Fix:
    """Make forward take the object's fields one by one."""
    if any(use.field == "edge_index" for use in given.uses):
        raise NoFixError("a batch of graphs needs `torch_geometric.nn.DataParallel` to split it")
    reads = [_read(given, use) for use in parameter_uses(given.path, given.name)]
    if not reads:
        raise NoFixError("forward does not read it by name")
    names, steps = _name_the_fields(given, reads)
    steps.append(signatures.replace_parameter(given.path.entry, given.name, names.values()))
    for call, node in callers.every_passing(given):
        batch, edits = callers.named(call, node, given.name, "inputs")
        keyword = callers.keyword_of(call, node)
        passed = ", ".join(
            f"{name}=" * bool(keyword) + _field_of(given, call, batch, field)
            for field, name in names.items()
        )
        steps.append((call.file, [*edits, Edit(*call.file.source.span(keyword or node), passed)]))
    listed = ", ".join(f"`{name}`" for name in names.values())
    risk = "Each tensor among them must have the batch in the dim that is split."
    note = f"Make forward take {listed}. {risk} {callers.UNSEEN}"
    return target.fix("unsafe", note, steps)


def _read(given: Input, use: Use) -> _Read:
    """Find the fields that `batch.text` gives, or a `batch.decompose()` that only returns some."""
    if use.field:
        return use.outward(), [use.field]
    batch, name = given.given[0], getattr(use.mention.parent, "attr", "")
    method = given.program.lineage(batch.cls).method(name) if type(batch) is Object else None
    if method and len(method.parameters) == 1 and use.outward().mention.call:
        statements = syntax.statements(method.node)
        code = [s for s in statements if not isinstance(getattr(s, "value", None), ast.Constant)]
        if len(code) == 1 and isinstance(code[0], ast.Return):
            parts = code[0].value.elts if isinstance(code[0].value, ast.Tuple) else [code[0].value]
            own = (p for p in parts if isinstance(p, ast.Attribute) and syntax.is_self(p.value))
            fields = [part.attr for part in own]
            if len(fields) == len(parts):
                return use.outward().outward(), fields
    raise NoFixError(f"{line_of(use.site)} needs the object itself")


def _name_the_fields(given: Input, reads: list[_Read]) -> tuple[dict[str, str], list[Step]]:
    """Return the parameter for each field, and the edits that make forward use those."""
    forward, names, edits = given.path.entry, {}, []
    taken = {node.id for node in ast.walk(forward.node) if isinstance(node, ast.Name)}
    taken.update(forward.parameter_names)
    for name, other in given.path.facts.arguments.items():
        taken.update(other.fields if name != given.name else ())
    for read, fields in reads:
        for field in fields:
            names[field] = f"{given.name}_{field}" if field in taken else field
            if names[field] in taken:
                raise NoFixError(f"the name `{field}` is taken")
        text = ", ".join(names[field] for field in fields)
        is_bare = len(fields) == 1 or isinstance(read.mention.parent, ast.Assign)
        edits += rewrite.replace(
            forward.file.source, read.mention.node, text if is_bare else f"({text})"
        )
    return names, [(forward.file, edits)]


def _field_of(given: Input, call: Site, batch: str, field: str) -> str:
    """Return the code for a field. One that forward reads on one branch only may be missing."""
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
