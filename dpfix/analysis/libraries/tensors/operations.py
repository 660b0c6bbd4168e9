"""How to model a torch function on tensors. A method is its function, with the receiver first."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator

from dpfix.analysis.domain.events import Event, Operand
from dpfix.analysis.domain.values import UNKNOWN, Place, Plain, Tensor, Value, force, tensors_in
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.registry import SAME_FUNCTIONS, Model, models, within
from dpfix.analysis.libraries.tensors.attributes import shows_a_tensor
from dpfix.analysis.libraries.tensors.factories import as_tensor
from dpfix.analysis.libraries.tensors.mixing import combine, is_known_tensor, parts, prove

Reshaping = Callable[[Frame, Event, Tensor], Value]

_BEFORE_A_MOVE = {"float", "double", "half", "long", "int", "byte", "bool", "pin_memory"}
_NOT_OPERANDS = re.compile(r"len(?:gth)?s?$|^(?:size|dim|shape|dtype|device|generator|k)$")
"""torch's own keywords, for the functions whose signature is not given."""

SAME_FUNCTIONS.update(
    dict.fromkeys(within("torch", "nn.functional linalg fft special sparse _C._nn"), "torch")
)


def with_in_place(names: Iterable[str]) -> list[str]:
    plain = {name.rstrip("_") for name in within("torch", names)}
    return [*plain, *(f"{name}_" for name in plain)]


def on_one_tensor(names: Iterable[str], signature: str = "input") -> Callable[[Reshaping], Model]:
    """Register a model for functions whose first argument is the only tensor."""

    def register(meaning: Reshaping) -> Model:
        @models(*with_in_place(names), signature=signature)
        def model(frame: Frame, call: Event) -> Value:
            return apply_to_one_tensor(frame, call, meaning)

        return model

    return register


def apply_to_one_tensor(frame: Frame, call: Event, meaning: Reshaping) -> Value:
    first = call.operand("input")
    if first is None:
        return mix(frame, call)
    tensor, proves = as_tensor(frame, first), _proves(call)
    if proves:
        prove(frame, tensor)
    result = meaning(frame, call, tensor)
    for part in tensors_in(result):
        part.step = part.step if part is tensor else call
        if proves:
            part.subject = None
    _note_effects(frame, call, first)
    return result


def on_tensors(names: Iterable[str], signature: str, rank: int | None = None) -> None:
    """Register functions whose marked parameters must be on one device. See `Signature`."""

    @models(*with_in_place(names), signature=signature)
    def model(frame: Frame, call: Event) -> Value:
        result = mix(frame, call)
        result.rank = result.rank if rank is None else rank
        return result


def mix(frame: Frame, call: Event) -> Tensor:
    """Let a call's operands meet, and return a tensor on their device."""
    proves = _proves(call)
    operands: list[Operand] = []
    required: list[ast.expr] = []
    cpu_scalars: list[ast.expr] = []
    is_pointwise = False
    for (node, value), mark in _marked_arguments(call):
        if mark == "+":
            for member, whole, tensor in parts(node, value):
                required.append(member)
                if whole is tensor and whole is not value:
                    prove(frame, tensor)
        elif "!" in mark:
            tensor = as_tensor(frame, (node, value))
            value = value if tensors_in(force(value)) else tensor
            required.append(node)
            if proves and value is tensor:
                prove(frame, tensor)
        elif mark == "?" and not _is_surely_data(value):
            continue
        is_pointwise |= mark in ("^", "!~", "~")
        cpu_scalars += [node] if "~" in mark else []
        operands.append((node, value))
    first, out = call.arguments.positional[:1], call.arguments.named.get("out")
    written = out[0] if out else first[0][0] if first and call.name[-1] == "_" else None
    result = combine(
        frame,
        call.node,
        [*operands, *call.arguments.spread],
        required=required,
        pointwise=is_pointwise,
        written=written,
        cpu_scalars=cpu_scalars,
    ) or Tensor(Place.UNKNOWN)
    result.step = call
    if proves:
        result.subject = None
    if first:
        _note_effects(frame, call, first[0])
    return result


def _marked_arguments(call: Event) -> Iterator[tuple[Operand, str]]:
    signature, given = call.signature, call.arguments
    is_complete = any(signature.marks.values())
    for position, operand in enumerate(given.positional):
        if is_complete and position < len(signature.positional):
            mark = signature.marks[signature.positional[position]]
        else:
            mark = "" if is_complete else "?" if position else "!"
        if mark:
            yield operand, mark
    for keyword, operand in given.named.items():
        unlisted = (
            "?" if keyword == "out" or not (is_complete or _NOT_OPERANDS.search(keyword)) else ""
        )
        if mark := (is_complete and signature.marks.get(keyword)) or unlisted:
            yield operand, mark


def _proves(call: Event) -> bool:
    return call.receiver is UNKNOWN or shows_a_tensor(call.receiver, call.function, call.arguments)


def _is_surely_data(value: Value) -> bool:
    """Tell whether an optional argument is an operand. An unproved one is mostly a size."""
    if type(value) is Tensor:
        return bool(value.origins) or is_known_tensor(value)
    return type(value) is not Plain


def _note_effects(frame: Frame, call: Event, first: Operand) -> None:
    """Note changes in place, and where a move can go in a chain such as `.normal_().float()`."""
    name, (node, value) = call.function, first
    draws, in_place = name in torch_api.DRAWS, name[-1] == "_"
    if not (draws or in_place or name in _BEFORE_A_MOVE):
        return
    for tensor in tensors_in(value):
        for move in tensor.moves if draws or in_place else ():
            if move.end is node and move.form == "allocation":
                move.end = call.node
        for origin in tensor.origins:
            if draws:
                extends = origin.end is node and origin.kind != "held"
                origin.prefers_cpu |= not extends
            else:
                is_chained = name == "pin_memory" or (origin.kind == "created" and not in_place)
                extends = origin.end is node and is_chained
            if extends:
                origin.end, origin.kind = call.node, "created"
            if in_place and name != "requires_grad_":
                origin.writes.append(call.site)
