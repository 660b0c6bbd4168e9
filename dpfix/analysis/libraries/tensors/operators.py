"""Python's operators on tensors: arithmetic, comparison, iteration and subscripts."""

import ast

from dpfix.analysis.domain.events import Happening, Operand
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Axis,
    Choice,
    Gathered,
    Items,
    Place,
    Plain,
    Tensor,
    Value,
    force,
    options,
    tensors_in,
)
from dpfix.analysis.interpreter.behaviours import (
    ARITHMETIC,
    BOUND,
    COMPARE,
    ELEMENT,
    IN_PLACE,
    IS_NONE,
    ITEM,
    NEGATE,
    SET_ITEM,
    UNPACK,
)
from dpfix.analysis.interpreter.expressions import arithmetic
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries.modules.stored import presume_tensor
from dpfix.analysis.libraries.tensors.attributes import part_of
from dpfix.analysis.libraries.tensors.axes import axis_after_index
from dpfix.analysis.libraries.tensors.mixing import (
    combine,
    is_known_tensor,
    meet,
    note_array_use,
    parts,
    prove,
    use_on_host,
)
from dpfix.analysis.libraries.tensors.sizes import is_longest
from dpfix.analysis.libraries.tensors.steps import (
    COMPARISON,
    INDEX,
    OPERATORS,
    OTHER_OPERATOR,
    ROW,
    record,
)
from dpfix.analysis.project.syntax import Located


@ARITHMETIC.of(Tensor, Choice, Gathered)
def _arithmetic(
    frame: Frame, node: Located, operator: ast.operator, first: Operand, second: Operand
) -> Value:
    is_product, left = isinstance(operator, ast.MatMult), first[1]
    operands = [first, second]
    for position, (operand, value) in enumerate(operands):
        other = operands[1 - position]
        if type(value) is Plain and value.kind == "array" and value.site:
            use_on_host(frame, *other)
        elif is_product and type(value) is Tensor:
            if value.subject and type(other[1]) is Tensor and not other[1].subject:
                prove(frame, value)
        elif is_product and (presumed := presume_tensor(frame, operand, value)):
            operands[position] = (operand, presumed)
    in_place = (
        isinstance(node, ast.AugAssign) and type(left) is Tensor and left.otherwise != "other"
    )
    result = combine(
        frame,
        node,
        operands,
        required=[first[0], second[0]],
        pointwise=not is_product,
        written=first[0] if in_place else None,
    )
    if result is None:
        if not any(type(v) is Gathered for _, value in operands for v in options(value)):
            return UNKNOWN
        result = Tensor(Place.UNKNOWN)
    tensors = [value for _, value in operands if type(value) is Tensor]
    if len(tensors) == 1:
        result.otherwise = "other" if tensors[0].otherwise == "other" else ""
        result.tag = "trainable" if tensors[0].tag == "trainable" else ""
    return record(frame, OPERATORS.get(type(operator), OTHER_OPERATOR), node, operands, result)


@IN_PLACE.of(Tensor)
def _in_place(frame: Frame, node: ast.AugAssign, tensor: Tensor, value: Value) -> bool:
    for origin in tensor.origins:
        origin.writes.append(frame.site(node))
    # The first replica shares its buffers with the original, so a counter in one is right.
    counts = tensor.tag == "buffer" and type(force(value)) is Plain
    if counts or isinstance(node.target, ast.Subscript):
        arithmetic(frame, node, node.op, (node.target, tensor), (node.value, value))
        return True
    return False


@COMPARE.of(Tensor, Gathered)
def _compare(frame: Frame, node: ast.Compare, left: Operand, right: Operand) -> Value | None:
    if isinstance(node.ops[0], ast.In | ast.NotIn | ast.Is | ast.IsNot):
        return None
    result = combine(frame, node, [left, right], pointwise=True) or Tensor(Place.UNKNOWN)
    return record(frame, COMPARISON, node, [left, right], result)


@IS_NONE.of(Tensor)
def _is_none(frame: Frame, node: ast.expr, tensor: Tensor) -> bool | None:
    is_certain = not (tensor.subject or tensor.otherwise or tensor.origins or tensor.tag)
    return False if is_certain and isinstance(node, ast.Name) and frame.caller else None


@NEGATE.of(Tensor)
def _negate(tensor: Tensor) -> Value:
    return tensor.derived(tensor.rank, keeps_dims=True)


@BOUND.of(Tensor, Plain)
def _bound(frame: Frame, node: ast.expr, value: Tensor | Plain) -> None:
    if type(value) is Tensor and value.subject:
        value.subject.is_number = True
    if is_longest(value):
        frame.note(Happening.SIZE, node, value)


@ELEMENT.of(Tensor)
def _element(frame: Frame, node: ast.expr, tensor: Tensor) -> Value:
    if tensor.subject:
        tensor.subject.iterated = tensor.subject.iterated or frame.site(node)
        row = part_of(tensor)
    else:
        row = tensor.derived(tensor.rank - 1 if tensor.rank else None)
    return record(frame, ROW, node, [(node, tensor)], row)


@UNPACK.of(Tensor)
def _unpack(frame: Frame, node: ast.expr, tensor: Tensor, names: list[str]) -> list[Value]:
    if not tensor.subject:
        return [_element(frame, node, tensor)] * len(names)
    found = [part_of(tensor, name) for name in names]
    for part in found:
        part.axis, part.roots = Axis(part.subject, 0), part.roots[-1:]
    return list(found)


@ITEM.of(Tensor)
def _index_tensor(frame: Frame, node: ast.Subscript, tensor: Tensor, key: Value) -> Value:
    operands: list[Operand] = [(node.value, tensor), (node.slice, key)]
    return record(frame, INDEX, node, operands, _indexed(frame, node, tensor, key))


def _indexed(frame: Frame, node: ast.Subscript, tensor: Tensor, key: Value) -> Tensor:
    subject, multiple = tensor.subject, isinstance(node.slice, ast.Tuple)
    if subject and not multiple and not isinstance(node.slice, ast.Slice):
        name = getattr(key, "constant", ...)
        if type(key) is not Tensor or key.subject:
            if isinstance(name, str):
                return part_of(tensor, name, inherits_kind=False)
            return part_of(tensor)
    if subject and multiple:
        note_array_use(frame, subject, arithmetic=False)
    if _meets_index(frame, node, tensor, key):
        return Tensor(Place.INPUT)
    keys = key.members if multiple and type(key) is Items else [key]
    result = tensor.derived(_indexed_rank(node, tensor.rank, keys))
    result.axis = axis_after_index(tensor.axis, node.slice, keys)
    return result


def _indexed_rank(node: ast.Subscript, rank: int | None, keys: list[Value]) -> int | None:
    written = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    if rank is None or len(written) != len(keys):
        return None
    for part, key in zip(written, keys, strict=True):
        if isinstance(part, ast.Constant) and part.value in (None, ...):
            rank += part.value is None
        elif isinstance(key, Items) or (isinstance(key, Tensor) and not key.subject):
            return None
        elif not isinstance(part, ast.Slice):
            rank -= 1
    return rank if rank >= 0 else None


def _meets_index(frame: Frame, node: ast.Subscript, tensor: Tensor, key: Value) -> bool:
    """Check a read's index, which may be on the CPU or with the tensor. True if they clash."""
    if not frame.run.in_replica or not isinstance(key, Tensor | Items):
        return False
    indices = [part for part in parts(node.slice, key) if is_known_tensor(part[2])]
    on_device = [(n, t) for n, _, t in indices if not t.origins and t.place is not Place.UNKNOWN]
    for part in indices:
        for move in part[2].moves:
            move.used_in.append(frame.function)
        if tensor.origins:
            for origin in part[2].origins:
                origin.peers |= dict.fromkeys(tensor.origins)
        elif part[2].origins and part[2].place in (Place.FIXED, Place.CURRENT):
            meet(frame, node, part, [(node.value, tensor)], "required")
    if tensor.origins and any(t.rank != 0 for _, t in on_device):
        meet(frame, node, (node.value, tensor, tensor), on_device, "required")
        return True
    return False


@SET_ITEM.of(Tensor)
def _store(frame: Frame, node: ast.Subscript, target: Tensor, key: Value, stored: Operand) -> None:
    for origin in target.origins:
        origin.writes.append(frame.site(node))
    if target.tag == "buffer" and frame.run.in_replica and target.place is Place.MODEL:
        frame.note(Happening.STORE_IN_WEIGHT, node, target, stored[1])
    indices = list(filter(is_known_tensor, tensors_in(key)))
    for move in (move for index in indices for move in index.moves):
        move.used_in.append(frame.function)
    # With a tensor as the index this is `index_put_`. It takes its indices from anywhere, and a
    # value with no dims too, but copies no other value across.
    values = [t for t in tensors_in(force(stored[1])) if t.rank != 0]
    if any(index.rank != 0 for index in indices) and values:
        if target.origins or any(value.origins for value in values):
            written = node.value if target.origins else None
            combine(frame, node, [(node.value, target), stored], pointwise=True, written=written)
