"""DPF402: a wrapped model that is not on the first of its GPUs."""

import ast
from collections.abc import Iterable

from dpfix.analysis import (
    Device,
    Event,
    Facts,
    Items,
    Module,
    Place,
    Site,
    Wrapper,
    defaults_to_gpu,
    device_ids,
    exclude_each_other,
    force,
    hints,
    may_place_itself,
    options,
    setting,
    syntax,
    wrapped_calls,
)
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF402"
_NEEDS_A_GPU = "Move it to the first GPU. The script then needs one."


def check(target: Target) -> Iterable[Diagnostic]:
    return once_per_node(
        diagnostic
        for facts in target.scripts
        for call, wrapper in wrapped_calls([facts])
        if target.holds(wrapper.site) and (diagnostic := _report(target, facts, call, wrapper))
    )


def _report(target: Target, facts: Facts, call: Event, wrapper: Wrapper) -> Diagnostic | None:
    program, model = target.program, wrapper.inner
    if type(model) is not Module or model.made_by is None or model.made_by.facts is not facts:
        return None
    if model.escaped or not program.has_state(model):
        return None
    ids = _device_ids(target, wrapper)
    first = getattr(ids.members[0], "constant", None) if ids and ids.exact and ids.members else None
    first = first if device_ids(wrapper) else 0
    to_first = _move_to_first_gpu(target, wrapper, ids is not None, first)
    moves = [
        (s, d) for s, d in model.placed if not exclude_each_other(wrapper.site.branch, s.branch)
    ]
    if model.added_after_move and target.holds(model.added_after_move):
        layer = getattr(model.added_after_move.node, "value", None)
        fix = None
        if isinstance(layer, ast.Call) and type(first) is int:
            edits = rewrite.append(target.source, layer, f".cuda({first or ''})")
            fix = Fix("unsafe", _NEEDS_A_GPU, tuple(edits))
        return target.report(
            CODE,
            model.added_after_move,
            "this layer is added after the model was moved, so it stays on the CPU",
            related=[(moves[-1][0] if moves else None, "moved here"), (call.site, "fails here")],
            fix=fix,
            advice="Move the model after changing its layers.",
        )
    if moves:
        return _on_another_gpu(target, wrapper, moves, first, to_first)
    if defaults_to_gpu(program, target.file) or may_place_itself(program, model):
        return None
    assert isinstance(wrapper.site.node, ast.Call)
    edits = rewrite.append(target.source, wrapper.site.node, to_first)
    return target.report(
        CODE,
        wrapper.site,
        "the wrapped model is never moved to a GPU",
        related=[(model.site, "made here"), (call.site, "fails here")],
        fix=Fix("unsafe", _NEEDS_A_GPU, tuple(edits)),
    )


def _on_another_gpu(
    target: Target, wrapper: Wrapper, moves: list[tuple[Site, Device]], first: object, to_first: str
) -> Diagnostic | None:
    site, device = moves[-1]
    is_default = device.place is Place.CURRENT and not _sets_the_current_gpu(target)
    index = 0 if is_default else device.index
    if type(first) is not int or index in (None, first) or len({d.index for _, d in moves}) > 1:
        return None
    edits = _move_last(target, wrapper, site, to_first)
    note = "Move it to the first GPU. The outputs arrive there too."
    fix = Fix("unsafe", note, tuple(edits)) if edits else None
    return target.report(
        CODE,
        wrapper.site,
        f"the model is on GPU {index}, but DataParallel needs it on GPU {first}",
        related=[(site, "moved here"), (device.defined, "the device comes from here")],
        fix=fix,
        advice=f"Put GPU {index} first in `device_ids`, or move the model to GPU {first}.",
    )


def _move_last(target: Target, wrapper: Wrapper, move: Site, to_first: str) -> list[Edit]:
    """Redirects a move that follows the wrap, or adds one to a wrap that follows the move."""
    source, wrap, call = target.source, wrapper.site.node, move.node
    assert isinstance(wrap, ast.Call) and isinstance(call, ast.Call)
    if not target.holds(move) or move.function is not wrapper.site.function:
        return []
    if source.span(call)[1] < source.span(wrap)[1]:
        return rewrite.append(source, wrap, to_first)
    if not isinstance(call.func, ast.Attribute) or len(call.args) + len(call.keywords) > 1:
        return []
    start, end = source.span(call.func.value)[1], source.span(call)[1]
    return [Edit(start, end, to_first)] if source.text[start] == "." else []


def _device_ids(target: Target, wrapper: Wrapper) -> Items | None:
    if (given := device_ids(wrapper)) is None:
        return None
    node, value = given
    if isinstance(node, ast.Attribute) and hints.looks_like_settings(syntax.last_name(node.value)):
        value = setting(target.program, wrapper.site.file, node.attr)
    lists = [option for option in options(force(value)) if type(option) is Items]
    return lists[0] if len(lists) == 1 else None


def _move_to_first_gpu(target: Target, wrapper: Wrapper, is_list: bool, first: object) -> str:
    if (given := device_ids(wrapper)) and is_list and syntax.is_pure(given[0]):
        return f".cuda({target.source.segment(given[0])}[0])"
    return f".cuda({first or ''})"


def _sets_the_current_gpu(target: Target) -> bool:
    calls = target.program.calls(target.file, "set_device", "device")
    return any(
        syntax.last_name(call.func) == "set_device" or file.dotted(call.func) == "torch.cuda.device"
        for file, call in calls
    )


RULE = Rule(
    code=CODE,
    name="model-not-moved",
    summary="A wrapped model is never moved, or is not on `device_ids[0]`.",
    why=(
        "With several GPUs, DataParallel expects the weights to be on the first of them, and "
        "raises otherwise. With exactly one it moves the model itself, which hides the fault."
    ),
    fix_safety=(
        "Unsafe, because the patched script no longer runs without a GPU, and the outputs may "
        "arrive on another one than the labels are on."
    ),
    before="""\
model = nn.DataParallel(nn.Linear(4, 2))
out = model(torch.ones(8, 4))
""",
    after="""\
model = nn.DataParallel(nn.Linear(4, 2)).cuda()
out = model(torch.ones(8, 4))
""",
    check=check,
)
