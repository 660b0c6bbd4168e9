"""Where a program chooses its GPU."""

import ast
from collections.abc import Iterator

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.calls import arguments_in
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.migration.code import Code

_GPU_TAKERS = ("torch.cuda.set_device", "torch.cuda.device", "torch.cuda.synchronize")
_FOLLOWING = ("get_device", "current_device", "current_accelerator")
_MAX_DEPTH = 6


def gpu_choices(code: Code) -> list[Site]:
    """The expressions that may name one certain GPU, each as near to its source as can be."""
    found = {
        source.node: source
        for site, call in code.calls()
        for device, is_certain in _devices_given(code, site, call)
        for source in _sources(code, device, _MAX_DEPTH)
        if (is_certain or _spells_a_gpu(source.node)) and _may_be_fixed(code, source, _MAX_DEPTH)
    }
    return [site for site in found.values() if found.keys().isdisjoint(code.around(site.node))]


def possible_gpus(code: Code) -> list[Site]:
    """All that is given as a device, for when a run has shown that a choice was missed."""
    given = (d for site, call in code.calls() for d, _ in _devices_given(code, site, call))
    return [site for site in given if not isinstance(site.node, ast.Constant)]


def gpu_counts(code: Code) -> Iterator[Site]:
    """Where the number of GPUs should be one. A test of it stays, if it may decide on a wrap."""
    has_a_wrapper = bool(code.calls(*code.wrapper_names))
    for site, call in code.calls("device_count"):
        if site.file.dotted(call.func) != "torch.cuda.device_count":
            continue
        statement = next(p for p in code.parents(call) if isinstance(p, ast.stmt))
        names = set(map(syntax.last_name, syntax.stores(statement)))
        loads = (s for s in code.sites if isinstance(getattr(s.node, "ctx", None), ast.Load))
        uses = [site, *(s for s in loads if syntax.last_name(s.node) in names)]
        roles = {use: _role(code, use.node) for use in uses}
        if has_a_wrapper and ast.Compare in roles.values():
            yield from (use for use, role in roles.items() if role is ast.BinOp)
        else:
            yield site


def _role(code: Code, count: ast.AST) -> type[ast.AST] | None:
    for parent in code.parents(count):
        if syntax.last_name(getattr(parent, "func", None)) not in ("max", "min", "int"):
            is_text = isinstance(getattr(getattr(parent, "left", None), "value", None), str)
            return None if is_text else type(parent)
    return None


def device_maps(code: Code) -> Iterator[Site]:
    """What transformers is given as `device_map`, as a keyword or in a dict of options."""
    for site in code.sites:
        for name, value in _named_values(site.node):
            if name == "device_map":
                yield site.at(value)


def _named_values(node: ast.AST) -> Iterator[tuple[object, ast.expr]]:
    if isinstance(node, ast.Call):
        yield from ((keyword.arg, keyword.value) for keyword in node.keywords)
    elif isinstance(node, ast.Dict):
        yield from zip(map(syntax.literal, node.keys), node.values, strict=True)
    elif isinstance(node, ast.Assign):
        items = (target for target in node.targets if isinstance(target, ast.Subscript))
        yield from ((syntax.literal(item.slice), node.value) for item in items)


def visibility_settings(code: Code) -> Iterator[Site]:
    """The statements that hide GPUs, which torchrun's ranks all need to see."""
    for site in code.sites:
        if isinstance(site.node, ast.Assign):
            if any(syntax.last_name(t) == "CUDA_VISIBLE_DEVICES" for t in site.node.targets):
                yield site


def _devices_given(code: Code, site: Site, call: ast.Call) -> Iterator[tuple[Site, bool]]:
    """Find what a call is given as a device, each with whether it is one for certain."""
    dotted, name = site.file.dotted(call.func), syntax.last_name(call.func)
    first = next((site.at(a) for a in call.args[:1] if not isinstance(a, ast.Starred)), None)
    if dotted == "torch.device":
        yield site, True
    elif first and (dotted.startswith(_GPU_TAKERS) or (name == "cuda" and not dotted)):
        yield first, True
    elif first and name == "to":
        yield first, _may_be_a_device(first.node)
    elif name in code.wrapper_names and (output := syntax.argument(call, 2, "output_device")):
        yield site.at(output), True
    if (device := syntax.keyword(call, "device")) and not code.entered_by(site, call):
        yield site.at(device), True


def _may_be_a_device(node: ast.AST) -> bool:
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        return True
    names = syntax.identifiers(node)
    return any(hints.looks_like_cuda_switch(n) or hints.looks_like_device(n) for n in names)


def _spells_a_gpu(node: ast.AST) -> bool:
    texts = (getattr(part, "value", None) for part in ast.walk(node))
    return any(isinstance(text, str) and text.startswith("cuda:") for text in texts)


def _sources(code: Code, site: Site, depth: int) -> list[Site]:
    node = site.node
    if not (depth and isinstance(node, ast.Name | ast.Attribute)) or _is_a_tensors(code, site):
        return [site]
    sources = code.sources(site)
    assigned = [value for value in sources.same if value.node in code.reached or not value.function]
    if len(sources.same) < len(sources.edges):
        return [site]
    if _is_a_setting(node):  # The command line may give it, unless the program makes it a device.
        is_own = (s for s in assigned if not syntax.is_self(_holder(code, s)))
        made = [s for s in is_own if not isinstance(s.node, ast.Name | ast.Attribute)]
        return made if any(isinstance(source.node, ast.Call) for source in made) else [site]
    if not assigned and site.function and site.function.name in ("to", "cuda"):
        return []  # Its callers are among the places that give a device.
    others = (value for value in assigned if value.node is not node)
    found = {s.node: s for value in others for s in _sources(code, value, depth - 1)}
    return list(found.values()) or [site]


def _holder(code: Code, value: Site) -> ast.AST:
    """`self`, for the value in `self.device = value`."""
    target = next(syntax.stores(code.parent(value.node) or value.node), value.node)
    return getattr(target, "value", target)


def _is_a_setting(node: ast.AST) -> bool:
    owner = getattr(node, "value", None) if isinstance(node, ast.Attribute) else None
    return owner is not None and any(map(hints.looks_like_settings, syntax.identifiers(owner)))


def _is_a_tensors(code: Code, site: Site) -> bool:
    """Whether it is a tensor's device, or a module's property that asks one of its weights."""
    node = site.node
    if not (isinstance(node, ast.Attribute) and node.attr in ("device", "dtype", "index")):
        return False
    if syntax.is_self(node.value):
        return any(method.is_property for method in code.functions_named(site, node))
    made = (s for s in code.stored_in(site.at(node.value)) if isinstance(s.node, ast.Call))
    is_the_projects = any(code.classes_named(s, getattr(s.node, "func", node)) for s in made)
    is_given = isinstance(call := code.parent(node), ast.Call) and _is_made(site.at(call))
    return not (is_the_projects or is_given or _is_a_setting(node) or site.file.dotted(node))


def _may_be_fixed(code: Code, site: Site, depth: int) -> bool:
    """Whether it may be one certain GPU, unlike the CPU, the current GPU or a tensor's."""
    node, parts = site.node, []
    if isinstance(node, ast.Constant):
        return type(node.value) is int or str(node.value).startswith("cuda:")
    if isinstance(node, ast.IfExp):
        parts = [node.body, node.orelse]
    elif isinstance(node, ast.Call) and site.file.dotted(node.func) == "torch.device":
        parts = arguments_in(node)
    if parts and depth:
        sources = (s for part in parts for s in _sources(code, site.at(part), _MAX_DEPTH))
        # What is made a device elsewhere is chosen there.
        others = (s for s in sources if s.node is not node and (s.node in parts or not _is_made(s)))
        return any(_may_be_fixed(code, source, depth - 1) for source in others)
    is_torchs = isinstance(node, ast.expr) and site.file.dotted(node).startswith("torch.")
    follows = syntax.last_name(getattr(node, "func", None)) in _FOLLOWING
    return not (is_torchs or follows or _is_a_tensors(code, site))


def _is_made(site: Site) -> bool:
    return isinstance(site.node, ast.Call) and site.file.dotted(site.node.func) == "torch.device"
