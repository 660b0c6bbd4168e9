"""What could go wrong if a tensor attribute became a buffer."""

import ast
from functools import partial

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Assignment, Attribute, Origin, Place, Tensor, is_none
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File
from dpfix.analysis.queries.devices.anchors import unproved_arguments
from dpfix.analysis.queries.devices.model_moves import casts_a_model, sends_a_model_to_the_cpu
from dpfix.analysis.queries.devices.placement import moved_layers
from dpfix.analysis.queries.modules.callers import is_never_moved
from dpfix.analysis.queries.modules.uses import attribute_uses, is_reflected, may_be_reassigned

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


def buffer_obstacle(program: Program, reads: list[Origin]) -> str | None:
    """Why the attribute behind these reads cannot be a buffer, if there is a reason."""
    for attribute in dict.fromkeys(read.attribute for read in reads):
        assert attribute
        cls = attribute.owner
        if cls is None or not program.lineage(cls).is_module:
            return "it does not belong to a module"
        if reason := (
            _definition_obstacle(program, cls, attribute)
            or _use_obstacle(program, cls, attribute, reads)
            or program.remember(
                ("buffers", cls.file), partial(_project_obstacle, program, cls.file)
            )
        ):
            return reason
    return _forward_obstacle(reads)


def _project_obstacle(program: Program, file: File) -> str | None:
    scripted = (other.dotted(use.node) for other, use in program.references(file, "script"))
    if "torch.jit.script" in scripted or any(program.references(file, "ScriptModule")):
        return "TorchScript would save it in checkpoints"
    if any(program.references(file, *program.names_ending(file, "DistributedDataParallel"))):
        return "DistributedDataParallel would overwrite it from rank 0"
    if casts_a_model(program, file):
        return "casting the model would change its precision"
    if any(program.calls(file, "buffers", "named_buffers")) or any(
        program.references(file, "_buffers")
    ):
        return "other code walks the module's buffers"
    if any(_walks_attributes(use) for _, use in program.references(file, "vars", "__dict__")):
        return "other code walks the module's plain attributes"
    return "`to_empty` would wipe it" if any(program.calls(file, "to_empty")) else None


def _walks_attributes(use: syntax.Mention) -> bool:
    """Whether a use is like `self.__dict__.items()` or `vars(model).items()`."""
    if use.call is None:
        return use.is_own and syntax.last_name(use.parent) == "items"
    owners = (owner.id for owner in use.call.args if isinstance(owner, ast.Name))
    return syntax.last_name(use.parents[-2]) == "items" and not all(
        map(hints.looks_like_settings, owners)
    )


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
        if is_none(value) and assignment.initialised and _is_simple(assignment):
            continue
        if type(value) is not Tensor or value.otherwise == "other" or value.subject:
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
            value.made and syntax.calls_in(assignment.site.node, "to")
        ):
            return "it may be a view of another tensor"
        if value.place is not Place.CPU and sends_a_model_to_the_cpu(program, cls.file):
            return "it would follow the module back to the CPU"
        if value.place is Place.CPU and moved_layers(program, cls):
            return "the layers are moved one by one, which would leave it behind"
        if value.place is Place.CPU and is_never_moved(program, cls):
            return "the module is never moved"
    return None


def _is_simple(assignment: Assignment) -> bool:
    node = assignment.site.node
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        target = node.targets[0]
    elif isinstance(node, ast.AnnAssign):
        target = node.target
    else:
        return False
    return isinstance(target, ast.Attribute) and syntax.is_self(target.value)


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


def _is_harmless(mention: syntax.Mention) -> bool:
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
                root.position != 0 or hints.looks_like_lengths(root.name) for root in roots
            ):
                return "it meets an argument that callers may keep on the CPU"
    return None
