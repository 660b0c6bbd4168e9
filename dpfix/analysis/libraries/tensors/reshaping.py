"""torch's functions of one tensor: they keep its device, and may change its shape."""

from dataclasses import replace

from dpfix.analysis import hints
from dpfix.analysis.domain.conditions import simple_tests
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import (
    Axis,
    Items,
    Place,
    Tensor,
    Value,
    constant_of,
    force,
    leaves,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.registry import models, within
from dpfix.analysis.libraries.tensors.axes import (
    after_insertion,
    after_removal,
    after_swap,
    dim_index,
    position_of_rows,
    with_axis_at,
)
from dpfix.analysis.libraries.tensors.factories import on_requested_device
from dpfix.analysis.libraries.tensors.mixing import prove
from dpfix.analysis.libraries.tensors.operations import apply_to_one_tensor, mix, on_one_tensor
from dpfix.analysis.libraries.tensors.sizes import holds_lengths, note_sizes, sizes_in
from dpfix.analysis.project import syntax

_KEEP_THE_BATCH_IN_PLACE = "pad interpolate upsample one_hot"
_MODELLED_BELOW = {
    *("view", "reshape", "expand", "repeat", "transpose", "swapaxes", "t", "permute"),
    *("unsqueeze", "squeeze", "flatten", *_KEEP_THE_BATCH_IN_PLACE.split()),
}


@on_one_tensor(torch_api.ELEMENTWISE, "input requires_grad")
def _elementwise(frame: Frame, call: Event, tensor: Tensor) -> Value:
    name, result = call.function, tensor.derived(tensor.rank, keeps_dims=True)
    if name == "requires_grad_" and call.constant("requires_grad", True) is not False:
        tensor.tag = result.tag = tensor.tag or ("" if frame.run.in_replica else "trainable")
    elif name[-1] == "_":
        result.tag = tensor.tag
    elif name == "float" or (name in torch_api.CASTS and tensor.tag != "parameter"):
        result.tag = "" if tensor.tag == "buffer" else tensor.tag
    return result


@on_one_tensor(torch_api.LIKE | torch_api.NEW)
def _like(frame: Frame, call: Event, tensor: Tensor) -> Value:
    rank = tensor.rank if call.function in torch_api.LIKE else None
    if call.function in torch_api.NEW:
        note_sizes(frame, call.node, sizes_in(call.arguments.positional[1:]))
    fresh = Tensor(Place.CPU, rank=rank)
    return on_requested_device(frame, call.arguments, fresh) or tensor.derived(rank)


@on_one_tensor(torch_api.REDUCTIONS, "input dim keepdim")
def _reduce(frame: Frame, call: Event, tensor: Tensor) -> Tensor:
    if not (call.operand("dim") or call.operand("axis")):
        return tensor.derived(0)
    if call.function == "norm" or _is_padded(tensor):  # The second argument of `norm` is its order.
        return tensor.derived()
    dims = [constant_of(dim) for dim in leaves(call["dim"])]
    dim = after_removal(tensor, dims, kept=call.constant("keepdim", False))
    return with_axis_at(tensor, None, dim)


def _is_padded(tensor: Tensor) -> bool:
    """Tell whether a tensor is padded to this replica's longest row."""
    return bool(tensor.axis and tensor.axis.argument and tensor.axis.argument.padded_at)


@models(*within("torch", torch_api.EXTREMES), signature="input!~ dim~ keepdim * other~")
def _extreme(frame: Frame, call: Event) -> Value:
    other = force(call["dim"] if call.operand("dim") else call["other"])
    if type(other) is Tensor and not (
        other.subject and hints.looks_like_number(other.subject.name)
    ):
        return mix(frame, call)
    return apply_to_one_tensor(frame, call, _reduce_to_extreme)


def _reduce_to_extreme(frame: Frame, call: Event, tensor: Tensor) -> Value:
    if call.operand("dim") or call.operand("axis"):
        return Items("tuple", [tensor.derived()])
    result, given = tensor.derived(0), call.arguments.positional
    if call.function == "max" and given and not tensor.origins and holds_lengths(given[0][0]):
        result.tag = "longest"
    return result


@on_one_tensor(torch_api.SEQUENCES - {"meshgrid", "broadcast_tensors"})
def _several(frame: Frame, call: Event, tensor: Tensor) -> Value:
    return Items("tuple", [tensor.derived()])


@on_one_tensor("view reshape expand repeat")
def _resize(frame: Frame, call: Event, tensor: Tensor) -> Value:
    given = call.arguments.positional[1:]
    sizes, is_view = sizes_in(given), call.function in ("view", "reshape")
    # In `view(-1, width)` of a time-major tensor, the batch has gone into the first size.
    keeps_batch = is_view and tensor.axis and tensor.axis.dim < len(sizes) - 1
    note_sizes(frame, call.node, sizes, tensor.axis.dim if tensor.axis and keeps_batch else None)
    result = tensor.derived()
    if is_view and not call.arguments.spread:
        result.axis = position_of_rows(sizes)
        second = syntax.last_name(given[1][0]) if len(given) == 3 else ""
        if result.axis is None and hints.looks_like_batch_dim(second):
            return replace(tensor.derived(3), axis=Axis(None, 1), subject=None)
    return result


@on_one_tensor("transpose swapaxes t", "input dim0 dim1")
def _transpose(frame: Frame, call: Event, tensor: Tensor) -> Value:
    dim = after_swap(tensor, call.constant("dim0", 0), call.constant("dim1", 1))
    return with_axis_at(tensor, tensor.rank, dim)


@on_one_tensor("permute")
def _permute(frame: Frame, call: Event, tensor: Tensor) -> Value:
    order = [constant_of(dim) for dim in sizes_in(call.arguments.positional[1:])]
    dim = order.index(tensor.axis.dim) if tensor.axis and tensor.axis.dim in order else None
    return with_axis_at(tensor, tensor.rank, dim)


@on_one_tensor("unsqueeze", "input dim")
def _unsqueeze(frame: Frame, call: Event, tensor: Tensor) -> Value:
    rank = None if tensor.rank is None else tensor.rank + 1
    dim, tests = call.constant("dim"), (test for test, _ in simple_tests(frame.branch))
    # `if x.dim() == 2: x = x.unsqueeze(0)` is for one sample, whose dim 0 is no batch.
    if dim == 0 and any(syntax.identifiers(test) & {"dim", "ndim", "ndimension"} for test in tests):
        return tensor.derived(rank)
    return with_axis_at(tensor, rank, after_insertion(tensor, dim))


@on_one_tensor("squeeze", "input dim")
def _squeeze(frame: Frame, call: Event, tensor: Tensor) -> Value:
    return with_axis_at(tensor, None, after_removal(tensor, [call.constant("dim")]))


@on_one_tensor("flatten", "input start_dim")
def _flatten(frame: Frame, call: Event, tensor: Tensor) -> Value:
    start = dim_index(tensor, call.constant("start_dim", 0))
    stays = tensor.axis and start is not None and start > tensor.axis.dim
    return with_axis_at(tensor, None, tensor.axis.dim if tensor.axis and stays else None)


@on_one_tensor(_KEEP_THE_BATCH_IN_PLACE)
def _resample(frame: Frame, call: Event, tensor: Tensor) -> Value:
    axis = None if _is_padded(tensor) else tensor.axis
    return with_axis_at(tensor, None, axis.dim if axis else None)


@on_one_tensor(torch_api.SHAPE_OF_OTHER, "input other")
def _as_other(frame: Frame, call: Event, tensor: Tensor) -> Value:
    if type(other := call["other"]) is Tensor:
        prove(frame, other)
    return tensor.derived()


@on_one_tensor(torch_api.RESHAPES - _MODELLED_BELOW)
def _rearrange(frame: Frame, call: Event, tensor: Tensor) -> Value:
    return tensor.derived()
