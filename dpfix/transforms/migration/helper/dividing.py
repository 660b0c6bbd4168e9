"""Divides a call that takes and returns anything, as a rehearsal has planned it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .nesting import _arrays, _map_arrays
from .ranks import _agreed, _generators, share_random_state
from .splitting import _anchor, _Border, _join, _on_own_rows, _own_rows


class _IndivisibleError(Exception):
    """The message says why a call has to see all rows."""


def _divide(model: nn.Module, run: Any, inputs: Any, count: int, cuts: Any, joins: Any) -> Any:
    """`cuts` and `joins` give the dim that holds the `count` rows, for each array in and out."""

    def cut(whole: Any, dim: int | None) -> Any:
        is_trained = getattr(whole, "requires_grad", False)
        return _share(_Border.apply(whole, None, model, False) if is_trained else whole, dim, count)

    def join(part: Tensor, dim: int | None) -> Tensor:
        return part if dim is None else _join(part, dim, _own_rows(count), count, model, anchor)

    anchor, (args, kwargs) = _anchor(model), _map_arrays(cut, inputs, cuts)
    with _on_own_rows(model):
        result = run(model, *args, **kwargs)
    parts, noise = _arrays(result), _generators()[-1][0]().sum().item()
    shapes = [
        [size / len(_own_rows(count)) if at == dim else size for at, size in enumerate(part.shape)]
        for part, dim in zip(parts, joins)
    ]
    nodes, weights = _graph(parts, _arrays((args, kwargs))), set(model.parameters())
    is_closed = all(node.variable in weights for node in nodes if hasattr(node, "variable"))
    if not _agreed(count, shapes, noise, is_closed, len(parts)) or len(parts) != len(joins):
        share_random_state()
        raise _IndivisibleError("the shape of its result depends on the rows")
    if not is_closed:
        raise _IndivisibleError("it trains a weight that is not among its parameters")
    # The newer its anchor, the sooner the exchange starts. Reentrant checkpoints must end first.
    if not any("Checkpoint" in node.name() for node in nodes):
        anchor = _anchor(model)
    return _map_arrays(join, result, joins)


def _share(array: Any, dim: int | None, count: int) -> Any:
    """This rank's part. A sample may fill several places along `dim`."""
    if dim is None:
        return array
    own, width = _own_rows(count), array.shape[dim] // count
    part = array[(slice(None),) * dim + (slice(own.start * width, own.stop * width),)]
    return part.contiguous() if dim and torch.is_tensor(part) and array.is_contiguous() else part


def _graph(results: list[Any], inputs: list[Any]) -> set[Any]:
    """The autograd nodes between them."""
    ends = {None, *(getattr(array, "grad_fn", None) for array in inputs)}
    found, queue = set(), [tensor.grad_fn for tensor in results]
    for node in queue:
        if node not in found and node not in ends:
            found.add(node)
            queue += [earlier for earlier, _ in node.next_functions]
    return found
