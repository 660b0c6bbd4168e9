"""Notes what the wrapped models of one run do: their keys, outputs and gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from dpfix.verify.child.failures import Failure, describe_failure
from dpfix.verify.child.steady import BatchStatistics, random_state, steadied
from dpfix.verify.child.wrapped_calls import named_tensors
from dpfix.verify.protocol import CallRecord, Job, Report, Sample, without_wrappers
from dpfix.verify.virtual.calls import WrappedCall
from dpfix.verify.virtual.placement import unobserved

_OUTPUT_VALUES = 4096
_GRADIENT_VALUES = 128


class Recorder:
    def __init__(self, job: Job, report: Report, stop: Callable[[], None]) -> None:
        self.job = job
        self.report = report
        self.stop = stop
        self.enabled = True
        self.started_calls = 0
        self.fault: Failure | None = None
        """The first multi-GPU error of a wrapped call, whether or not the script caught it."""
        self.models: dict[int, tuple[str, nn.Module]] = {}
        self.trained: set[str] = set()
        Variable._execution_engine = _Engine(Variable._execution_engine, self._after_backward)  # type: ignore[assignment]

    def observe(self, call: WrappedCall, perform: Callable[[], Any]) -> Any:
        if not self.enabled:
            return perform()
        if self.started_calls == self.job.steps:
            self.stop()  # Not sooner, so that the last call gets its backward pass.
        self.started_calls += 1
        name = self._name_of(call)
        try:
            output = perform() if self.job.role == "trial" else self._record(name, call, perform)
        except Exception as error:
            # Training loops often catch everything, to get past a batch that is too large.
            if self.fault is None and (failure := describe_failure(error)).is_about_gpus:
                self.fault = failure
            raise
        self.report.completed_calls += 1
        self.report.unsplit_calls += len(call.gpus) > 1 and _batch_size(call) == 1
        return output

    def _name_of(self, call: WrappedCall) -> str:
        if id(call.module) not in self.models:
            name = type(call.module).__name__
            earlier = sum(type(other).__name__ == name for _, other in self.models.values())
            name += f"#{earlier + 1}" if earlier else ""
            self.models[id(call.module)] = (name, call.module)
            self.report.state_keys[name] = list(call.model.state_dict(keep_vars=True))
        return self.models[id(call.module)][0]

    def _record(self, name: str, call: WrappedCall, perform: Callable[[], Any]) -> Any:
        statistics, state_before = BatchStatistics(_batch_size(call), call.dim), random_state()
        with steadied(call.model), statistics:
            output = perform()
        outputs = dict(named_tensors(output, "output"))
        reasons = {
            "draws random numbers": random_state() != state_before,
            "returns one number per GPU": any(t.dim() == 0 for t in outputs.values()),
            "uses batch statistics": statistics.used,
        }
        half = (torch.float16, torch.bfloat16)
        tensors = [*outputs.values(), *call.model.parameters()]
        self.report.records.append(
            CallRecord(
                name,
                {path: _sample(tensor, _OUTPUT_VALUES) for path, tensor in outputs.items()},
                torch.is_autocast_enabled() or any(tensor.dtype in half for tensor in tensors),
                next((reason for reason, applies in reasons.items() if applies), ""),
            )
        )
        return output

    def _after_backward(self) -> None:
        if not self.models:
            return
        gradients = dict(self._gradients())
        for name, gradient in gradients.items():
            # DataParallel gives zeros, not None, to a parameter that forward does not use.
            if name not in self.trained and gradient is not None and gradient.to_dense().any():
                self.trained.add(name)
        self.report.without_gradient = [name for name in gradients if name not in self.trained]
        if self.report.records:
            self.report.records[-1].gradients = {
                name: None if gradient is None else _sample(gradient, _GRADIENT_VALUES)
                for name, gradient in gradients.items()
            }

    def _gradients(self) -> Iterator[tuple[str, Tensor | None]]:
        for model_name, module in self.models.values():
            for name, parameter in module.named_parameters():
                if parameter.requires_grad:
                    yield f"{model_name}.{without_wrappers(name)}", parameter.grad


class _Engine:
    """The autograd engine, with a callback after each pass that fills `.grad`."""

    def __init__(self, real: Any, callback: Callable[[], None]) -> None:
        self.real = real
        self.callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        result = self.real.run_backward(*args, **kwargs)
        if kwargs.get("accumulate_grad"):
            self.callback()
        return result


def _batch_size(call: WrappedCall) -> int | None:
    inputs = (tensor for _, tensor in named_tensors([call.args, call.kwargs], ""))
    return next((tensor.size(call.dim) for tensor in inputs if tensor.dim() > call.dim), None)


def _sample(tensor: Tensor, count: int) -> Sample:
    with unobserved():
        dense = tensor.detach().to_dense()
        flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten()
        flat = flat.double()
        # An odd stride does not stay in one column of the usual even-sized tensor.
        values = flat[:: (flat.numel() // count) | 1]
        mean_size = flat.nan_to_num(0, 0, 0).abs().sum().item() / max(flat.numel(), 1)
        return Sample(list(tensor.shape), values.tolist(), mean_size)
