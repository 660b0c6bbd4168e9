"""DPF402: a wrapped model that is not on the first of its GPUs."""

import ast
import re
from collections.abc import Iterable

from dpfix.analysis import syntax
from dpfix.analysis.facts import Facts, WrappedCall
from dpfix.analysis.values import (
    Items,
    Module,
    Wrapper,
    force,
)
from dpfix.analysis.wrapping import contents, uses_one_gpu
from dpfix.transforms.fixes import rewrite
from dpfix.transforms.rule import Diagnostic, Fix, Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF402"


def check(target: Target) -> Iterable[Diagnostic]:
    return once_per_node(
        diagnostic
        for facts in target.scripts
        for call in facts.wrapped_calls
        if target.holds(call.wrapper.site) and (diagnostic := _report(target, facts, call))
    )


def _report(target: Target, facts: Facts, call: WrappedCall) -> Diagnostic | None:
    wrapper, program = call.wrapper, target.program
    model = wrapper.inner
    if type(model) is not Module or model.made_by is None or model.made_by.facts is not facts:
        return None
    if model.escaped or not program.has_state(model) or uses_one_gpu(wrapper):
        return None
    first = _first_gpu(wrapper)
    if model.placed:
        site, device = model.placed[-1]
        if (
            first is None
            or device.index in (None, first)
            or len({d.index for _, d in model.placed}) > 1
        ):
            return None
        return target.report(
            CODE,
            wrapper.site,
            f"the model is on GPU {device.index}, but DataParallel needs it on GPU {first}",
            related=[(site, "moved here"), (device.defined, "the device comes from here")],
            advice=f"Put GPU {device.index} first in `device_ids`, or move the model to GPU {first}.",
        )
    if _may_place_itself(target, model):
        return None
    ids = target.source.segment(wrapper.device_ids[0]) if wrapper.device_ids else ""
    is_list = (
        wrapper.device_ids
        and type(force(wrapper.device_ids[1])) is Items
        and syntax.is_pure(wrapper.device_ids[0])
    )
    move = f".cuda({ids}[0])" if is_list else f".cuda({first or ''})"
    assert isinstance(wrapper.site.node, ast.Call)
    edits = rewrite.append(target.source, wrapper.site.node, move)
    return target.report(
        CODE,
        wrapper.site,
        "the wrapped model is never moved to a GPU",
        related=[(model.site, "made here"), (call.site, "fails here")],
        fix=Fix("unsafe", "Move it to the first GPU. The script then needs one.", tuple(edits)),
    )


def _first_gpu(wrapper: Wrapper) -> int | None:
    ids = force(wrapper.device_ids[1]) if wrapper.device_ids else None
    if ids is None:
        return 0
    first = (
        getattr(ids.members[0], "constant", None)
        if type(ids) is Items and ids.exact and ids.members
        else None
    )
    return first if type(first) is int else None


def _may_place_itself(target: Target, model: Module) -> bool:
    program = target.program
    if program.defaults_to_gpu(target.file):
        return True
    for module in contents(program, model):
        if type(module) is Module:
            texts = [cls.text for cls in program.lineage(module.cls).classes] if module.cls else []
            texts += [module.site.file.source.segment(module.site.node)] if module.site else []
            if module.placed or any(re.search(r"\.(?:cuda|to)\(|device=", text) for text in texts):
                return True
    return False


RULE = Rule(
    code=CODE,
    name="model-not-moved",
    summary="A wrapped model is never moved, or is not on `device_ids[0]`.",
    why=(
        "With several GPUs, DataParallel expects the weights to be on the first of them, and "
        "raises otherwise. With exactly one it moves the model itself, which hides the fault."
    ),
    fix_safety=(
        "Unsafe, because the patched script no longer runs without a GPU. None for a model on "
        "the wrong GPU."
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
