"""A distribution has no `.to`, so it is built again from its moved tensors."""

import ast

from dpfix.analysis.domain.values import Site, Tensor
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite


def rebuilt(site: Site, distribution: Tensor, device: str) -> list[Edit] | None:
    """For a use of an attribute that always holds one of torch's simple distributions."""
    attributes = [origin.attribute for origin in distribution.origins]
    steps = [step for attribute in attributes if attribute for step in attribute.assignments]
    calls = [getattr(step.site.node, "value", None) for step in steps]
    kinds = {syntax.last_name(getattr(call, "func", None)) for call in calls}
    fields = torch_api.DISTRIBUTION_ARGUMENTS.get(kinds.pop()) if len(kinds) == 1 else None
    if not (fields and all(attributes) and isinstance(site.node, ast.Attribute)):
        return None
    if not all(
        isinstance(call, ast.Call) and not syntax.keyword(call, "validate_args") for call in calls
    ):
        return None
    source = site.file.source
    held = source.segment(site.node)
    if syntax.last_name(site.node) != getattr(attributes[0], "name", "") or not syntax.is_pure(
        site.node
    ):
        return None
    constructor = ast.unparse(getattr(calls[0], "func", site.node))
    if (
        steps[0].site.file is not site.file
        or constructor.partition(".")[0] not in site.file.bindings
    ):
        constructor = f"type({held})"
    arguments = ", ".join(f"{field}={held}.{field}.to({device})" for field in fields)
    return rewrite.replace(source, site.node, f"{constructor}({arguments})")
