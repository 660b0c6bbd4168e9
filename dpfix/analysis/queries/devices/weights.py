"""Names for a module's weights that hold in every replica."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from dpfix.analysis.domain.conditions import simple_tests
from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.values import (
    Attribute,
    Module,
    Site,
    Tensor,
    Value,
    constant_of,
    forced_leaves,
)
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File
from dpfix.analysis.queries.devices.placement import moved_layers
from dpfix.analysis.queries.modules.uses import attribute_uses, has_unseen_callers, is_reflected


@dataclass(frozen=True, slots=True)
class Weight:
    """The way from a module to one of its weights."""

    attribute: str
    """The module's attribute that it is in. Empty where the module is itself a layer."""
    rest: str
    is_parameter: bool
    alternative: str = ""
    """The attribute that the constructor builds when it does not build the first."""

    @property
    def path(self) -> str:
        return f".{self.attribute}{self.rest}" if self.attribute else self.rest

    def spelled(self, receiver: str) -> str:
        if not self.alternative:
            return receiver + self.path
        test = f'hasattr({receiver}, "{self.attribute}")'
        return (
            f"({receiver}.{self.attribute} if {test} else {receiver}.{self.alternative}){self.rest}"
        )


def weight_anchor(
    program: Program, sites: Sequence[Site], accept: Callable[[str, Weight], bool] | None = None
) -> str | None:
    """A weight of `self` that exists, under one name, for every class that reaches the sites."""
    common: list[Weight] | None = None
    owners: dict[Class, str] = {}
    for site in sites:
        found = _receiver(program, site)
        if found is None or found[1].cls is None or site.function is None:
            return None
        cls = found[1].cls
        owners[cls] = found[0]
        # The constructor may call this function before it has built every layer.
        built = program.blueprint(cls).facts.entered.get(site.function)
        weights = [w for w, order in _weights(program, cls, 3) if built is None or order <= built]
        common = weights if common is None else [weight for weight in common if weight in weights]
    for weight in common or ():
        code = weight.spelled(next(iter(owners.values())))
        names = [name for name in (weight.attribute, weight.alternative) if name]
        if accept is None or accept(code, weight):
            if not any(is_replaced(program, cls, name) for cls in owners for name in names):
                return code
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


def is_replaced(program: Program, cls: Class, name: str, *, within: bool = True) -> bool:
    """Whether code that the constructor's run did not see may change an attribute's layers.

    Without `within`, a walk that swaps only other kinds of layer does not count.
    """
    attribute = program.attributes(cls).get(name)
    if attribute is None:
        return False
    for kinds in [] if attribute.registered else _swaps(program, cls.file):
        if (
            within
            or not kinds
            or any(_may_be(program, v, kinds) for v in forced_leaves(attribute.value))
        ):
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


def _swaps(program: Program, file: File) -> list[set[str]]:
    """For each walk over a model that puts layers in others' place, the classes that it picks."""

    def search() -> Iterator[set[str]]:
        for other, walk in program.references(file, "named_children", "named_modules"):
            for swap in filter(
                _replaces_a_child, other.mentions("setattr") + other.mentions("_modules")
            ):
                helper = swap.function
                if helper is walk.function or (
                    helper and other.mentions(helper.name, walk.function)
                ):
                    yield _picked_layers(other, swap)

    return program.remember(("swaps", file), lambda: list(search()))


def _picked_layers(file: File, swap: syntax.Mention) -> set[str]:
    """Return the layer classes that an `isinstance` around a swap picks. Empty for any."""
    for branch, inner in pairwise(swap.parents):
        if isinstance(branch, ast.If) and inner in branch.body:
            for test, holds in simple_tests(((branch.test, True),)):
                asked = [file.dotted(node) for node in _classes_asked_for(test)] if holds else []
                layers = {name.removeprefix("torch.nn.") for name in asked}
                if asked and all(name.startswith("torch.nn.") for name in asked):
                    return set() if "Module" in layers else layers
    return set()


def _classes_asked_for(test: ast.expr) -> list[ast.expr]:
    match test:
        case ast.Call(ast.Name("isinstance"), [_, classes]) | ast.Compare(
            ast.Call(ast.Name("type")), [ast.Eq() | ast.Is() | ast.In()], [classes]
        ):
            return getattr(classes, "elts", [classes])
    return []


def _may_be(program: Program, value: Value, layers: set[str]) -> bool:
    if type(value) is not Module:
        return True
    if value.cls:
        return program.lineage(value.cls).torch_layer is not None
    # A private base class, such as `_BatchNorm`, stands for several layers.
    return not value.layer or any(name.strip("_Nd") in value.layer for name in layers)


def _replaces_a_child(use: syntax.Mention) -> bool:
    if use.call:
        return not all(map(syntax.is_self, use.call.args[:1]))
    return isinstance(use.parent, ast.Subscript) and use.outward().is_store


def _reparametrizes_layers(program: Program, file: File) -> bool:
    """Whether `weight_norm` or a relative is applied to a layer that was built earlier."""

    def search() -> bool:
        names = ("weight_norm", "spectral_norm", "register_parametrization")
        calls = [call for _, call in program.calls(file, *names, nearby=True)]
        pruners = (use for _, use in program.references(file, "prune", nearby=True))
        calls += filter(
            None, (use.outward().call for use in pruners if isinstance(use.parent, ast.Attribute))
        )
        return any(
            call.args and isinstance(call.args[0], ast.Name | ast.Attribute) for call in calls
        )

    return program.remember(("reparametrizes", file), search)


def _weights(program: Program, cls: Class, depth: int) -> list[tuple[Weight, int]]:
    """A class's weights, nearest first, each with when the constructor assigns it."""

    def find() -> list[tuple[Weight, int]]:
        module, moved = program.blueprint(cls).module, moved_layers(program, cls)
        found = [(weight, 0) for weight in _in_layer(program, cls, module, 0)]
        for attribute in program.attributes(cls).values():
            if attribute.assigned_on.covers(()) and (
                not moved or getattr(attribute.value, "placed", None)
            ):
                order = attribute.assignments[0].order
                found += [
                    (weight, order) for weight in _in_attribute(program, cls, attribute, depth)
                ]
        return sorted(
            found or _either_or(program, cls, depth), key=lambda item: _remoteness(item[0])
        )

    return program.remember(("weights", cls, depth), find, [])


def _remoteness(weight: Weight) -> tuple[int, bool]:
    steps = weight.path.count(".") + weight.path.count("[")
    return steps, not (weight.rest.endswith(".weight") or not weight.rest)


def _either_or(program: Program, cls: Class, depth: int) -> list[tuple[Weight, int]]:
    """A weight for a constructor that builds one set of layers or another."""
    sides: dict[tuple[ast.AST, bool], tuple[Weight, int]] = {}
    for attribute in program.attributes(cls).values():
        first, *others = attribute.assignments
        if len(first.site.branch) == 1 and not (others or first.late):
            for weight in _in_attribute(program, cls, attribute, depth)[:1]:
                sides.setdefault(first.site.branch[0], (weight, first.order))
    for (test, result), (weight, order) in sides.items():
        other, other_order = sides.get((test, not result), (None, 0))
        if other and other.rest == weight.rest and not moved_layers(program, cls):
            return [(replace(weight, alternative=other.attribute), max(order, other_order))]
    return []


def _in_attribute(program: Program, cls: Class, attribute: Attribute, depth: int) -> list[Weight]:
    name, values = attribute.name, [assignment.value for assignment in attribute.assignments]
    if not name.isidentifier() or name.startswith("__") or program.lineage(cls).method(name):
        return []
    if attribute.registered:
        lost = {
            move.site.node for move in program.blueprint(cls).facts.of(Happening.MOVE_PARAMETER)
        }
        is_lost = any(getattr(a.site.node, "value", None) in lost for a in attribute.assignments)
        sure = all(type(value) is Tensor and not value.otherwise for value in values)
        is_parameter = getattr(attribute.value, "tag", "") == "parameter"
        return [Weight(name, "", is_parameter)] if sure and not is_lost else []
    found = [
        [Weight(name, w.path, w.is_parameter) for w in _in_module(program, cls, v, depth)]
        for v in values
    ]
    return [weight for weight in found[0] if all(weight in others for others in found)][:2]


def _in_module(program: Program, owner: Class, value: Value, depth: int) -> list[Weight]:
    if type(value) is not Module or not depth:
        return []
    if value.cls:
        return [w for w, _ in _weights(program, value.cls, depth - 1)[:2] if not w.alternative]
    return list(_in_layer(program, owner, value, depth))


def _in_layer(program: Program, owner: Class, layer: Module, depth: int) -> Iterator[Weight]:
    if layer.children and layer.children.exact and not layer.layer.startswith("Parameter"):
        keys = [constant_of(key) for key in layer.children.keys]
        for index, member in enumerate(layer.children.members[:4]):
            key = keys[index] if keys and layer.layer == "ModuleDict" else index
            if isinstance(key, int) or (isinstance(key, str) and key.isidentifier()):
                step = f"[{key}]" if isinstance(key, int) else f".{key}"
                for weight in _in_module(program, owner, member, depth - 1):
                    yield Weight("", step + weight.path, weight.is_parameter)
    elif (layer.layer in torch_api.WEIGHTS or layer.weight) and not _quantizes(program, owner.file):
        # Under weight_norm and its relatives, `.weight` is a plain attribute and goes stale.
        if layer.weight and not (layer.escaped or _reparametrizes_layers(program, owner.file)):
            yield Weight("", f".{layer.weight}", True)
        elif layer.built and layer.layer.startswith(("Linear", "Conv")):
            if layer.built.constant("bias", True) is True:
                yield Weight("", ".bias", True)


def _quantizes(program: Program, file: File) -> bool:
    return program.remember(
        ("quantizes", file), lambda: any(program.references(file, "quantize_dynamic"))
    )
