"""`verify --model`: one forward and backward pass of a class that has no training script."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from dpfix.verify.child.errors import SetupError
from dpfix.verify.child.failures import describe_failure
from dpfix.verify.child.sources import Sources
from dpfix.verify.child.wrapped_calls import named_tensors
from dpfix.verify.protocol import Job


def build(job: Job, sources: Sources) -> tuple[nn.Module, list[Any]]:
    """Imports the file, and evaluates `--model` and `--input` in it."""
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


def train_one_step(model: nn.Module, inputs: list[Any]) -> None:
    wrapper = model if isinstance(model, nn.DataParallel) else nn.DataParallel(model)
    outputs = [tensor for _, tensor in named_tensors(wrapper.cuda()(*inputs), "")]
    losses = [_loss(tensor) for tensor in outputs if tensor.requires_grad]
    if losses:
        torch.autograd.backward(losses)


def _loss(output: torch.Tensor) -> torch.Tensor:
    # Unequal weights, because the plain sum of a softmax or a normalised output has no gradient.
    weights = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    return (output * weights).sum().real
