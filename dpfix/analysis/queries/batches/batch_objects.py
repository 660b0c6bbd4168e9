"""Objects that carry a batch's tensors. DataParallel looks only into tuples, lists and dicts."""

import ast

from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.domain.values import Object, Site, Value
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.analysis.queries.batches.argument_sources import source_of, unconverted
from dpfix.analysis.queries.batches.argument_uses import argument_uses

_MAPPINGS = (".UserDict", ".Mapping", ".MutableMapping", ".BatchEncoding", ".BatchFeature")
_DICTS_WITH_FIELDS = ("EasyDict", "AttrDict", "Munch", "Box", "DotMap", "ModelOutput", "addict")
_GIVE_A_BATCH = ("next", "SimpleNamespace", "Namespace")


def is_user_mapping(program: Program, value: Value) -> bool:
    bases = program.lineage(value.cls).external if type(value) is Object else ()
    return any(base.endswith(_MAPPINGS) for base in bases)


def is_collection(program: Program, value: Object) -> bool:
    bases = program.lineage(value.cls).external
    return any(base.lower().endswith(("tuple", "dict", "list")) for base in bases) or any(
        isinstance(base, ast.Call) for base in value.cls.node.bases
    )


def fields_computed_with(program: Program, path: Summary, name: str) -> dict[str, Subject]:
    """The attributes of an argument that forward or a child of it computes with."""
    subject = path.facts.arguments[name]
    subjects = [subject]
    if path.children and not subject.is_tensor_somewhere():
        reads = [use for use in argument_uses(program, path, name) if use.field]
        handed = (u.path.facts.arguments.get(syntax.last_name(u.mention.node)) for u in reads)
        subjects += filter(None, handed)
    fields = (item for found in subjects for item in found.fields.items())
    return {n: f for n, (f, _) in fields if f.on_device or f.is_tensor_somewhere()}


def is_unknown_batch(program: Program, argument: Site, fields: list[str]) -> bool:
    """Whether a value of unknown class with these fields is neither a named tuple nor a dict."""
    assert isinstance(argument.node, ast.expr)
    source = unconverted(source_of(argument, argument.node))
    if isinstance(source, ast.Call) and syntax.last_name(source.func) not in _GIVE_A_BATCH:
        return False
    file = argument.file
    return not (
        may_be_a_named_tuple(program, file, fields) or _has_dicts_with_fields(program, file)
    )


def _has_dicts_with_fields(program: Program, file: File) -> bool:
    bases = program.references(file, "dict", "OrderedDict", nearby=True)
    has_own = any(isinstance(use.parent, ast.ClassDef) for _, use in bases)
    return has_own or any(program.references(file, *_DICTS_WITH_FIELDS, nearby=True))


def may_be_a_named_tuple(program: Program, file: File, fields: list[str]) -> bool:
    """Whether a PackedSequence, or a named tuple of the project's, may have these fields."""
    if "batch_sizes" in fields:
        return True
    for _, use in program.references(file, "namedtuple", "NamedTuple", nearby=True):
        texts = (str(node.value) for node in ast.walk(use.parent) if isinstance(node, ast.Constant))
        declared = {word for text in texts for word in text.replace(",", " ").split()}
        is_spelled_out = not (use.call and any(map(syntax.identifiers, use.call.args[1:2])))
        if not is_spelled_out or set(fields) & (declared | syntax.identifiers(use.parent)):
            return True
    return False
