"""Fills a `RankLog` as one rank runs. It changes nothing that the script computes."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from dpfix.verify.child.failures import shortened
from dpfix.verify.child.ranks.board import Board
from dpfix.verify.child.ranks.model_calls import ModelCalls
from dpfix.verify.child.ranks.waiting import Heart
from dpfix.verify.child.usage_counter import when_trained
from dpfix.verify.child.wrapped_calls import BackwardPass, Observer, Perform, named_tensors, rows_of
from dpfix.verify.protocol import SCRATCH_FOLDER
from dpfix.verify.rank_logs import Digest, Fed, RankLog
from dpfix.verify.scratch.opening import CHANGING
from dpfix.verify.virtual import process_groups
from dpfix.verify.virtual.placement import unobserved, user_frames

_FIRST_STEPS, _THEN_EVERY = 20, 100
_MOST_ROWS = 4096
_NOT_RESULTS = ("/dev/", "/proc/", "/sys/")
_CACHES = ("~/.cache", "~/Library/Caches", "~/.matplotlib")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "MPLCONFIGDIR")


class Watcher(Observer):
    def __init__(self, board: Board, rank: int, ranks: int, workspace: str = "") -> None:
        self.log = RankLog()
        self.heart = Heart(board, rank, ranks)
        self._board, self._rank = board, rank
        self._calls = ModelCalls(self._on_call)
        self._names: dict[int, tuple[str, Tensor]] = {}
        self._trained: dict[str, nn.Module] = {}
        self._has_optimizer = False
        self._process = os.getpid()
        register_optimizer_step_post_hook(self._after_update)
        self._watch_files(workspace or str(board.folder))

    def end(self, error: BaseException | None = None) -> None:
        if os.getpid() == self._process:
            self.log.gpus.update(map(_gpu_name, process_groups.gpus_used))
            self._board.post(self._rank, self.log)
            self.heart.end(error)

    def backward(self, backward: BackwardPass, perform: Perform) -> Any:
        if backward.inputs is not None:
            return perform()
        with self._calls.paused():
            result = perform()
        self.log.has_group |= dist.is_available() and dist.is_initialized()
        if not self._has_optimizer:  # The script may update its weights by hand.
            weights = (w for model in self._trained.values() for w in model.parameters())
            self._note_weights(weights)
        self.log.steps += 1
        return result

    def _on_call(self, name: str, model: nn.Module, inputs: Any, perform: Perform) -> Any:
        rows = rows_of(inputs, 0)
        if not (rows and torch.is_grad_enabled()):
            return perform()
        step = self.log.steps + 1
        fed = [_fed(step, name, inputs)] if step <= _FIRST_STEPS else []
        output, is_counted = perform(), False

        def count() -> None:
            nonlocal is_counted
            if not is_counted:
                is_counted = True
                self.log.rows.append(rows)
                self.log.fed += fed
                self._note_model(name, model)

        when_trained(output, count)
        return output

    def _note_model(self, name: str, model: nn.Module) -> None:
        if name not in self._trained:
            self._trained[name] = model
            for path, weight in model.named_parameters():
                self._names.setdefault(id(weight), (f"{name}.{path}", weight))

    def _after_update(self, optimizer: Any, *ignored: Any) -> None:
        self._has_optimizer = True
        self._note_weights(w for group in optimizer.param_groups for w in group["params"])

    def _note_weights(self, weights: Iterable[Tensor]) -> None:
        digests, gpus = {}, set()
        for weight in weights:
            if weight.requires_grad and not nn.parameter.is_lazy(weight):
                nameless = f"weight {len(self._names) + 1}, of shape {list(weight.shape)}"
                name, _ = self._names.setdefault(id(weight), (nameless, weight))
                digests[name] = _digest(weight)
                gpus.add(weight.get_device())
        self.log.gpus.update(_gpu_name(gpu) for gpu in gpus if gpu >= 0)
        self.log.last_weights.update(digests)
        if self.log.steps <= _FIRST_STEPS or self.log.steps % _THEN_EVERY == 0:
            self.log.weights.setdefault(self.log.steps, {}).update(digests)

    def _watch_files(self, own_folder: str) -> None:
        set_aside, real_save = (
            os.path.realpath(self._board.folder / SCRATCH_FOLDER / "files"),
            torch.save,
        )

        def note(path: Any, *into: set[str]) -> None:
            if isinstance(path, (str, bytes, os.PathLike)):
                name = os.path.abspath(os.fsdecode(path)).removeprefix(set_aside)
                if not name.startswith((own_folder, *_NOT_RESULTS)) and not _is_a_cache(name):
                    for files in into:
                        files.add(shortened(name))

        def audit(event: str, args: tuple[Any, ...]) -> None:
            # Without a mode it is `os.open`, which serves locks and shared memory.
            if event == "open" and args[1] is not None and args[2] & CHANGING:
                note(args[0], self.log.written)

        @wraps(real_save)
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            is_path = isinstance(f, (str, os.PathLike))
            note(f if is_path else getattr(f, "name", None), self.log.written, self.log.saved)
            return real_save(obj, f, *args, **kwargs)

        sys.addaudithook(audit)
        vars(torch).update(save=save)


def _is_a_cache(file: str) -> bool:
    """Python's, or one that an installed library keeps for itself, as matplotlib does of fonts."""
    if "__pycache__" in file:
        return True
    folders = [*map(os.path.expanduser, _CACHES), *map(os.environ.get, _CACHE_VARIABLES)]
    if not any(file.startswith(os.path.realpath(f) + os.sep) for f in folders if f):
        return False
    writer = next(user_frames(), None)
    return writer is not None and "-packages" in writer.f_code.co_filename


def _gpu_name(gpu: int) -> str:
    """A rank may have chosen its GPU by hiding the others."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return f"cuda:{visible[gpu] if gpu < len(visible) and visible[gpu] else gpu}"


def _digest(weight: Tensor) -> Digest:
    with unobserved():
        values = weight.detach().to_dense()
        values = torch.view_as_real(values) if values.is_complex() else values
        total = values.sum(dtype=torch.float64)
        return float(total), float(torch.linalg.vector_norm(values, dtype=torch.float64))


def _fed(step: int, model: str, inputs: Any) -> Fed:
    with unobserved():
        tensors = [_row_sums(tensor) for _, tensor in named_tensors(inputs, "") if tensor.dim()]
    return Fed(step, model, tensors[0], hash(tuple(tuple(sorted(rows)) for rows in tensors)))


def _row_sums(tensor: Tensor) -> tuple[float, ...]:
    """Weighted, because one-hot rows all have the same plain sum."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return ()
    rows = tensor.detach()[:_MOST_ROWS]
    rows = (rows.abs() if rows.is_complex() else rows).reshape(len(rows), -1).double()
    weights = torch.arange(rows.size(1), dtype=torch.float64, device=rows.device).cos() + 2
    return tuple((rows.nan_to_num(0, 0, 0) * weights).sum(1).tolist())
