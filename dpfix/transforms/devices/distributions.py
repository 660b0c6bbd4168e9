"""Moves a distribution, which has no `.to`, by building it again from its moved tensors."""

import ast

from dpfix.analysis.domain.values import Site, Tensor
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite


def rebuilt(site: Site, distribution: Tensor, device: str) -> list[Edit] | None:
    """Rebuild, at a use, an attribute that always holds one of torch's simple distributions."""
    attributes = [origin.attribute for origin in distribution.origins]
    steps = [step for attribute in attributes if attribute for step in attribute.assignments]
    values = (getattr(step.site.node, "value", None) for step in steps)
    calls = [value for value in values if isinstance(value, ast.Call)]
    kinds = {syntax.last_name(call.func) for call in calls}
    fields = torch_api.DISTRIBUTION_ARGUMENTS.get(kinds.pop()) if len(kinds) == 1 else None
    if not (fields and all(attributes) and len(calls) == len(steps)):
        return None
    if any(syntax.keyword(call, "validate_args") for call in calls):
        return None
    node, name = site.node, getattr(attributes[0], "name", "")
    if not (isinstance(node, ast.Attribute) and node.attr == name and syntax.is_pure(node)):
        return None
    held, constructor = site.file.source.segment(node), ast.unparse(calls[0].func)
    if steps[0].site.file is not site.file or constructor.split(".")[0] not in site.file.bindings:
        constructor = f"type({held})"
    arguments = ", ".join(f"{field}={held}.{field}.to({device})" for field in fields)
    return rewrite.replace(site.file.source, node, f"{constructor}({arguments})")
