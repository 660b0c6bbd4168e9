"""The functions that forward does not reach, and that may get hold of a CPU tensor."""

import ast
import re
from bisect import bisect_right
from collections.abc import Iterator

from dpfix.analysis.domain.values import Place
from dpfix.analysis.interpreter.frame import Analysis
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.tensors.mixing import CLASH
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File, Function

_MAKERS = torch_api.MAKERS | {"from_numpy"}
_MAY_MAKE = re.compile(rf"\.(?:{'|'.join(_MAKERS)})\b(?=\s*[()])")
_DATA_METHODS = ("__getitem__", "__iter__", "__next__")


def outside_starts(program: Analysis, file: File) -> Iterator[Function]:
    makers = {} if program.is_settled() else cpu_tensor_makers(program, file)
    if not makers:
        return
    entered = {function for path in program.forward_paths(file) for function in path.facts.entered}
    functions = dict.fromkeys(maker for maker in makers if not maker.outer)
    for owner in dict.fromkeys(maker.owner for maker in makers if maker.owner):
        functions.update(dict.fromkeys(owner.methods.values()))
    for function in functions:
        cls = function.owner
        if function in entered or function.name == "forward" or program.is_settled(function):
            continue
        if cls is None or not program.lineage(cls).is_module:
            is_wanted = function in makers and not is_data_code(program, function)
        elif function.name == "__init__":
            is_wanted = function in makers and program.blueprint(cls).facts.has(CLASH)
        else:
            sources = [maker.name for maker in makers if maker.owner is cls]
            is_wanted = (
                function in makers or function.may_mention(*sources, *_cpu_attributes(program, cls))
            ) and not _belongs_to_the_constructor(program, function)
        if is_wanted:
            yield function


def cpu_tensor_makers(program: Analysis, file: File) -> dict[Function, None]:
    """Find the functions that call one of torch's factories, and name no device."""

    def find() -> dict[Function, None]:
        source = file.source
        lines = [
            bisect_right(source.line_starts, m.start()) for m in _MAY_MAKE.finditer(source.text)
        ]
        found = (
            file.enclosing(parents)
            for node, parents in syntax.nodes_on(source.tree, lines)
            if type(node) is ast.Attribute and node.attr in _MAKERS
            if file.dotted(node.value) == "torch" and _stays_on_the_cpu(parents)
        )
        return dict.fromkeys(filter(None, found))

    return program.remember(("makers", file), find)


def _stays_on_the_cpu(parents: tuple[ast.AST, ...]) -> bool:
    call = parents[-1]
    is_moved = getattr(parents[-2], "attr", "") in ("to", "cuda", "type_as")
    return isinstance(call, ast.Call) and not (is_moved or syntax.keyword(call, "device"))


def _cpu_attributes(program: Analysis, cls: Class) -> set[str]:
    return {
        name
        for name, attribute in program.attributes(cls).items()
        if not attribute.registered and getattr(attribute.value, "place", None) is Place.CPU
    }


def _belongs_to_the_constructor(program: Analysis, method: Function) -> bool:
    """Tell whether the constructor uses a method, if only by handing it to `apply`."""
    assert method.owner
    entered = program.blueprint(method.owner).facts.entered
    return any(function.mentions(method.name) for function in entered if function is not method)


def is_data_code(program: Analysis, function: Function) -> bool:
    lineage = program.lineage(function.owner) if function.owner else None
    if lineage is None or lineage.is_module:
        return False
    is_torchs = any(base.startswith("torch.utils.data.") for base in lineage.external)
    return is_torchs or any(map(lineage.declares, _DATA_METHODS))
