"""Turns a tensor attribute into a buffer, where nothing shows that this would do harm."""

import ast
import re

from dpfix.analysis import naming, placement, syntax
from dpfix.analysis.anchors import unproved_arguments
from dpfix.analysis.callers import constructing_scripts
from dpfix.analysis.facts import Origin
from dpfix.analysis.program import Program
from dpfix.analysis.scopes import Class
from dpfix.analysis.syntax import Mention
from dpfix.analysis.uses import attribute_uses, is_reflected, may_be_reassigned
from dpfix.analysis.values import Assignment, Attribute, Place, Tensor
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Options
from dpfix.transforms.fixes import spelling

_PROJECT_HAZARDS = [
    (re.compile(r"jit\.script\b|ScriptModule"), "TorchScript would save it in checkpoints"),
    (
        re.compile(r"DistributedDataParallel"),
        "DistributedDataParallel would overwrite it from rank 0",
    ),
    (
        re.compile(
            r"\.(?:half|bfloat16)\(\)|(?:model|net|module)\w*(?:\.\w+\([^()]*\))*\.(?:double|float|type)\("
            r"|(?:model|net|module)\w*\.to\([^()]*(?:dtype|float|half)|\)\.double\(\)"
        ),
        "casting the model would change its precision",
    ),
    (re.compile(r"(?:\.|named_)buffers\(|\._buffers\b"), "other code walks the module's buffers"),
    (
        re.compile(r"(?:vars\((?!args|opt|cfg|config)\w+\)|self\.__dict__)\.items"),
        "other code walks the module's plain attributes",
    ),
    (re.compile(r"\.to_empty\("), "`to_empty` would wipe it"),
]
_TO_CPU = re.compile(r"""\.(?:cpu\(|to\(['"]cpu)""")
_BACK_TO_CPU = re.compile(r"(?:model|net|module)\w*\.cpu\(")
_HARMLESS_READS = {
    "to",
    "cuda",
    "cpu",
    "shape",
    "size",
    "dim",
    "item",
    "tolist",
    "dtype",
    "type_as",
}


def obstacle(program: Program, options: Options, reads: list[Origin]) -> str | None:
    """Why the attribute behind these reads cannot be a buffer, if there is a reason."""
    if not options.supports(1, 6):
        return "torch before 1.6 would save it in checkpoints"
    for attribute in dict.fromkeys(read.attribute for read in reads):
        assert attribute
        cls = attribute.owner
        if cls is None or not program.lineage(cls).is_module:
            return "it does not belong to a module"
        reason = _definition_obstacle(program, cls, attribute) or _use_obstacle(
            program, cls, attribute, reads
        )
        if reason:
            return reason
        for pattern, reason in _PROJECT_HAZARDS:
            if program.shows(cls.file, pattern):
                return reason
    return _forward_obstacle(reads)


def _definition_obstacle(program: Program, cls: Class, attribute: Attribute) -> str | None:
    name = attribute.name
    if program.lineage(cls).declares(name) or name.startswith("__") or not name.isidentifier():
        return "`register_buffer` would not accept its name"
    if may_be_reassigned(program, attribute):
        return "other code may assign something else to it"
    if is_reflected(program, cls, name, "get") or is_reflected(program, cls, name, "set"):
        return "other code reaches it by its name"
    entered = program.blueprint(cls).facts.entered
    for assignment in attribute.assignments:
        value = assignment.value
        if type(value) is not Tensor or value.otherwise or value.subject:
            return "it is not always a tensor"
        if value.tag == "distribution":
            return "it is a distribution"
        if value.tag:
            return "it needs a gradient"
        if not assignment.initialised:
            return "it is assigned before `super().__init__()`"
        if assignment.late or not _is_simple(assignment):
            return "it is not assigned in a plain statement of the constructor"
        if value.place is Place.CPU and not (value.made and value.made.function in entered):
            return "other code holds the same tensor"
        if value.place is Place.UNKNOWN and not (
            value.made and ".to(" in assignment.site.file.source.segment(assignment.site.node)
        ):
            return "it may be a view of another tensor"
        if value.place is not Place.CPU and _returns_to_the_cpu(program, cls):
            return "it would follow the module back to the CPU"
        if value.place is Place.CPU and placement.moved_layers(program, cls):
            return "the layers are moved one by one, which would leave it behind"
        if value.place is Place.CPU and _is_never_moved(program, cls):
            return "the module is never moved"
    return None


def _returns_to_the_cpu(program: Program, cls: Class) -> bool:
    if not program.shows(cls.file, _TO_CPU):
        return False
    modules = (m for facts in constructing_scripts(program, cls) for _, m in facts.placements)
    moves = (device for module in modules if module.cls is cls for _, device in module.placed)
    return program.shows(cls.file, _BACK_TO_CPU) or any(d.place is Place.CPU for d in moves)


def _is_simple(assignment: Assignment) -> bool:
    node = assignment.site.node
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        target = node.targets[0]
    elif isinstance(node, ast.AnnAssign):
        target = node.target
    else:
        return False
    return isinstance(target, ast.Attribute) and syntax.is_self(target.value)


def _is_never_moved(program: Program, cls: Class) -> bool:
    """People do not move a loss that has no weights."""
    if program.has_state(program.blueprint(cls).module):
        return False
    for file, mention in program.mentions(cls.file, cls.name):
        holder = mention.parents[-2] if mention.call else None
        if isinstance(holder, ast.Assign):
            name = re.escape(syntax.last_name(holder.targets[0]))
            if not re.search(rf"{name}\.(?:to|cuda)\(|DataParallel\(\s*{name}\b", file.source.text):
                return True
        elif isinstance(holder, ast.Call) and holder.func is mention.call:
            return True
    return False


def _use_obstacle(
    program: Program, cls: Class, attribute: Attribute, reads: list[Origin]
) -> str | None:
    assigned = {a.site.node for read in reads if read.attribute for a in read.attribute.assignments}
    seen = {read.site.node for read in reads}
    constructors = {function.node for function in program.blueprint(cls).facts.entered}
    on_cpu = any(read.place is Place.CPU for read in reads)
    for _, mention in attribute_uses(program, cls, attribute.name):
        in_constructor = mention.function in constructors
        if mention.is_store:
            if mention.parent not in assigned:
                return "it is assigned again elsewhere"
        elif mention.node not in seen:
            if isinstance(
                mention.parent, ast.List | ast.Tuple | ast.Dict | ast.Assign | ast.Return
            ):
                return "other code holds the same tensor"
            if on_cpu and not in_constructor and not _is_harmless(mention):
                return "code outside forward may need it on the CPU"
    return None


def _is_harmless(mention: Mention) -> bool:
    while isinstance(mention.parent, ast.Subscript) and mention.parent.value is mention.node:
        mention = mention.outward()
    return isinstance(mention.parent, ast.Attribute) and mention.parent.attr in _HARMLESS_READS


def _forward_obstacle(reads: list[Origin]) -> str | None:
    for read in reads:
        if read.writes:
            return "forward changes it in place, and only the first replica's change would last"
        if read.place is Place.CPU and (read.host_uses or read.prefers_cpu):
            return "forward also uses it on the CPU"
        partners = (tensor for meeting in read.meetings for _, tensor in meeting.partners)
        if any(root.stays_behind for tensor in partners for root in tensor.roots):
            return "it meets an input that forward only moves afterwards"
        for roots in map(unproved_arguments, read.meetings if read.place is Place.CPU else ()):
            if roots and all(
                root.position != 0 or naming.LENGTHS.search(root.name) for root in roots
            ):
                return "it meets an argument that callers may keep on the CPU"
    return None


def edits(reads: list[Origin]) -> list[tuple[Assignment, list[Edit]]]:
    """Registers the attribute wherever no earlier assignment has certainly done so."""
    found: dict[ast.AST, tuple[Assignment, list[Edit]]] = {}
    for attribute in dict.fromkeys(read.attribute for read in reads):
        assert attribute
        for position, assignment in enumerate(attribute.assignments):
            branch = assignment.site.branch
            earlier = (other.site.branch for other in attribute.assignments[:position])
            if not any(branch[: len(other)] == other for other in earlier):
                found[assignment.site.node] = (assignment, _register(attribute.name, assignment))
    return list(found.values())


def _register(name: str, assignment: Assignment) -> list[Edit]:
    file, node = assignment.site.file, assignment.site.node
    assert isinstance(node, ast.Assign | ast.AnnAssign)
    source = file.source
    start, end = source.span(node)
    left = node.annotation if isinstance(node, ast.AnnAssign) else node.targets[0]
    equals = re.compile(r"=[ \t]*").search(source.text, source.span(left)[1])
    assert equals
    opening = f"self.register_buffer({spelling.string(file, name)}, "
    return [Edit(start, equals.end(), opening), Edit(end, end, ", persistent=False)")]
