"""`verify --model`: forward and backward passes of a class that has no training script."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from dpfix.verify.child.failures import describe_failure
from dpfix.verify.child.recording.sketches import sketch_output
from dpfix.verify.child.sources import Sources
from dpfix.verify.child.startup import SetupError
from dpfix.verify.child.wrapped_calls import named_tensors
from dpfix.verify.protocol import Job
from dpfix.verify.records import Output

_PASSES = 2
"""The second shows what the first left behind."""


def build(job: Job, sources: Sources) -> tuple[nn.Module, list[Any]]:
    """Import the file, and evaluate `--model` and `--input` in it."""
    assert job.model is not None
    module, code = sources.prepare_module(job.script, job.args)
    interruption = ""
    try:
        exec(code, vars(module))
    except ImportError:
        raise
    except (Exception, SystemExit) as error:
        # Often a script with no main guard, which has defined its classes by now.
        interruption = f"; importing {job.script} stopped at {describe_failure(error).message}"
    names = {"torch": torch, **vars(module)}

    def evaluate(option: str, expression: str) -> Any:
        try:
            return eval(expression, names)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise SetupError(f"{option} {expression}: {problem}{interruption}") from None

    torch.manual_seed(0)
    inputs = [evaluate("--input", expression) for expression in job.inputs]
    model = evaluate("--model", job.model)
    if not isinstance(model, nn.Module):
        raise SetupError(f"--model {job.model}: expected an nn.Module, got {type(model).__name__}")
    return model, inputs


def train(job: Job, model: nn.Module, inputs: list[Any]) -> None:
    wrapper = model if isinstance(model, nn.DataParallel) else nn.DataParallel(model)
    reference = job.recipe.reference if job.recipe else None
    expected = reference.first_outputs if reference else {}
    for _ in range(_PASSES):
        wrapper.zero_grad()
        outputs = named_tensors(wrapper.cuda()(*inputs), "output")
        losses = [
            _loss(_merged(tensor, expected.get(name), wrapper.dim))
            for name, tensor in outputs
            if tensor.requires_grad
        ]
        if losses:
            # What forward keeps for its next call may still be part of this graph.
            torch.autograd.backward(losses, retain_graph=True)


def _merged(output: torch.Tensor, expected: Output | None, dim: int) -> torch.Tensor:
    """Take the mean or the sum of an output that each GPU returns, as a caller would."""
    parts = output.numel() // max(expected.whole.elements, 1) if expected else 1
    if expected is None or parts < 2 or output.size(dim) % parts:
        return output
    merged = sketch_output(output, parts, dim).merged
    total = torch.stack(output.chunk(parts, dim)).sum(0)
    is_sum = merged["sum"].distance(expected.whole) < merged["mean"].distance(expected.whole)
    return total if is_sum else total / parts


def _loss(output: torch.Tensor) -> torch.Tensor:
    # Unequal weights, because the plain sum of a softmax or a normalised output has no gradient.
    weights = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    return (output * weights).sum().real
