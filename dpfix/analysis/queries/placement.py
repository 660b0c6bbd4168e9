"""Modules that choose their layers' devices themselves."""

import ast
from functools import partial

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.values import Device, Module, Place, Site, Tensor, Value
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File
from dpfix.analysis.queries.wrapping import contents
from dpfix.analysis.runs.starts import Summary

_LOOPS = (ast.For, ast.ListComp, ast.GeneratorExp, ast.DictComp)
_RPC = "torch.distributed.rpc"
_THE_USUAL_DEVICE = "device"


def moved_layers(program: Program, cls: Class) -> list[Site]:
    """Where the constructor moves a layer, unless it also moves the whole module."""
    blueprint = program.blueprint(cls)
    moves = blueprint.facts.of(Happening.MOVE_MODULE)
    if any(move.receiver is blueprint.module for move in moves):
        return []
    return [move.site for move in moves]


def spans_devices(program: Program, summary: Summary) -> bool:
    """Whether the module is model-parallel, so that no one device is the right one."""
    return program.remember(("spans", summary), lambda: _spans_devices(program, summary))


def _spans_devices(program: Program, summary: Summary) -> bool:
    if _may_be_remote(program, summary):
        return True
    placements = program.blueprint(summary.cls).facts.of(Happening.MOVE_MODULE)
    devices = [move.result for move in placements if type(move.result) is Device]
    indices = {device.index for device in devices}
    identities = set()
    for placement in placements:
        assert isinstance(placement.site.node, ast.Call)
        if node := syntax.argument(placement.site.node, 0, "device"):
            if _varies_in_a_loop(placement.site, node):
                return True
            identities.add(_identity(placement.result, node))
    for move in summary.facts.moves:
        if move.site.function and move.site.function.owner and move.device_node:
            identities.add(_identity(move.device, move.device_node))
            if move.device.index and type(move.moved) is Tensor and move.moved.place is Place.MODEL:
                return True
            if placements or not isinstance(move.device_node, ast.Constant | ast.Call):
                indices.add(move.device.index)
    on_cpu = {device.place is Place.CPU for device in devices}
    return len(indices - {None}) > 1 or len(on_cpu) > 1 or len(identities - {""}) > 1


def _may_be_remote(program: Program, summary: Summary) -> bool:
    """Under RPC, modules move tensors to and from the CPU on purpose."""
    file, facts = summary.cls.file, summary.facts
    if not program.remember(("remote", file), partial(_uses_rpc, file)):
        return False
    return (
        any(origin.kind == "sent" for origin in facts.origins)
        or bool(facts.moves)
        or facts.has(Happening.FIRST_PARAMETER)
        or any(map(hints.looks_like_remote, syntax.identifiers(summary.cls.node)))
    )


def _uses_rpc(file: File) -> bool:
    if "rpc" not in file.source.text:
        return False
    named = [*map(ast.Name, file.bindings), *(mention.node for mention in file.mentions("rpc"))]
    return any(file.dotted(node).startswith(_RPC) for node in named)


def _identity(device: Value, node: ast.expr) -> str:
    """Tells apart the devices whose index is unknown, by their names. Empty if nothing does."""
    name = syntax.last_name(node).strip("_").lower()
    if type(device) is Device and (device.index is not None or device.place is Place.CURRENT):
        return _THE_USUAL_DEVICE if name else ""
    if isinstance(node, ast.Subscript) and not syntax.last_name(node.slice):
        index = syntax.literal(node.slice)
        return f"{syntax.last_name(node.value)}[{index}]" if isinstance(index, int) else ""
    if hints.looks_like_device(name) and not hints.looks_like_one_of_several(name):
        return _THE_USUAL_DEVICE
    return "" if hints.looks_like_dtype(name) else name


def _varies_in_a_loop(site: Site, device: ast.expr) -> bool:
    used = {node.id for node in ast.walk(device) if isinstance(node, ast.Name)}
    for loop in syntax.parents_of(site.file.source, site.node):
        if isinstance(loop, _LOOPS):
            targets = (
                [loop.target] if isinstance(loop, ast.For) else [g.target for g in loop.generators]
            )
            if any(getattr(node, "id", "") in used for t in targets for node in ast.walk(t)):
                return True
    return False


def places_weights(code: ast.AST) -> bool:
    """Whether a piece of code moves anything, or creates it on a device."""
    return any(
        syntax.last_name(call.func) in ("to", "cuda") or syntax.keyword(call, "device")
        for call in syntax.calls_in(code)
    )


def may_place_itself(program: Program, model: Module) -> bool:
    """Whether a model may be on a GPU though the script never moves it."""
    for module in contents(program, model):
        if type(module) is Module:
            code: list[ast.AST] = [module.site.node] if module.site else []
            code += [cls.node for cls in program.lineage(module.cls).classes] if module.cls else []
            if (module is not model and module.placed) or any(map(places_weights, code)):
                return True
    return False
