"""`torch.utils.data`, and the progress bars around its loaders."""

import ast

from dpfix.analysis.domain.events import Arguments, Event, Operand
from dpfix.analysis.domain.values import (
    NUMBER,
    TEXT,
    UNKNOWN,
    Items,
    Loader,
    Module,
    Object,
    Partial,
    Place,
    Plain,
    Routine,
    Stale,
    Tensor,
    Value,
)
from dpfix.analysis.interpreter.behaviours import ELEMENT, call_value
from dpfix.analysis.interpreter.calls import call_special
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries.data.mappings import TOKENIZER
from dpfix.analysis.libraries.registry import models, within
from dpfix.analysis.project import syntax

BATCH_DRAWN = "batch drawn"
"""The event for iterating over a loader."""


@models(
    *within("torch.utils.data", "DataLoader dataloader.DataLoader"),
    signature="dataset batch_size shuffle sampler batch_sampler num_workers collate_fn",
)
def _loader(frame: Frame, call: Event) -> Value:
    collate, dataset, rows = call["collate_fn"], call["dataset"], call.constant("batch_size", 1)
    if isinstance(collate, Routine | Module | Stale | Object | Partial) or collate is TOKENIZER:
        samples: Operand = (syntax.untouchable(call.node), Items("list", [UNKNOWN]))
        return Loader(call, call_value(frame, collate, Arguments(call.node, [samples], {})))
    if call.operand("collate_fn") or call.operand("batch_sampler"):
        return Loader(call, UNKNOWN)
    return Loader(call, _batch_of(dataset, rows if type(rows) is int else None))


@models(*within("torch.utils.data", "TensorDataset dataset.TensorDataset"))
def _tensor_dataset(frame: Frame, call: Event) -> Value | None:
    columns = [value for _, value in call.arguments.positional]
    return None if call.arguments.open_ended else Items("tuple", columns, exact=True)


def _batch_of(dataset: Value, rows: int | None) -> Value:
    if type(dataset) is Tensor:
        return Tensor(dataset.place, rank=dataset.rank, rows=rows)
    if type(dataset) is Items and dataset.kind == "tuple" and dataset.exact:
        columns = (
            column if type(column) is Tensor else Tensor(Place.UNKNOWN)
            for column in dataset.members
        )
        return Items("list", [_batch_of(column, rows) for column in columns], exact=True)
    return UNKNOWN


@models(*within("tqdm", "tqdm auto.tqdm notebook.tqdm"), signature="iterable")
def _progress_bar(frame: Frame, call: Event) -> Value | None:
    batches = call["iterable"]
    if type(batches) is Items and batches.kind == "iterator":
        return batches
    return batches if type(batches) is Loader else None


@ELEMENT.of(Loader)
def _batch(frame: Frame, node: ast.expr, loader: Loader) -> Value:
    call, dataset = loader.built, loader.built["dataset"]
    if frame.run.is_rank:
        frame.note(BATCH_DRAWN, node, loader)
    # Only a run that has wrapped a model needs to know which of its inputs are strings.
    if type(dataset) is Object and frame.run.has_choices and not call.operand("collate_fn"):
        index = Arguments(call.node, [(syntax.untouchable(call.node), NUMBER)], {})
        return _with_strings_listed(call_special(frame, dataset, dataset.cls, "__getitem__", index))
    return loader.batch


def _with_strings_listed(sample: Value) -> Value:
    """Collate a sample's strings, which stay in a list. The rest becomes unknown."""
    if type(sample) is Plain and sample.kind == "text":
        return Items("list", [TEXT])
    if type(sample) is Items and sample.exact:
        columns = [_with_strings_listed(member) for member in sample.members]
        if any(column is not UNKNOWN for column in columns):
            return Items(sample.kind, columns, exact=True, keys=list(sample.keys))
    return UNKNOWN
