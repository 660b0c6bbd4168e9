"""Call expressions: their arguments, and the method that they name."""

import ast

from dpfix.analysis import syntax, torch_api
from dpfix.analysis.facts import Operand, StaleUse
from dpfix.analysis.frame import Arguments, Frame, handles
from dpfix.analysis.joins import join_all, join_results
from dpfix.analysis.semantics import containers, layers
from dpfix.analysis.semantics.attributes import get_attribute, note_stale_use
from dpfix.analysis.semantics.calls import call_value, call_wrapper, distinct
from dpfix.analysis.semantics.functions import call_routine
from dpfix.analysis.semantics.holding import presume_tensor
from dpfix.analysis.semantics.methods import tensor_method
from dpfix.analysis.semantics.mixing import opaque
from dpfix.analysis.semantics.module_methods import checkpoint_method, module_method, wrapper_method
from dpfix.analysis.semantics.texts import formatted
from dpfix.analysis.values import (
    NONE,
    UNKNOWN,
    Choice,
    External,
    Items,
    Lazy,
    Module,
    Object,
    Place,
    Plain,
    Routine,
    Stale,
    Tensor,
    Value,
    Wrapper,
    force,
    options,
    tensors_in,
)

OWN_LAYER = "_own_layer"
"""The method that a DPF202 fix adds. It maps a layer of the original to the replica's copy."""
_EAGER_METHODS = {"eval", "state_dict", "load_state_dict"}


@handles(ast.Call)
def evaluate_call(frame: Frame, node: ast.Call) -> Value:
    callee = node.func
    if type(callee) is not ast.Attribute:
        value = frame.eval(callee)
        return call_value(frame, value, _arguments(frame, node))
    owner = callee.value
    if type(owner) is ast.Call and type(owner.func) is ast.Name and owner.func.id == "super":
        return _call_super(frame, callee.attr, _arguments(frame, node))
    receiver = frame.eval(owner)
    return call_method(frame, callee, receiver, _arguments(frame, node))


def _arguments(frame: Frame, call: ast.Call) -> Arguments:
    arguments = Arguments(call, [], {})
    spread: list[Operand] = []
    for node in call.args:
        if type(node) is ast.Starred:
            value = frame.eval(node.value)
            if not spread and type(value) is Items and value.exact and value.kind != "dict":
                arguments.positional += [(node, member) for member in value.members]
            else:
                spread.append((node, value))
        elif spread:
            spread.append((node, Items("tuple", [frame.eval(node)])))
        else:
            arguments.positional.append((node, frame.eval(node)))
    for keyword in call.keywords:
        value = frame.eval(keyword.value)
        if keyword.arg:
            arguments.named[keyword.arg] = (keyword.value, value)
        elif (names := _keyword_names(value)) is not None and type(value) is Items:
            node = syntax.untouchable(keyword.value)
            arguments.named.update(
                (name, (node, member)) for name, member in zip(names, value.members, strict=True)
            )
        else:
            arguments.open_ended = True
    if spread:
        arguments.spread, arguments.open_ended = spread, True
    return arguments


def _keyword_names(value: Value) -> list[str] | None:
    if type(value) is not Items or not value.exact:
        return None
    names = [getattr(key, "constant", None) for key in value.keys]
    return [str(name) for name in names] if all(isinstance(name, str) for name in names) else None


def _call_super(frame: Frame, name: str, arguments: Arguments) -> Value:
    function = frame.function
    if not (function and function.owner and function.positional):
        return UNKNOWN
    instance = frame.names.get(function.positional[0].arg)
    if not isinstance(instance, Module | Object) or instance.cls is None:
        return opaque(frame, arguments.all())
    lineage = frame.run.program.lineage(instance.cls)
    if method := lineage.method(name, after=function.owner):
        return call_routine(frame, Routine(method, instance), arguments)
    if type(instance) is not Module:
        return UNKNOWN
    if name == "__init__":
        _initialise(frame, instance, arguments)
        return NONE
    if name == "forward" and frame.run.in_replica:
        base = frame.run.program.blueprint(instance.cls).module
        layer = Module(base.site, None, base.layer, base.weight, children=base.children)
        return layers.call_module(frame, layer, arguments)
    return (
        module_method(frame, instance, name, arguments) if name != "forward" else None
    ) or UNKNOWN


def _initialise(frame: Frame, instance: Module, arguments: Arguments) -> None:
    """The constructor of the first ancestor outside the project."""
    if instance is frame.run.root and instance.cls and not frame.run.in_replica:
        frame.run.initialised = True
        if layer := frame.run.program.lineage(instance.cls).torch_layer:
            instance.layer, instance.site = layer, frame.site(arguments.node)
            layers.configure(frame, instance, layer, arguments)


def call_method(frame: Frame, node: ast.Attribute, receiver: Value, arguments: Arguments) -> Value:
    name = node.attr
    if name.startswith("register_forward") and type(hook := arguments.value(0, "hook")) is Routine:
        frame.run.facts.hooks.append((frame.site(arguments.node), hook))
    if type(receiver) is Tensor:
        return tensor_method(frame, node.value, receiver, name, arguments)
    if type(receiver) is Module:
        return _call_module_method(frame, node, receiver, arguments)
    if type(receiver) is Items:
        if name == "append" and frame.run.in_replica and _is_shared_list(frame, node.value):
            if any(not tensor.made for tensor in tensors_in(arguments.value())):
                frame.run.facts.shared_appends.append(frame.site(node.value))
        return containers.items_method(frame, receiver, name, arguments)
    if type(receiver) is Plain and receiver.kind != "none":
        if name == "format":
            return formatted(frame, arguments.node, receiver, [v for _, v in arguments.all()])
        return Plain(
            receiver.kind if name not in ("item", "tolist") else "data", site=receiver.site
        )
    if type(receiver) is Lazy:
        return _call_supplied_method(frame, node, receiver, arguments)
    if type(receiver) is Choice:
        if name in ("state_dict", "load_state_dict"):
            return checkpoint_method(frame, receiver, name, arguments)
        has_wrapper = any(type(option) is Wrapper for option in receiver.options)
        # `(torch.cuda if gpu else torch).FloatTensor` is one choice of type, not two calls.
        if name not in torch_api.LEGACY_TYPES and (
            not has_wrapper or name in torch_api.WRAPPER_ATTRIBUTES
        ):
            each = distinct(receiver) if frame.run.in_replica else receiver.options
            return join_results([call_method(frame, node, option, arguments) for option in each])
    elif type(receiver) is Wrapper:
        if name == "forward":
            return call_wrapper(frame, receiver, arguments)
        if (result := wrapper_method(frame, receiver, name, arguments)) is not None:
            return result
    elif type(receiver) is Stale and type(receiver.value) is Module:
        return _call_stale_method(frame, node, receiver, arguments)
    elif (
        name == "__init__"
        and type(receiver) is External
        and type(instance := arguments.value()) is Module
    ):
        _initialise(frame, instance, arguments.rest())
        return NONE
    elif receiver is UNKNOWN and name in ("numpy", "tolist"):
        return Plain("array" if name == "numpy" else "data")
    elif receiver is UNKNOWN and name in ("to", "cuda") and frame.run.in_replica:
        return tensor_method(
            frame, node.value, Tensor(Place.UNKNOWN, otherwise="other"), name, arguments
        )
    return call_value(frame, get_attribute(frame, node, receiver, name), arguments)


def _is_shared_list(frame: Frame, node: ast.expr) -> bool:
    """An attribute that this call has not replaced is the same list in every replica."""
    owner = frame.names.get("self")
    if not (isinstance(node, ast.Attribute) and syntax.is_self(node.value)):
        return False
    return type(owner) is Module and (owner, node.attr) not in frame.run.written


def _call_module_method(
    frame: Frame, node: ast.Attribute, module: Module, arguments: Arguments
) -> Value:
    name, run = node.attr, frame.run
    if name == OWN_LAYER and run.in_replica:
        return join_all(_own(frame, node, option) for option in options(force(arguments.value())))
    if (
        name == "generate_square_subsequent_mask"
        and module.layer == "Transformer"
        and not module.cls
    ):
        return call_value(frame, External(f"torch.nn.Transformer.{name}"), arguments)
    if name in torch_api.MODULE_ATTRIBUTES or name not in (module.attributes or ()):
        overridden = module.cls and run.program.lineage(module.cls).declares(name)
        if not overridden or (name in torch_api.MODULE_ATTRIBUTES and not run.in_replica):
            if (result := module_method(frame, module, name, arguments)) is not None:
                return result
    return call_value(frame, get_attribute(frame, node, module, name), arguments)


def _own(frame: Frame, node: ast.expr, value: Value) -> Value:
    value = force(value)
    if type(value) is not Stale:
        return value
    frame.run.facts.stale_uses.append(
        StaleUse(frame.site(node), value.attribute, value.value, True)
    )
    return value.value


def _call_stale_method(
    frame: Frame, node: ast.Attribute, stale: Stale, arguments: Arguments
) -> Value:
    before = frame.run.weight_uses
    result = call_method(frame, node, stale.value, arguments)
    if result is stale.value:
        return stale
    is_own_code = getattr(stale.value, "cls", None) and node.attr not in torch_api.MODULE_ATTRIBUTES
    if frame.run.weight_uses > before or is_own_code:
        note_stale_use(frame, node.value, stale)
    return result


def _call_supplied_method(
    frame: Frame, node: ast.Attribute, lazy: Lazy, arguments: Arguments
) -> Value:
    name = node.attr
    if name in ("get", "lower", "upper", "startswith", "endswith", "format", "keys"):
        return UNKNOWN
    if not frame.run.in_replica and name not in _EAGER_METHODS and name not in torch_api.METHODS:
        return Lazy(lazy.name, lambda: _view_of(frame, node, force(lazy), arguments))
    if (value := force(lazy)) is not UNKNOWN:
        return call_method(frame, node, value, arguments)
    shared = name in torch_api.SHARED_WITH_NUMPY or name in torch_api.SHARED_WITH_OBJECTS
    if name in torch_api.METHODS and not shared and name not in torch_api.RETURNS_MODULE:
        tensor = presume_tensor(frame, node.value, lazy) or Tensor(Place.UNKNOWN)
        return tensor_method(frame, node.value, tensor, name, arguments)
    if name in ("to", "cuda") and not frame.run.in_replica:
        frame.run.facts.placements.append((frame.site(arguments.node), Module(None, certain=False)))
    if name in ("to", "cuda", "float", "eval") and not frame.run.in_replica:
        return lazy
    return call_method(frame, node, UNKNOWN, arguments)


def _view_of(frame: Frame, node: ast.Attribute, value: Value, arguments: Arguments) -> Value:
    is_view = node.attr in ("items", "values", "children", "parameters", "copy")
    return call_method(frame, node, value, arguments) if is_view else UNKNOWN
