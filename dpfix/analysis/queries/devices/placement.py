"""Modules that choose their layers' devices themselves."""

import ast
from collections.abc import Iterator
from functools import partial

from dpfix.analysis import hints
from dpfix.analysis.domain.conditions import simple_tests
from dpfix.analysis.domain.events import Event, Happening
from dpfix.analysis.domain.facts import Facts, Summary
from dpfix.analysis.domain.values import (
    Device,
    Module,
    Place,
    Site,
    Tensor,
    Value,
    Wrapper,
    options,
)
from dpfix.analysis.libraries.distributed.parallel import WRAP
from dpfix.analysis.libraries.tensors.devices import as_device
from dpfix.analysis.libraries.torch_api import RETURNS_MODULE
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File
from dpfix.analysis.queries.wrappers.wrapping import contents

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
    """Whether a module is for RPC, which moves tensors to and from the CPU on purpose."""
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


def default_moves_of_wrappers(file: File) -> Iterator[tuple[ast.Call, ast.expr]]:
    """Each bare `model.cuda()` under a test that shows `model` to be a wrapper, with `model`."""
    for use in file.mentions("cuda") if "DataParallel" in file.source.text else ():
        call, model = use.call, use.receiver
        if call is None or model is None or call.args or call.keywords or not syntax.is_pure(model):
            continue
        for branch in (parent for parent in use.parents if isinstance(parent, ast.If)):
            taken = any(statement in use.parents for statement in branch.body)
            for test, passed in simple_tests(((branch.test, taken),)):
                if passed and _asks_for_a_wrapper(file, test, model):
                    # `model = model.module` may come first.
                    stores = file.mentions(syntax.last_name(model), branch)
                    if not any(m.is_store and m.node.lineno < call.lineno for m in stores):
                        yield call, model


def _asks_for_a_wrapper(file: File, test: ast.expr, model: ast.expr) -> bool:
    return (
        isinstance(test, ast.Call)
        and syntax.last_name(test.func) == "isinstance"
        and len(test.args) == 2
        and syntax.same_code(test.args[0], model)
        and file.dotted(test.args[1]) == WRAP
    )


def unpickled_on_the_cpu(program: Program, facts: Facts, wrapper: Wrapper) -> Site | None:
    """The `torch.load` that gives a wrapper a whole model on the CPU, if nothing moves that."""
    for load in facts.of("torch.load"):
        if load.result in options(wrapper.inner) and _gives_cpu_weights(program, facts, load):
            if not _may_be_moved(program, facts, wrapper, load):
                return load.site
    return None


def _gives_cpu_weights(program: Program, facts: Facts, load: Event) -> bool:
    if load.operand("map_location"):
        device = as_device(load["map_location"], certain=False)
        return device is not None and device.place is Place.CPU
    saved = [
        v
        for save in facts.of("torch.save")
        if save["f"] is load["f"]
        or (isinstance(save.constant("f"), str) and save.constant("f") == load.constant("f"))
        for v in options(save["obj"])
    ]
    return bool(saved) and all(
        type(model) is Module and not (model.placed or may_place_itself(program, model))
        for model in saved
    )


def _may_be_moved(program: Program, facts: Facts, wrapper: Wrapper, load: Event) -> bool:
    """Whether code may move a loaded model, going by the names that hold it.

    A loaded value keeps no record of its moves.
    """
    names: set[str] = set()
    for site in (load.site, wrapper.site, *load.site.callers(), *wrapper.site.callers()):
        parents = syntax.parents_of(site.file.source, site.node)
        if syntax.last_name(parents[-1]) in ("to", "cuda") or places_weights(site.node):
            return True
        names.update(map(syntax.last_name, syntax.stores(syntax.statement_among(parents))))
    for arguments in (bound for calls in facts.calls.values() for bound in calls):
        names.update(n for n, v in arguments.items() if {wrapper, load.result} & {*options(v)})
    moves = program.references(wrapper.site.file, "to", "cuda", nearby=True)
    return any(_variable_of(use.receiver) in names - {""} for _, use in moves)


def _variable_of(node: ast.expr | None) -> str:
    """Return `model` for `model.module.eval()`."""
    while True:
        if isinstance(node, ast.Call) and syntax.last_name(node.func) in RETURNS_MODULE:
            node = getattr(node.func, "value", None)
        elif isinstance(node, ast.Attribute) and node.attr == "module":
            node = node.value
        else:
            return syntax.last_name(node)
