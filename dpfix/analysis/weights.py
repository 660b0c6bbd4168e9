"""Names for a module's weights that hold in every replica."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence

from dpfix.analysis import placement, syntax, torch_api
from dpfix.analysis.program import Program
from dpfix.analysis.scopes import Class
from dpfix.analysis.uses import attribute_uses, has_unseen_callers, is_reflected
from dpfix.analysis.values import Attribute, Module, Site, Tensor, Value

_HIDDEN_REPARAMETRIZATION = re.compile(
    r"(?:weight_norm|spectral_norm|register_parametrization|prune\.\w+)\(\s*(?:\w+\.)?\w+\s*[,)]"
)
_SWAPS_LAYERS = re.compile(
    r"named_(?:children|modules)\(\)(?s:.{0,300}?)(?:setattr\((?!self\b)|_modules\[\w+\] =)"
)
_QUANTIZES = re.compile(r"quantize_dynamic")


def weight_anchor(
    program: Program, sites: Sequence[Site], accept: Callable[[str], bool] = bool
) -> str | None:
    """A weight of `self` that exists, under one name, for every class that reaches the sites."""
    common: list[str] | None = None
    owners: dict[Class, str] = {}
    for site in sites:
        found = _receiver(program, site)
        if found is None or found[1].cls is None or site.function is None:
            return None
        receiver, cls = found[0], found[1].cls
        owners[cls] = receiver
        # The constructor may call this function before it has built every layer.
        built = program.blueprint(cls).facts.entered.get(site.function)
        weights = [
            path for path, order in _weights(program, cls, 3) if built is None or order <= built
        ]
        common = weights if common is None else [weight for weight in common if weight in weights]
    for path in common or ():
        names = path.split("|")[:-1] or re.split(r"[.\[]", path)[:1]
        weight = _spelled(next(iter(owners.values())), path)
        if accept(weight):
            if not any(is_replaced(program, cls, name) for cls in owners for name in names):
                return weight
    return None


def _receiver(program: Program, site: Site) -> tuple[str, Module] | None:
    function = site.function
    if function and function.outer and not function.owner and "self" not in function.local_names:
        outer = next((s for s in site.callers() if s.function is function.outer), None)
        return _receiver(program, outer) if outer else None
    if function and function.positional and function.is_method:
        name = function.positional[0].arg
        value = site.names.get(name)
        return (name, value) if type(value) is Module else None
    if function and site.caller and not has_unseen_callers(program, function, {site.caller.node}):
        given = ((p.arg, site.names.get(p.arg)) for p in function.parameters)
        return next(((name, value) for name, value in given if type(value) is Module), None)
    return None


def is_replaced(program: Program, cls: Class, name: str) -> bool:
    """Whether code that the constructor's run did not see may change an attribute's layers."""
    attribute = program.attributes(cls).get(name)
    if attribute is None:
        return False
    if not attribute.registered and program.shows(cls.file, _SWAPS_LAYERS):
        return True
    if is_reflected(program, cls, name, "set"):
        return True
    summary = program.forward(cls)
    if summary and any(write.name == name for write in summary.facts.writes):
        return True
    seen = {assignment.site.node for assignment in attribute.assignments}
    for _, mention in attribute_uses(program, cls, name):
        in_constructor = mention.function and mention.function.name == "__init__"
        if mention.is_store and mention.parent not in seen and not in_constructor:
            return True
        # `net.body[0] = ...` or `net.body.fc = ...`
        while (
            isinstance(mention.parent, ast.Subscript | ast.Attribute) and not attribute.registered
        ):
            if syntax.last_name(mention.parent) in ("weight", "bias", "data"):
                break
            mention = mention.outward()
            if mention.is_store and not isinstance(
                getattr(mention.parent, "value", None), ast.Constant
            ):
                return True
    return False


def _weights(program: Program, cls: Class, depth: int) -> list[tuple[str, int]]:
    """Paths to a class's weights, shortest first, each with when the constructor assigns it."""

    def find() -> list[tuple[str, int]]:
        blueprint = program.blueprint(cls)
        module = blueprint.module
        found = [(path[1:], 0) for path in _layer_paths(program, cls, module, 0)]
        moved = placement.moved_layers(program, cls)
        for attribute in (module.attributes or {}).values():
            if attribute.name.isidentifier() and not attribute.name.startswith("__"):
                if attribute.assigned_on.covers(()) and (
                    not moved or getattr(attribute.value, "placed", None)
                ):
                    order = attribute.assignments[0].order
                    found += [
                        (attribute.name + path, order)
                        for path in _attribute_paths(program, cls, attribute, depth)
                    ]
        found = found or _either_or(program, cls, depth)
        return sorted(
            found,
            key=lambda item: (
                item[0].count(".") + item[0].count("["),
                not item[0].endswith("weight"),
            ),
        )

    return program.remember(("weights", cls, depth), find, [])


def _either_or(program: Program, cls: Class, depth: int) -> list[tuple[str, int]]:
    """A weight for a constructor that builds one set of layers or another."""
    sides: dict[tuple[ast.AST, bool], tuple[Attribute, str]] = {}
    for attribute in program.attributes(cls).values():
        (first, *others), name = attribute.assignments, attribute.name
        if len(first.site.branch) == 1 and not (others or first.late) and name.isidentifier():
            if paths := _attribute_paths(program, cls, attribute, depth):
                sides.setdefault(first.site.branch[0], (attribute, paths[0]))
    for (test, outcome), (attribute, path) in sides.items():
        other, other_path = sides.get((test, not outcome), (None, None))
        if other and other_path == path and not placement.moved_layers(program, cls):
            order = max(side.assignments[0].order for side in (attribute, other))
            return [(f"{attribute.name}|{other.name}|{path}", order)]
    return []


def _spelled(receiver: str, path: str) -> str:
    if "|" not in path:
        return f"{receiver}.{path}"
    one, other, rest = path.split("|")
    return f'({receiver}.{one} if hasattr({receiver}, "{one}") else {receiver}.{other}){rest}'


def _attribute_paths(program: Program, cls: Class, attribute: Attribute, depth: int) -> list[str]:
    values = [assignment.value for assignment in attribute.assignments]
    if attribute.registered:
        lost = {site.node for site, _, _ in program.blueprint(cls).facts.moved_parameters}
        is_lost = any(getattr(a.site.node, "value", None) in lost for a in attribute.assignments)
        sure = all(type(value) is Tensor and not value.otherwise for value in values)
        return [""] if sure and not is_lost else []
    paths = [list(_module_paths(program, cls, value, depth)) for value in values]
    return [path for path in paths[0] if all(path in others for others in paths)][:2]


def _module_paths(program: Program, owner: Class, value: Value, depth: int) -> Iterator[str]:
    if type(value) is not Module or not depth:
        return
    if value.cls:
        yield from (
            f".{path}" for path, _ in _weights(program, value.cls, depth - 1)[:2] if "|" not in path
        )
    else:
        yield from _layer_paths(program, owner, value, depth)


def _layer_paths(program: Program, owner: Class, layer: Module, depth: int) -> Iterator[str]:
    if layer.children and layer.children.exact and not layer.layer.startswith("Parameter"):
        keys = [getattr(key, "constant", None) for key in layer.children.keys]
        for index, member in enumerate(layer.children.members[:4]):
            key = keys[index] if keys and layer.layer == "ModuleDict" else index
            if isinstance(key, int) or (isinstance(key, str) and key.isidentifier()):
                step = f"[{key}]" if isinstance(key, int) else f".{key}"
                yield from (
                    step + path for path in _module_paths(program, owner, member, depth - 1)
                )
    elif layer.layer in torch_api.WEIGHTS or layer.weight:
        if program.shows(owner.file, _QUANTIZES):
            return
        # Under weight_norm and its relatives, `.weight` is a plain attribute and goes stale.
        rewired = layer.escaped or program.shows_nearby(owner.file, _HIDDEN_REPARAMETRIZATION)
        if layer.weight and not rewired:
            yield f".{layer.weight}"
        elif _has_bias(layer):
            yield ".bias"


def _has_bias(layer: Module) -> bool:
    call = layer.site.node if layer.site else None
    if not isinstance(call, ast.Call) or not layer.layer.startswith(("Linear", "Conv")):
        return False
    spelled_out = all(k.arg for k in call.keywords) and not any(
        isinstance(a, ast.Starred) for a in call.args
    )
    bias = syntax.argument(call, 2 if layer.layer == "Linear" else 7, "bias")
    return spelled_out and syntax.literal(bias, True) is True
