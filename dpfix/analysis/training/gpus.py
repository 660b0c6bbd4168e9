"""Where a program chooses its GPU."""

import ast
from collections.abc import Iterator

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.training.flow import Flow

_GPU_TAKERS = ("torch.cuda.set_device", "torch.cuda.device")
_FOLLOWING = ("get_device", "current_device", "current_accelerator", "own_gpu")
_MAX_DEPTH = 6


def gpu_choices(flow: Flow) -> list[Site]:
    """The expressions that may name one certain GPU, each as near to its source as can be."""
    given = (
        device for site, call in flow.code.calls() for device in _devices_given(flow, site, call)
    )
    found = {
        source.node: source
        for device in given
        for source in _sources(flow, device, _MAX_DEPTH)
        if _may_be_fixed(flow, source)
    }
    return [site for site in found.values() if found.keys().isdisjoint(flow.code.around(site.node))]


def visibility_settings(flow: Flow) -> Iterator[Site]:
    """The statements that hide GPUs, which torchrun's ranks all need to see."""
    for site in flow.code.sites:
        if isinstance(site.node, ast.Assign):
            if any(syntax.last_name(t) == "CUDA_VISIBLE_DEVICES" for t in site.node.targets):
                yield site


def _devices_given(flow: Flow, site: Site, call: ast.Call) -> Iterator[Site]:
    dotted, name = site.file.dotted(call.func), syntax.last_name(call.func)
    if dotted == "torch.device":
        yield site
    elif dotted in _GPU_TAKERS or (name == "cuda" and not dotted):
        yield from map(site.at, call.args[:1])
    elif name == "to" and call.args and _may_be_a_device(call.args[0]):
        yield site.at(call.args[0])
    elif name in flow.code.wrapper_names and (output := syntax.argument(call, 2, "output_device")):
        yield site.at(output)
    if device := syntax.keyword(call, "device"):
        yield site.at(device)


def _may_be_a_device(node: ast.expr) -> bool:
    """`.to` also takes a dtype or a tensor."""
    if isinstance(node, ast.Starred):
        return False
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        return True
    names = syntax.identifiers(node)
    return any(hints.looks_like_cuda_switch(n) or hints.looks_like_device(n) for n in names)


def _sources(flow: Flow, site: Site, depth: int) -> list[Site]:
    node = site.node
    if not (depth and isinstance(node, ast.Name | ast.Attribute)) or _is_a_tensors(flow, site):
        return [site]
    assigned = flow.definitions(site)
    if any(isinstance(getattr(value.node, "ctx", None), ast.Store) for value in assigned):
        return [site]
    found = [source for value in assigned for source in _sources(flow, value, depth - 1)]
    # The command line may give a setting too, unless the program makes a device of it.
    if _is_a_setting(node) and not all(isinstance(source.node, ast.Call) for source in found):
        return [site]
    is_unpacked = any(_is_unpacked(flow, source) for source in found)
    return found if found and not is_unpacked else [site]


def _is_unpacked(flow: Flow, source: Site) -> bool:
    statement = flow.code.parent(source.node)
    return isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Tuple)


def _is_a_setting(node: ast.AST) -> bool:
    return hints.looks_like_settings(syntax.last_name(getattr(node, "value", None)))


def _is_a_tensors(flow: Flow, site: Site) -> bool:
    node = site.node
    if not (isinstance(node, ast.Attribute) and node.attr in ("device", "dtype", "index")):
        return False
    is_stored = syntax.is_self(node.value) or _is_a_setting(node)
    return not (is_stored or site.file.dotted(node) or flow.modules(site.at(node.value)))


def _may_be_fixed(flow: Flow, site: Site) -> bool:
    """False for the CPU, the current GPU, and the device of a tensor."""
    node, parts = site.node, []
    if isinstance(node, ast.Constant):
        return type(node.value) is int or str(node.value).startswith("cuda:")
    if isinstance(node, ast.IfExp):
        parts = [node.body, node.orelse]
    elif isinstance(node, ast.Call) and site.file.dotted(node.func) == "torch.device":
        parts = [*node.args, *(keyword.value for keyword in node.keywords)]
    elif isinstance(node, ast.Call) and flow.code.callees(site, node):
        return any(_may_be_fixed(flow, result) for result in flow.definitions(site))
    if parts:
        sources = (s for part in parts for s in _sources(flow, site.at(part), _MAX_DEPTH))
        others = (s for s in sources if s.node is not node)
        # What is made a device elsewhere is chosen there.
        return any(not _is_made(s) and _may_be_fixed(flow, s) for s in others)
    is_torchs = isinstance(node, ast.expr) and site.file.dotted(node).startswith("torch.")
    follows = syntax.last_name(getattr(node, "func", None)) in _FOLLOWING
    return not (is_torchs or follows or _is_a_tensors(flow, site))


def _is_made(site: Site) -> bool:
    return isinstance(site.node, ast.Call) and site.file.dotted(site.node.func) == "torch.device"
