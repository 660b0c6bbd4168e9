"""Torch's functions on tensors. A method is a function whose first argument is its receiver."""

import ast
import re
from dataclasses import replace

from dpfix.analysis import naming, syntax, torch_api
from dpfix.analysis.evidence import Subject
from dpfix.analysis.facts import Operand, Packing
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.joins import join_all
from dpfix.analysis.semantics import factories
from dpfix.analysis.semantics.holding import presume_tensor
from dpfix.analysis.semantics.mixing import combine, parts, prove, use_on_host
from dpfix.analysis.values import (
    NOT_BATCH,
    UNKNOWN,
    Items,
    Place,
    Plain,
    Tensor,
    Value,
    force,
    tensors_in,
)

_SINGLE_OPERAND = (
    torch_api.ELEMENTWISE
    | torch_api.RESHAPES
    | torch_api.REDUCTIONS
    | torch_api.LIKE
    | torch_api.NEW
    | torch_api.SHAPE_OF_OTHER
    | (torch_api.SEQUENCES - {"meshgrid", "broadcast_tensors"})
)
_BEFORE_A_MOVE = {"float", "double", "half", "long", "int", "byte", "bool", "pin_memory"}
_SIZED = {"view", "reshape", "expand", "repeat"}


def operate(frame: Frame, name: str, arguments: Arguments, *, proves: bool = True) -> Value:
    """Without `proves`, the first argument may be a NumPy array or the like."""
    first = arguments.get(0, "input")
    in_place = name[-1] == "_"
    base = name[:-1] if in_place else name
    dimension = arguments.get(1, "dim")
    reduces = base in torch_api.EXTREMES and not (dimension and _may_be_a_tensor(dimension[1]))
    if first and (reduces or name in _SINGLE_OPERAND or base in _SINGLE_OPERAND):
        tensor = as_tensor(frame, first)
        if proves:
            prove(frame, tensor)
        result = _transform(frame, name, base, tensor, arguments)
        if proves:
            for part in tensors_in(result):
                part.subject = None
    else:
        result = _mix(frame, base, arguments, in_place, proves)
    if first and name in _BEFORE_A_MOVE:
        for tensor in tensors_in(first[1]):
            for origin in tensor.origins:
                if origin.end is first[0] and (origin.kind == "created" or name == "pin_memory"):
                    origin.end, origin.kind = arguments.node, "created"
    elif first and (in_place or name in torch_api.DRAWS):
        _note_effects(frame, name, first, arguments.node)
    return result


def as_tensor(frame: Frame, operand: Operand) -> Tensor:
    """The tensor that an operand has to be."""
    value = operand[1]
    if type(value) is not Tensor:
        found = [tensor for _, _, tensor in parts(*operand)]
        value = join_all(found) if found else presume_tensor(frame, *operand) or UNKNOWN
    return value if type(value) is Tensor else Tensor(Place.UNKNOWN)


def _may_be_a_tensor(value: Value) -> bool:
    value = force(value)
    return type(value) is Tensor and not (value.subject and naming.NUMBER.match(value.subject.name))


def _transform(frame: Frame, name: str, base: str, tensor: Tensor, arguments: Arguments) -> Value:
    if name in torch_api.ELEMENTWISE or base in torch_api.ELEMENTWISE:
        result = tensor.derived(tensor.rank, keeps_leading=True)
        if name == "requires_grad_" and getattr(arguments.value(1), "constant", ...) is not False:
            tensor.tag = result.tag = tensor.tag or ("" if frame.run.in_replica else "trainable")
        elif (
            name[-1] == "_"
            or name == "float"
            or (name in torch_api.CASTS and tensor.tag != "parameter")
        ):
            result.tag = "" if tensor.tag == "buffer" and name[-1] != "_" else tensor.tag
        return result
    if name in torch_api.LIKE or name in torch_api.NEW:
        if name in torch_api.NEW:
            factories.note_sizes(frame, arguments.rest())
        result = tensor.derived(tensor.rank if name in torch_api.LIKE else None)
        fresh = Tensor(Place.CPU, rank=result.rank)
        return factories.on_requested_device(frame, arguments, fresh) or result
    reduces = base in torch_api.REDUCTIONS or base in torch_api.EXTREMES
    if reduces and arguments.get(1, "dim") is None and "axis" not in arguments.named:
        result = tensor.derived(0)
        if base == "max" and not tensor.origins and is_lengths(arguments.positional[:1]):
            result.tag = "longest"
        return result
    if base in torch_api.SEQUENCES or base in torch_api.EXTREMES:
        return Items("tuple", [tensor.derived()])
    if base in _SIZED:
        factories.note_sizes(frame, arguments.rest())
        if base in ("view", "reshape") and _puts_the_batch_second(arguments.positional[1:]):
            return replace(tensor.derived(3), leading=NOT_BATCH, subject=None)
    elif name in torch_api.SHAPE_OF_OTHER and type(other := arguments.value(1)) is Tensor:
        prove(frame, other)
    if isinstance(tensor.leading, Subject) and _moves_dim_zero(base, arguments):
        return replace(tensor.derived(tensor.rank), leading=NOT_BATCH)
    grown = base == "unsqueeze" and tensor.rank is not None
    return tensor.derived((tensor.rank or 0) + 1 if grown else None)


def _puts_the_batch_second(sizes: list[Operand]) -> bool:
    return len(sizes) == 3 and bool(naming.BATCH_DIM.match(syntax.last_name(sizes[1][0])))


def _moves_dim_zero(name: str, arguments: Arguments) -> bool:
    dims = [getattr(value, "constant", ...) for _, value in arguments.positional[1:]]
    if name == "permute":
        return bool(dims) and type(dims[0]) is int and dims[0] != 0
    return name == "transpose" and dims in ([0, 1], [1, 0])


def is_lengths(operands: list[Operand]) -> bool:
    """Whether the one operand holds the lengths of this call's sequences."""
    node = operands[0][0] if len(operands) == 1 else None
    if isinstance(node, ast.Call):
        # `(ids != 0).sum(1)` or `mask.sum(1)`
        return syntax.last_name(node.func) == "sum" and bool(
            re.search(r"!=|\.ne\(|mask", ast.unparse(node))
        )
    return isinstance(node, ast.Name) and bool(naming.LENGTHS.search(node.id))


def _mix(frame: Frame, name: str, arguments: Arguments, in_place: bool, proves: bool) -> Value:
    pointwise = name in torch_api.POINTWISE
    is_loss = bool(torch_api.LOSSES.search(name))
    positions = (0, 1) if is_loss else torch_api.TENSOR_POSITIONS.get(name, (0,))
    limit = torch_api.HOST_ARGUMENTS.get(name)
    operands: list[Operand] = []
    required: list[ast.expr] = []
    for position, (node, value) in enumerate(arguments.positional[:limit]):
        if name in torch_api.JOINS and position == 0:
            required += [element for element, _, _ in parts(node, value)]
        elif position in positions or (name == "einsum" and position):
            tensor = as_tensor(frame, (node, value))
            value = value if tensors_in(force(value)) else tensor
            required.append(node)
            if proves and value is tensor:
                prove(frame, tensor)
        elif not pointwise and not _is_surely_data(value):
            continue
        operands.append((node, value))
    operands += arguments.spread
    for keyword, (node, value) in arguments.named.items():
        if not torch_api.HOST_KEYWORDS.search(keyword) and _is_surely_data(value):
            operands.append((node, value))
    if name in torch_api.JOINS and operands:
        for _, whole, tensor in parts(*operands[0]):
            if whole is tensor and whole is not operands[0][1]:
                prove(frame, tensor)

    if name in ("mm", "spmm") and operands:
        if naming.ADJACENCY.match(syntax.last_name(operands[0][0])):
            frame.run.facts.unbatched.append(operands[0][1])
    out = arguments.named.get("out")
    written = out[0] if out else arguments.positional[0][0] if in_place and operands else None
    # `masked_fill` accepts a 0-dim value, but not a 0-dim mask; both are rare.
    result = combine(
        frame, arguments.node, operands, required=required, pointwise=pointwise, written=written
    )
    if result is None:
        if name == "normal":
            return factories.create(frame, "normal", arguments)
        return Tensor(Place.UNKNOWN)
    if proves:
        result.subject = None
    if name == "stack" and getattr(arguments.value(1, "dim"), "constant", 0) == 0:
        if operands and all(isinstance(t.leading, Subject) for t in tensors_in(operands[0][1])):
            result.leading = NOT_BATCH if tensors_in(operands[0][1]) else None
    if is_loss:
        reduction = syntax.literal(syntax.keyword(arguments.node, "reduction"), "mean")
        result.rank = 0 if reduction in ("mean", "sum", "batchmean") else None
    if name in torch_api.SEQUENCES or (name == "where" and len(operands) == 1):
        return Items("tuple", [result])
    if name in torch_api.SOMETIMES_SEQUENCES:
        result.otherwise = "other"
    return result


def _is_surely_data(value: Value) -> bool:
    """In an optional position, an unproved argument is more often a size or a flag."""
    if type(value) is Tensor:
        return not value.subject or bool(value.origins) or value.subject.is_tensor_somewhere()
    return type(value) is not Plain


def _note_effects(frame: Frame, name: str, first: Operand, call: ast.Call) -> None:
    node, value = first
    for tensor in tensors_in(value):
        for move in tensor.moves:
            if move.end is node and move.form == "allocation":
                move.end = call
        for origin in tensor.origins:
            if name in torch_api.DRAWS:
                if origin.end is node and origin.kind != "held":
                    origin.end, origin.kind = call, "created"
                else:
                    origin.prefers_cpu = True
            if name[-1] == "_" and name != "requires_grad_":
                origin.writes.append(frame.site(call))


def rnn_utility(frame: Frame, name: str, arguments: Arguments) -> Value:
    """The functions of `torch.nn.utils.rnn`."""
    first = arguments.get(0, "input") or arguments.named.get("sequence")
    data = as_tensor(frame, first) if first else Tensor(Place.UNKNOWN)
    facts, call = frame.run.facts, arguments.node
    if name == "pack_padded_sequence":
        prove(frame, data)
        lengths = arguments.get(1, "lengths")
        batch_first = syntax.literal(syntax.argument(call, 2, "batch_first"), False)
        if lengths:
            use_on_host(frame, *lengths)
        facts.packings.append(Packing(frame.snapshot(call), first, lengths, batch_first))
        return replace(data.derived(keeps_leading=batch_first is False), subject=None, tag="packed")
    if name == "pad_packed_sequence":
        facts.unpackings.append(frame.snapshot(call))
        return Items("tuple", [replace(data.derived(), subject=None), UNKNOWN], exact=True)
    if name == "pad_sequence" and frame.run.in_replica and not data.origins:
        rows = Subject()
        rows.padded_at = frame.site(call)
        return replace(data.derived(), subject=None, leading=rows)
    packed = name in ("pack_sequence", "PackedSequence")
    return replace(data.derived(), subject=None, tag="packed" if packed else "")
