"""DataParallel and DistributedDataParallel."""

import ast

from dpfix.analysis.domain.conditions import narrowed
from dpfix.analysis.domain.events import Arguments, Event, Happening
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Choice,
    Distributed,
    Module,
    Plain,
    Value,
    Wrapper,
    constant_of,
    force,
    options,
    tensors_in,
    wrappers_in,
)
from dpfix.analysis.interpreter.behaviours import (
    ATTRIBUTE,
    CALL,
    ITEM,
    METHOD,
    SET_ATTRIBUTE,
    call_attribute,
    call_method,
    call_value,
    get_attribute,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.distributed.gathering import gather
from dpfix.analysis.libraries.modules.checkpoints import CHECKPOINT_METHODS
from dpfix.analysis.libraries.modules.hooks import note_hook
from dpfix.analysis.libraries.modules.methods import module_method
from dpfix.analysis.libraries.registry import apply_model, models, within
from dpfix.analysis.libraries.tensors.mixing import note_escapes
from dpfix.analysis.project.scopes import Lineage
from dpfix.analysis.project.syntax import Located

WRAP = "torch.nn.DataParallel"
DISTRIBUTE = "torch.nn.DistributedDataParallel"
DISTRIBUTED_USE = "distributed use"
"""The event for a call to a DistributedDataParallel."""
DISTRIBUTED_READ = "distributed read"
"""It was asked for an attribute that only its model has."""
DISTRIBUTED_WRITE = "distributed write"
"""It was given an attribute that is not one of its own. The result is the name."""


@models(WRAP, signature="module device_ids output_device dim")
def _wrap(frame: Frame, call: Event) -> Value:
    if frame.run.in_replica:
        return call["module"]
    frame.run.has_choices = True
    model = narrowed(force(call["module"]), frame.branch, frame.run.facts.tests)
    return Wrapper(call.site, model, call)


@models(
    *within("torch.nn.parallel", "data_parallel data_parallel.data_parallel replicate"),
    signature="module",
)
def _replicate_by_hand(frame: Frame, call: Event) -> Value | None:
    """Note a wrap, as DataParallel's functions replicate a module just as the wrapper does."""
    model = force(call["module"])
    if not frame.run.in_replica and type(model) is Module and len(call.arguments.positional) < 4:
        frame.note(WRAP, call.node, UNKNOWN, Wrapper(call.site, model))
    return None


@models(DISTRIBUTE, signature="module device_ids")
def _distribute(frame: Frame, call: Event) -> Value:
    note_escapes(frame, call.arguments)
    frame.run.has_choices = True
    # A script that may use either wrapper uses one at a time.
    given = options(call["module"])
    bare = [option for option in given if type(option) is not Wrapper]
    return Distributed(join_all(bare) if 0 < len(bare) < len(given) else call["module"], call)


def is_a_plain_wrapper(lineage: Lineage) -> bool:
    """Tell whether a subclass of DataParallel splits, replicates and gathers as that does."""
    members = {name for cls in lineage.classes for name in (*cls.methods, *cls.constants)}
    return lineage.external == (WRAP,) and members <= {"__getattr__"}


def wraps_in(facts: Facts) -> list[Wrapper]:
    """Return a wrapper for each time that a run wrapped a model in DataParallel."""
    return [event.result for event in facts.of(WRAP) if type(event.result) is Wrapper]


def is_set_on_a_wrapper(frame: Frame, name: str) -> bool:
    writes = frame.run.facts.of(Happening.WRAPPER_WRITE, DISTRIBUTED_WRITE)
    return any(constant_of(write.result) == name for write in writes)


@ATTRIBUTE.of(Wrapper)
def _attribute(frame: Frame, node: ast.expr, wrapper: Wrapper, name: str) -> Value:
    if name == "module":
        return _unwrap(frame, node, wrapper)
    _note_read(frame, node, wrapper, name)
    return get_attribute(frame, node, wrapper.inner, name)


@ATTRIBUTE.of_choices_with(Wrapper, Distributed)
def _attribute_if_wrapped(frame: Frame, node: ast.expr, choice: Choice, name: str) -> Value | None:
    if name != "module":
        _note_read(frame, node, choice, name)
        return None
    wrappers = (option for option in choice.options if isinstance(option, Wrapper | Distributed))
    return join_all(get_attribute(frame, node, wrapper, name) for wrapper in wrappers)


def _note_read(frame: Frame, node: ast.expr, owner: Value, name: str) -> None:
    if name not in torch_api.WRAPPER_ATTRIBUTES and not is_set_on_a_wrapper(frame, name):
        if wrappers := wrappers_in(owner):
            if not all(wrapper.passes_reads_on for wrapper in wrappers):
                frame.note(Happening.WRAPPER_READ, node, owner)
        elif name not in torch_api.DISTRIBUTED_ATTRIBUTES and not name.startswith("_"):
            frame.note(DISTRIBUTED_READ, node, owner)


def _unwrap(frame: Frame, node: ast.expr, wrapper: Wrapper) -> Value:
    if wrapper.exposed:
        frame.note(Happening.DOUBLE_UNWRAP, node, wrapper)
    if wrappers_in(wrapper.inner) and wrapper in wraps_in(frame.run.facts):
        for inner in wrappers_in(wrapper.inner):
            inner.exposed = True
    return wrapper.inner


@SET_ATTRIBUTE.of(Wrapper)
@SET_ATTRIBUTE.of_choices_with(Wrapper)
def _set_attribute(frame: Frame, node: Located, owner: Value, name: str, value: Value) -> None:
    if name not in torch_api.WRAPPER_ATTRIBUTES:
        frame.note(Happening.WRAPPER_WRITE, node, owner, Plain("text", name))


@SET_ATTRIBUTE.of(Distributed)
def _set_on_distributed(frame: Frame, node: Located, owner: Value, name: str, value: Value) -> None:
    if name not in torch_api.DISTRIBUTED_ATTRIBUTES:
        frame.note(DISTRIBUTED_WRITE, node, owner, Plain("text", name))


@ITEM.of(Wrapper)
@ITEM.of_choices_with(Wrapper)
def _item(frame: Frame, node: ast.Subscript, owner: Value, key: Value) -> Value | None:
    frame.note(Happening.WRAPPER_READ, node, owner)
    return UNKNOWN if type(owner) is Wrapper else None


@METHOD.of(Wrapper, Distributed)
def _method(
    frame: Frame, node: ast.Attribute, wrapper: Wrapper | Distributed, arguments: Arguments
) -> Value:
    name = node.attr
    if name == "forward":
        return call_value(frame, wrapper, arguments)
    if name in CHECKPOINT_METHODS:
        return apply_model(frame, f"torch.nn.Module.{name}", arguments, wrapper) or UNKNOWN
    if name not in torch_api.MODULE_ATTRIBUTES:
        return call_attribute(frame, node, wrapper, arguments)
    results = [
        module_method(frame, inner, name, arguments) or UNKNOWN
        if type(inner) is Module
        else call_method(frame, node, inner, arguments)
        for inner in options(wrapper.inner)
        if isinstance(inner, Module | Wrapper)
    ]
    note_hook(frame, name, arguments)
    if name in torch_api.RETURNS_MODULE or name in ("to", "cuda", "cpu"):
        return wrapper
    return join_all(results) if name == "parameters" else UNKNOWN


@METHOD.of_choices_with(Wrapper, Distributed)
def _method_if_wrapped(
    frame: Frame, node: ast.Attribute, choice: Choice, arguments: Arguments
) -> Value | None:
    if node.attr in CHECKPOINT_METHODS:
        return apply_model(frame, f"torch.nn.Module.{node.attr}", arguments, choice)
    is_the_models = node.attr not in torch_api.WRAPPER_ATTRIBUTES
    return call_attribute(frame, node, choice, arguments) if is_the_models else None


@CALL.of(Wrapper)
def _call(frame: Frame, wrapper: Wrapper, arguments: Arguments) -> Value:
    call = Event(Happening.WRAPPED_CALL, frame.site(arguments.node), wrapper, arguments)
    frame.run.facts.add(call)
    if frame.run.in_replica:
        # The wrapper moves its inputs, so they may arrive on the CPU.
        for _, value in arguments.all():
            for root in (root for tensor in tensors_in(value) for root in tensor.roots):
                root.stays_behind = True
    call.result = call_value(frame, wrapper.inner, arguments)
    if frame.run.is_script:
        call.result = gather(call)
    return call.result


@ATTRIBUTE.of(Distributed)
def _attribute_of_distributed(
    frame: Frame, node: ast.expr, wrapper: Distributed, name: str
) -> Value:
    _note_read(frame, node, wrapper, name)
    return wrapper.inner if name == "module" else UNKNOWN


@CALL.of(Distributed)
def _call_distributed(frame: Frame, wrapper: Distributed, arguments: Arguments) -> Value:
    frame.run.facts.add(Event(DISTRIBUTED_USE, frame.site(arguments.node), wrapper, arguments))
    return call_value(frame, wrapper.inner, arguments)
