"""torch's functions of several tensors, and which of their arguments must share a device."""

from dataclasses import replace

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Event, Happening, Signature
from dpfix.analysis.domain.values import (
    DATA,
    NUMBER,
    SIZE,
    UNKNOWN,
    Items,
    Tensor,
    Value,
    constant_of,
    force,
    tensors_in,
)
from dpfix.analysis.interpreter.behaviours import call_value
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.plain import FALSE
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.registry import models, returns, within
from dpfix.analysis.libraries.tensors.axes import after_insertion, after_removal, with_axis_at
from dpfix.analysis.libraries.tensors.factories import create
from dpfix.analysis.libraries.tensors.operations import mix, on_tensors, with_in_place
from dpfix.analysis.project import syntax

on_tensors("add sub mul div pow", "input~ other~ * exponent~")
on_tensors(
    "true_divide floor_divide fmod remainder eq ne lt le gt ge multiply divide subtract "
    "logical_xor bitwise_and bitwise_or",
    "input!~ other~",
)
on_tensors("maximum minimum atan2 logical_and logical_or", "input!~ other!~")
on_tensors("lerp", "input! end! weight~")
on_tensors("addcmul", "input! tensor1! tensor2!~")
on_tensors("addcdiv", "input! tensor1! tensor2!")
on_tensors("masked_fill", "input! mask! value")
on_tensors("masked_scatter", "input! mask! source!")
on_tensors(
    "matmul bmm mv dot outer ger inner kron cross masked_select cdist cosine_similarity "
    "pairwise_distance solve tensordot take prelu bucketize grid_sample embedding",
    "input! other! * mat2! vec! mask! x1! x2! weight! boundaries! grid!",
)
on_tensors("dist", "input!~ other!~", rank=0)
on_tensors(
    "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "input! weight! bias?",
)
on_tensors("multinomial", "input! num_samples replacement")
on_tensors("bilinear", "input! input2! weight! bias?")
on_tensors("batch_norm instance_norm", "input! running_mean? running_var? weight? bias?")
on_tensors("layer_norm group_norm", "input! normalized_shape weight? bias?")
on_tensors("gather index_select index_fill", "input! dim index! value")
on_tensors("scatter", "input! dim index! src?")
on_tensors("scatter_add index_add index_copy", "input! dim index! src! * source!")
on_tensors("addmm baddbmm", "input! mat1! mat2! * batch1! batch2!")
on_tensors("scaled_dot_product_attention", "query! key! value! attn_mask?")
on_tensors("stft istft", "input! n_fft hop_length win_length window?")


@models("torch.mm", "torch.spmm", signature="input! mat2!")
def _product(frame: Frame, call: Event) -> Value:
    node, matrix = call.operand("input") or (None, UNKNOWN)
    if type(matrix) is Tensor and matrix.subject:
        matrix.subject.is_unbatched |= hints.looks_like_adjacency(syntax.last_name(node))
    return mix(frame, call)


@models(*with_in_place("clamp clip clamp_min clamp_max"), signature="input! min^ max^")
def _clamp(frame: Frame, call: Event) -> Value:
    """Let the bounds meet the input. If one is a number, torch reads the other as a number too."""
    if any(type(constant_of(call[bound])) in (int, float) for bound in ("min", "max")):
        call.signature = Signature("input!~ min max")
    return mix(frame, call)


@models("torch.einsum")
def _einsum(frame: Frame, call: Event) -> Value:
    operands = len(call.arguments.positional)
    call.signature = Signature("equation " + " ".join(f"operand{n}!" for n in range(operands)))
    return mix(frame, call)


@models(*within("torch", torch_api.JOINS), signature="tensors+ dim")
def _join(frame: Frame, call: Event) -> Value:
    result, members, dim = mix(frame, call), tensors_in(call["tensors"]), call.constant("dim", 0)
    if not members or call.operand("axis") or not all(member.axis for member in members):
        return result
    first = members[0]
    if call.function == "stack":
        result.axis = with_axis_at(first, None, after_insertion(first, dim)).axis
    elif call.function in ("cat", "concat") and after_removal(first, [dim]) is not None:
        result.axis = first.axis
    return result


@models("torch.where", signature="condition!~ input~ other~")
def _where(frame: Frame, call: Event) -> Value:
    given = call.arguments
    if len(given.all()) == 1:
        return Items("tuple", [mix(frame, call)])
    # It fetches an operand with no dims from any device.
    positional = [
        (node, NUMBER if _is_stray_scalar(value) else value) for node, value in given.positional
    ]
    return mix(frame, replace(call, arguments=replace(given, positional=positional)))


def _is_stray_scalar(value: Value) -> bool:
    value = force(value)
    return type(value) is Tensor and value.rank == 0 and bool(value.origins)


@models(*with_in_place("normal"), signature="mean~ std~")
def _normal(frame: Frame, call: Event) -> Value:
    has_tensors = any(tensors_in(force(value)) for _, value in call.arguments.all())
    return mix(frame, call) if has_tensors else create(frame, call) or UNKNOWN


@models("torch.binary_cross_entropy_with_logits", signature="input! target! weight? * pos_weight~")
@models("torch.ctc_loss", signature="log_probs!")
@models(
    *within("torch", "cross_entropy binary_cross_entropy nll_loss"),
    signature="input! target! weight?",
)
@models(
    *within("torch", "mse_loss l1_loss smooth_l1_loss huber_loss kl_div"),
    signature="input! target!",
)
def _loss(frame: Frame, call: Event) -> Value:
    result = mix(frame, call)
    result.rank, result.axis = reduced_rank(call), None
    return result


def reduced_rank(call: Event) -> int | None:
    """Return 0 for a loss, or a loss layer, that is reduced to one number, and else None."""
    reduces = call.constant("reduction", "mean") in ("mean", "sum", "batchmean")
    return 0 if reduces and not call.operand("reduce") else None


@models("torch.*")
def _other(frame: Frame, call: Event) -> Value | None:
    """Model any other function: its first argument and all sure tensors must share a device."""
    name = call.function
    if call.receiver is UNKNOWN and torch_api.NOT_TENSORS.match(name):
        return NUMBER if name.startswith("is_") or name == "numel" else None
    if name.endswith("_loss"):
        return _loss(frame, call)
    result = mix(frame, call)
    if name in ("meshgrid", "broadcast_tensors"):
        return Items("tuple", [result])
    if name in ("unique", "unique_consecutive", "nonzero", "lstsq", "multi_head_attention_forward"):
        result.otherwise = "other"
    return result


models(*within("torch.sparse", torch_api.LEGACY_TYPES))(mix)


returns(DATA, "torch.finfo", "torch.iinfo")
returns(SIZE, "torch.Size")


@models("torch.jit.is_tracing", "torch.onnx.is_in_onnx_export")
def _is_exporting(frame: Frame, call: Event) -> Value:
    """Give False in a replica, which is trained and never exported."""
    return FALSE if frame.run.in_replica else NUMBER


@models("torch.**")
def _question(frame: Frame, call: Event) -> Value | None:
    return NUMBER if call.function.startswith("is_") or call.function == "device_count" else None


@models("torch.nn.init.*", signature="tensor")
def _initialise(frame: Frame, call: Event) -> Value | None:
    for tensor in tensors_in(call["tensor"]):
        frame.note(Happening.PRESET, call.node, tensor)
        for origin in tensor.origins:
            origin.prefers_cpu = True
    return call["tensor"]


@models("torch.utils.checkpoint.checkpoint", signature="function")
def _recompute(frame: Frame, call: Event) -> Value:
    return call_value(frame, call["function"], replace(call.arguments.rest(), named={}))
