"""Modules that choose their layers' devices themselves."""

import ast
import re

from dpfix.analysis import naming, syntax
from dpfix.analysis.program import Program
from dpfix.analysis.runs import Summary
from dpfix.analysis.scopes import Class
from dpfix.analysis.values import Place, Site, Tensor

_REMOTE = re.compile(r"torch\.distributed(?:\.rpc| import rpc)")
_CALLS_REMOTE = re.compile(r"(?i)rpc|rref|remote")
_LOOPS = (ast.For, ast.ListComp, ast.GeneratorExp, ast.DictComp)


def moved_layers(program: Program, cls: Class) -> list[Site]:
    """Where the constructor moves a layer, unless it also moves the whole module."""
    blueprint = program.blueprint(cls)
    placements = blueprint.facts.placements
    if any(module is blueprint.module for _, module in placements):
        return []
    return [site for site, _ in placements]


def spans_devices(program: Program, summary: Summary) -> bool:
    """Whether the module is model-parallel, so that no one device is the right one."""
    return program.remember(("spans", summary), lambda: _spans_devices(program, summary))


def _spans_devices(program: Program, summary: Summary) -> bool:
    if _may_be_remote(program, summary):
        return True
    placements = program.blueprint(summary.cls).facts.placements
    indices = {d.index for _, module in placements for _, d in module.placed if d.index is not None}
    on_cpu = {d.place is Place.CPU for _, module in placements for _, d in module.placed}
    spellings = set()
    for site, _ in placements:
        assert isinstance(site.node, ast.Call)
        if node := syntax.argument(site.node, 0, "device"):
            if _varies_in_a_loop(site, node):
                return True
            spellings.add(_spelling(node))
    for move in summary.facts.moves:
        if move.site.function and move.site.function.owner and move.device_node:
            spellings.add(_spelling(move.device_node))
            hops = type(move.moved) is Tensor and move.moved.place is Place.MODEL
            if move.device.index and hops:
                return True
            if move.device.index is not None and placements:
                indices.add(move.device.index)
    return len(indices) > 1 or len(on_cpu) > 1 or len(spellings - {""}) > 1


def _may_be_remote(program: Program, summary: Summary) -> bool:
    """Under RPC, modules move tensors to and from the CPU on purpose."""
    file, facts = summary.cls.file, summary.facts
    if not program.remember(("remote", file), lambda: bool(_REMOTE.search(file.source.text))):
        return False
    sends = any(origin.kind == "sent" for origin in facts.origins)
    return bool(
        sends or facts.moves or facts.first_parameters or _CALLS_REMOTE.search(summary.cls.text)
    )


def _spelling(node: ast.expr) -> str:
    """Equal for names of one device; empty where the text says nothing."""
    if isinstance(node, ast.Subscript) and not syntax.last_name(node.slice):
        return (
            ast.unparse(node).rpartition(".")[2]
            if isinstance(syntax.literal(node.slice), int)
            else ""
        )
    name = syntax.last_name(node).strip("_").lower()
    is_generic = naming.DEVICE.match(name) and not re.search(r"\d|[a-z]_dev", name)
    return "device" if is_generic else "" if "type" in name else name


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
