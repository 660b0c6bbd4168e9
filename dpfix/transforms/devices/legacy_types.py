"""Rewrites `torch.cuda.FloatTensor(...)` and `.type(torch.FloatTensor)`, which name a device."""

import ast
from collections.abc import Iterable

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import UNKNOWN, Items, Plain, Site, Tensor, Value, force
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.tensors.devices import legacy_type
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.devices.anchors import is_on_the_replica
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, spelling

_DTYPES = {
    "FloatTensor": "float",
    "DoubleTensor": "double",
    "HalfTensor": "half",
    "LongTensor": "long",
    "IntTensor": "int",
    "ShortTensor": "short",
    "ByteTensor": "uint8",
    "BoolTensor": "bool",
}
_CONSTRUCTORS = [f"torch.cuda.{kind}" for kind in _DTYPES]


def on_device(runs: Iterable[Facts], site: Site, device: str) -> list[Edit] | None:
    """Give the call at `site` a device, and keep its dtype. Return None if either is unclear."""
    calls = [
        call
        for facts in runs
        for call in facts.of("torch.Tensor.type", *_CONSTRUCTORS)
        if call.site.node is site.node
    ]
    rewritten = [
        _convert(call, device) if call.function == "type" else _allocate(call, device)
        for call in calls
    ]
    return rewritten[0] if rewritten and all(one == rewritten[0] for one in rewritten) else None


def _convert(call: Event, device: str) -> list[Edit] | None:
    node, source = call.node, call.site.file.source
    dtype = _DTYPES.get(legacy_type(call.arguments.first).rpartition(".")[2])
    if not (dtype and len(node.args) == 1 and not node.keywords):
        return None
    assert type(call.receiver) is Tensor
    if is_on_the_replica(call.receiver):
        return rewrite.replace_method_call(
            source, node, f"{'byte' if dtype == 'uint8' else dtype}()"
        )
    name, imports = spelling.spell(call.site, f"torch.{dtype}")
    return imports + rewrite.replace_method_call(source, node, f"to({device}, {name})")


def _allocate(call: Event, device: str) -> list[Edit] | None:
    site, node, data = call.site, call.node, force(call.arguments.first)
    source, use = site.file.source, syntax.mention_of(site.file.source, node)
    if node.keywords or not node.args:
        return None
    filling = use.outward().call if syntax.last_name(use.parent).endswith("_") else None
    edits: list[Edit] = []
    if type(data) is Items and data.kind == "list" and len(node.args) == 1:
        factory = "tensor"
    elif filling and _fills_with_zeros(filling):
        factory, edits = "zeros", rewrite.remove_suffix(source, node, filling)
    elif _takes_sizes(node, data, is_overwritten=_is_overwritten(use, filling)):
        factory = "empty"
    elif type(data) is Plain:  # An array, or NumPy's kind of number.
        constructor, imports = spelling.spell(site, f"torch.{call.function}")
        moved = rewrite.append(source, node, f".to({device})")
        return [*imports, *rewrite.replace(source, node.func, constructor), *moved]
    else:
        return None
    if factory != "tensor" and not _takes_sizes(node, data, is_overwritten=True):
        return None
    function, imports = spelling.spell(site, f"torch.{factory}")
    dtype, more_imports = spelling.spell(site, f"torch.{_DTYPES[call.function]}")
    edits += rewrite.replace(source, node.func, function)
    edits += rewrite.add_argument(source, node, f"dtype={dtype}, device={device}")
    return list(dict.fromkeys([*imports, *more_imports, *edits]))


def _fills_with_zeros(call: ast.Call) -> bool:
    name, given = syntax.last_name(call.func), [syntax.literal(value) for value in call.args]
    return not call.keywords and (name, given) in (("zero_", []), ("fill_", [0]))


def _is_overwritten(use: syntax.Mention, filling: ast.Call | None) -> bool:
    is_filled = filling and syntax.last_name(filling.func) in (*torch_api.DRAWS, "fill_")
    return bool(is_filled) or getattr(use.parent, "arg", "") == "out"


def _takes_sizes(node: ast.Call, first: Value, *, is_overwritten: bool) -> bool:
    """Whether a constructor is given sizes. One argument may be data, unless it is overwritten."""
    if len(node.args) > 1 or isinstance(node.args[0], ast.Starred):
        return True
    if type(first) is Plain:
        return first.kind in ("number", "size")
    is_unknown = first is UNKNOWN or (type(first) is Tensor and first.subject is not None)
    return is_unknown and (
        is_overwritten or hints.looks_like_number(syntax.last_name(node.args[0]))
    )
