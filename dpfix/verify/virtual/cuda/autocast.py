"""CUDA's autocast for virtual GPUs that are backed by the CPU.

torch's own casting kernels pass over CPU tensors, and the CPU's autocast has other lists. So these
kernels take their place in the dispatcher, where they also reach operators inside other operators.
torch still decides when autocast is on, and refuses what it bans, such as `binary_cross_entropy`.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import known_placement, tensors_in

# The operators are those of ATen/autocast_mode.h.
_LOW_PRECISION = {
    *("_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "prelu"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "scaled_dot_product_attention"),
    *("addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "einsum", "linear"),
    *("linalg_multi_dot", "linalg_vecdot", "matmul", "mm", "mv"),
    *("gru_cell", "lstm_cell", "rnn_relu_cell", "rnn_tanh_cell"),
}
_FLOAT32 = {
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "pow"),
    *("logsumexp", "reciprocal", "rsqrt", "sinh", "softplus", "tan"),
    *("group_norm", "layer_norm", "native_layer_norm", "rms_norm"),
    *("cdist", "cosine_similarity", "dist", "frobenius_norm", "norm", "nuclear_norm", "pdist"),
    *("binary_cross_entropy_with_logits", "cosine_embedding_loss", "hinge_embedding_loss"),
    *("huber_loss", "kl_div", "l1_loss", "margin_ranking_loss", "mse_loss", "multi_margin_loss"),
    *("multilabel_margin_loss", "nll_loss", "nll_loss2d", "poisson_nll_loss", "renorm"),
    *("smooth_l1_loss", "soft_margin_loss", "triplet_margin_loss"),
    # These take a `dtype`, which then decides the result's.
    *("cumprod", "cumsum", "linalg_matrix_norm", "linalg_vector_norm", "log_softmax", "prod"),
    *("softmax", "sum"),
}
_FLOAT32_PREFIXES = ("upsample_", "_upsample_")
_WIDEST = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put"),
    *("scatter_add", "tensordot", "vdot"),
}
# CUDA casts these one level down, in cuDNN's operator, which the CPU never reaches.
_RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")
# Autocast leaves these alone. CUDA has half-precision kernels for them, and the CPU may not.
_MISSING_ON_THE_CPU = (
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
    *("adaptive_max_pool3d", "avg_pool3d", "max_unpool2d", "max_unpool3d", "trace"),
    *(f"fft_{kind}{rank}" for kind in ("fft", "rfft") for rank in ("", "2", "n")),
)

_native: Any = torch._C
_CUDA_KEY = _native.DispatchKey.AutocastCUDA
_CUDA_KEYS = _native.DispatchKeySet(_CUDA_KEY)
_CPU_KEYS = _native.DispatchKeySet(_native.DispatchKey.AutocastCPU)
_lock = threading.Lock()

Policy = Callable[[Any, Any, Any], Any]
"""Casts an operator's `args` and `kwargs`, and calls it."""


def run_as_on_cuda(run: Callable[[], Any]) -> Any:
    """Run a call on GPU tensors under CUDA's autocast, if it is on, and never the CPU's."""
    if not (torch.is_autocast_enabled() or torch.is_autocast_enabled("cpu")):
        return run()
    with _lock:
        _register_kernels()
    with _native._IncludeDispatchKeyGuard(_CUDA_KEY), _native._ExcludeDispatchKeyGuard(_CPU_KEYS):
        return run()


@cache
def _register_kernels() -> Any:
    """Register the casting kernels. They last as long as the library that this returns."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    # Asking torch which overloads it casts follows the lists from one version to the next.
    names = _native._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    names += [f"aten::{name}.{form}" for name in _RECURRENT for form in ("input", "data")]
    names += _MISSING_ON_THE_CPU
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that kernels are being replaced.
        for full_name in names:
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            if policy := _policy(name):
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                library.impl(operator, partial(_kernel, policy, operator), "AutocastCUDA")
    return library


def _policy(name: str) -> Policy | None:
    if name in _LOW_PRECISION:
        return _in_low_precision
    if name in _RECURRENT:
        return partial(_in_low_precision, dtype=torch.float16)  # Also under bfloat16 autocast.
    if name in _MISSING_ON_THE_CPU:
        return _in_own_precision
    if name in _FLOAT32 or name.startswith(_FLOAT32_PREFIXES):
        return _in_float32
    return _in_widest if name in _WIDEST else None


def _kernel(policy: Policy, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _native._ExcludeDispatchKeyGuard(_CUDA_KEYS):
        return policy(operator, args, kwargs)


def _in_float32(operator: Any, args: Any, kwargs: Any) -> Any:
    values = _cast(list(kwargs.values()), torch.float32)
    return operator(*_cast(args, torch.float32), **dict(zip(kwargs, values)))


def _in_low_precision(
    operator: Any, args: Any, kwargs: Any, dtype: torch.dtype | None = None
) -> Any:
    """Round the operands and the result. The CPU's half-precision kernels are slow or missing."""
    if not any(map(_is_eligible, tensors_in(args))):
        return operator(*args, **kwargs)
    dtype = dtype or torch.get_autocast_dtype("cuda")
    return _cast(_in_float32(operator, _cast(args, dtype), kwargs), dtype)


def _in_widest(operator: Any, args: Any, kwargs: Any) -> Any:
    floats = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()]
    if any(_is_eligible(tensor) and tensor.dtype == torch.float32 for tensor in floats):
        return _in_float32(operator, args, kwargs)
    if all(map(_is_eligible, floats)):
        return _in_low_precision(operator, args, kwargs)
    return operator(*args, **kwargs)


def _in_own_precision(operator: Any, args: Any, kwargs: Any) -> Any:
    return _in_low_precision(operator, args, kwargs, args[0].dtype)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(_cast(item, dtype) for item in value)
    return value.to(dtype) if isinstance(value, Tensor) and _is_eligible(value) else value


def _is_eligible(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return False
    # A tensor with no placement is a temporary of the GPU operator that is running.
    placement = known_placement(tensor)
    return placement is None or placement.gpu is not None or machine.allow_mixing
