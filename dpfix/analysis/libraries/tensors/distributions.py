"""`torch.distributions`. A distribution stands for the tensors that it holds."""

import ast
from dataclasses import replace

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.values import UNKNOWN, Place, Plain, Tensor, Value, force
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries.registry import models
from dpfix.analysis.libraries.tensors.factories import made_on_cpu
from dpfix.analysis.libraries.tensors.mixing import combine


@models("torch.distributions.**")
def _distribution(frame: Frame, call: Event) -> Value | None:
    given = call.arguments.all()
    if call.function != "kl_divergence" and not call.function[0].isupper():
        return None
    held = combine(frame, call.node, given, pointwise=True)
    if call.function == "kl_divergence":
        return replace(held, rank=None) if held else Tensor(Place.UNKNOWN)
    if held is None:
        known = all(type(force(value)) is Plain for _, value in given)
        return Tensor(Place.CPU if known else Place.UNKNOWN, rank=0, tag="distribution")
    return replace(held, tag="distribution", subject=None)


def distribution_method(
    frame: Frame, receiver: ast.expr, tensor: Tensor, name: str, arguments: Arguments
) -> Value:
    if name in ("sample", "rsample", "sample_n"):
        for origin in tensor.origins:
            origin.prefers_cpu = True
        sample = tensor.derived(None if arguments.all() else tensor.rank)
        if tensor.place is Place.CPU and not tensor.origins:
            return made_on_cpu(frame, arguments.node, sample)
        return sample
    if name == "expand":
        return replace(tensor, rank=None)
    operands = [(receiver, tensor), *arguments.all()]
    result = combine(frame, arguments.node, operands, pointwise=True)
    return replace(result, rank=None) if result else UNKNOWN
