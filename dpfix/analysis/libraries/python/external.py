"""Names from outside the project, and calls to those that have no model."""

import ast
import sys
from dataclasses import replace

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.values import DTYPE, NUMBER, UNKNOWN, External, Module, Plain, Value
from dpfix.analysis.interpreter.behaviours import ATTRIBUTE, CALL, METHOD, call_value, get_attribute
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.names import CLASS_PACKAGES, LIBRARY_CONSTANTS, external
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.data.mappings import TOKENIZER, loads_a_tokenizer
from dpfix.analysis.libraries.modules.layers import foreign_module
from dpfix.analysis.libraries.python.unknowns import setting_by_name
from dpfix.analysis.libraries.registry import apply_model, models, within
from dpfix.analysis.libraries.tensors.mixing import (
    combine,
    convert_to_numpy,
    note_escapes,
    opaque,
    use_on_host,
)
from dpfix.analysis.project.packages import HOST_LIBRARIES, TENSOR_LIBRARIES

_NO_MODULES = tuple(f"{name}." for name in sys.stdlib_module_names - {"builtins"})

CLASS_PACKAGES.add("torch.nn")
LIBRARY_CONSTANTS.update(dict.fromkeys(within("torch", torch_api.DTYPES), DTYPE))
for _package in ("torch", "math", "numpy"):
    LIBRARY_CONSTANTS.update(dict.fromkeys(within(_package, torch_api.CONSTANTS), NUMBER))


@ATTRIBUTE.of(External)
def _attribute(frame: Frame, node: ast.expr, owner: External, name: str) -> Value:
    if owner.name.startswith("builtins."):
        return get_attribute(frame, node, UNKNOWN, name)
    found = None if owner.name.startswith("torch") else setting_by_name(frame, node, name)
    return found or external(f"{owner.name}.{name}")


@METHOD.of(External)
def _method(frame: Frame, node: ast.Attribute, owner: External, arguments: Arguments) -> Value:
    if node.attr == "__init__" and type(arguments.first) is Module:
        return frame.run.call_inherited(frame, arguments.first, "__init__", arguments.rest())
    return call_value(frame, _attribute(frame, node, owner, node.attr), arguments)


@CALL.of(External)
def _call(frame: Frame, callee: External, arguments: Arguments) -> Value:
    if result := apply_model(frame, callee.name, arguments):
        return result
    result = _without_a_model(frame, callee, arguments)
    frame.run.facts.add(
        Event(callee.name, frame.site(arguments.node), arguments=arguments, result=result)
    )
    return result


def _without_a_model(frame: Frame, callee: External, arguments: Arguments) -> Value:
    if frame.run.in_replica:
        return opaque(frame, [*arguments.all(), *arguments.spread])
    note_escapes(frame, arguments)
    dotted, name = callee.name, callee.name.rpartition(".")[2]
    if loads_a_tokenizer(dotted):
        return TOKENIZER
    if torch_api.NOT_MODULES.search(dotted):
        return UNKNOWN
    if dotted.startswith(torch_api.MODULE_LIBRARIES):
        builds = name[0].isupper() or name in ("from_pretrained", "create_model")
        certain = builds or dotted.startswith("torchvision.")
        return foreign_module(frame, arguments, certain=True) if certain else UNKNOWN
    if name[0].isupper() and not dotted.startswith(("torch.", *_NO_MODULES)):
        return foreign_module(frame, arguments, certain=False)
    return UNKNOWN


@models(*(f"{library}.**" for library in TENSOR_LIBRARIES))
def _on_tensors(frame: Frame, call: Event) -> Value | None:
    if not (frame.run.in_replica and call.function[0].islower()):
        return None
    combined = combine(frame, call.node, call.arguments.all())
    is_a_tensor = call.name.startswith("einops.")
    return combined if is_a_tensor or combined is None else replace(combined, subject=Subject())


@models(*(f"{library}.**" for library in HOST_LIBRARIES))
def _on_the_host(frame: Frame, call: Event) -> Value:
    # A helper's other callers may pass arrays, which have no `.cpu()`.
    converts = call.name.startswith("numpy.") and not frame.caller
    for node, value in call.arguments.all():
        if converts and call.function not in ("shape", "ndim", "size", "isscalar", "iterable"):
            convert_to_numpy(frame, node, value)
        use_on_host(frame, node, value)
    return Plain("array")
