"""Gives each replica its own share of an argument that has one entry for each sample."""

import ast

from dpfix.analysis.domain.values import Items, Plain, Site, Tensor, forced_leaves, tensors_in
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.rnn import PACK, UNPACK_SEQUENCE
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches import samples
from dpfix.analysis.queries.batches.argument_sources import binding, source_of, variable_mentions
from dpfix.analysis.queries.batches.argument_uses import Use, parameter_uses
from dpfix.analysis.queries.batches.inputs import Fault, Input, inputs_of, is_python_data
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite, signatures, spelling
from dpfix.transforms.edits.attempts import NoFixError, line_of
from dpfix.transforms.splitting import callers
from dpfix.transforms.target import Target

_TAKE_A_TENSOR = ("len", "zip", "enumerate", "max", "min", "as_tensor", "pack_padded_sequence")
_FACTORIES = torch_api.FACTORIES | torch_api.RANDOM_FACTORIES


def split_data(target: Target, given: Input) -> Fix:
    """Numbers become a tensor if forward can take one. Other data is picked by index."""
    if not given.is_per_sample:
        raise NoFixError("nothing shows that it has one entry for each sample")
    if samples.picked_by(given.uses):
        raise NoFixError("forward can pick its entries, but this call passes no indices")
    if _becomes_a_tensor(given):
        note = "Pass it as a tensor. Forward then gets its entries as tensors on the GPU."
        return Fix("unsafe", note, tuple(_as_tensor(target, given)))
    return _by_index(target, given)


def _becomes_a_tensor(given: Input) -> bool:
    is_lengths = any(map(samples.is_packing_lengths, given.uses))
    is_numeric = given.fault is Fault.PYTHON_DATA and all(
        type(value) is Plain
        or (type(value) is Items and all(_is_a_number(member) for member in value.members))
        for value in given.given
    )
    suits = all(_suits_a_tensor(u) and all(map(_is_a_size, _entries(u))) for u in given.uses)
    return given.dim == 0 and (is_lengths or is_numeric) and suits


def _is_a_number(value: object) -> bool:
    return type(value) is Plain and value.kind == "number"


def _suits_a_tensor(use: Use) -> bool:
    parent = use.mention.parent
    if use.index is not None:
        return not use.outward().mention.is_store
    is_looped_over = isinstance(parent, ast.For | ast.comprehension)
    is_tested = isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Is | ast.IsNot)
    return is_looped_over or is_tested or use.passed_to in _TAKE_A_TENSOR


def _entries(use: Use) -> list[syntax.Mention]:
    """`lengths[i]`, or the uses of `n` in `for row, n in zip(rows, lengths)`."""
    if use.index is not None:
        return [use.mention.outward()]
    targets = (
        (loop.target, use.mention.parents[depth - isinstance(loop, ast.comprehension)])
        for depth, loop in enumerate(use.mention.parents)
        if isinstance(loop, ast.For | ast.comprehension)
        and loop.iter in (use.mention.node, use.call)
    )
    for variable, scope in targets:
        if use.call and isinstance(variable, ast.Tuple) and use.mention.node in use.call.args:
            position = use.call.args.index(use.mention.node) + (use.passed_to == "enumerate")
            variable = variable.elts[min(position, len(variable.elts) - 1)]
        mentions = (m for name in syntax.identifiers(variable) for m in use.file.mentions(name))
        return [m for m in mentions if scope in m.parents and not m.is_store]
    return []


def _is_a_size(entry: syntax.Mention) -> bool:
    """A tensor with no dims serves as a size or a position, but not as a key or for NumPy."""
    while isinstance(entry.parent, ast.BinOp):
        entry = entry.outward()
    is_converted = syntax.last_name(getattr(entry.parent, "func", None)) in ("range", "int")
    is_an_index = isinstance(entry.parent, ast.Tuple) and isinstance(
        entry.parents[-2], ast.Subscript
    )
    return is_converted or is_an_index or isinstance(entry.parent, ast.Slice)


def _as_tensor(target: Target, given: Input) -> list[Edit]:
    source, node = target.source, given.node
    made = node
    if isinstance(node, ast.Name) and len(variable_mentions(given.site, node.id)) == 2:
        made = source_of(given.site, node)
    if isinstance(made, ast.IfExp) and syntax.literal(made.orelse) is None:
        made = made.body
    if isinstance(made, ast.Call) and isinstance(made.func, ast.Attribute):
        is_a_tensor = made.func.attr == "numpy" or any(
            event.site.node is made
            for facts in target.scripts
            for event in facts.of("torch.Tensor.tolist")
        )
        start, end = source.span(made.func.value)[1], source.span(made)[1]
        if is_a_tensor and source.text[start] == ".":
            return [Edit(start, end, "")]
    callers.require_a_value(given)
    constructor, imports = spelling.spell(given.site, "torch.as_tensor")
    return imports + rewrite.pass_to(source, node, constructor)


def _by_index(target: Target, given: Input) -> Fix:
    """One tensor of indices serves all the call's lists, so they share one fix."""
    call, forward = given.call, given.path.entry
    lists = [
        other
        for other in inputs_of(given.program, call, given.path)
        if other.fault in (Fault.TEXT, Fault.PYTHON_DATA)
        and other.is_per_sample
        and not _becomes_a_tensor(other)
    ]
    indices = signatures.free_name(forward, "indices", "rows")
    picks = []
    for other in lists:
        callers.require_a_value(other)
        if other.fault is not Fault.TEXT and not all(map(is_python_data, other.given)):
            raise NoFixError(f"`{other.name}` may hold tensors, and each of those is split")
        is_array = any(getattr(value, "kind", "") == "array" for value in other.given)
        name, rows = other.name, f"{indices}{'[0]' * (given.dim == 1)}.tolist()"
        picks.append(
            f"{name} = {name}[{rows}]" if is_array else f"{name} = [{name}[i] for i in {rows}]"
        )
    # DataParallel splits keywords apart from the rest, which shows in a batch of one sample.
    is_next = len(call.node.args) == len(forward.positional) - 1
    is_apart = call.node.args and not any(i.node in call.node.args for i in given.tensors_beside)
    if call.arguments.open_ended or (is_apart and not is_next):
        raise NoFixError("the indices cannot be passed beside it")
    data, edits = callers.named(call.site, lists[0].node, lists[0].name)
    arange, imports = spelling.spell(call.site, "torch.arange")
    passed = f"{indices}=" * (not is_next) + f"{arange}(len({data}))" + "[None]" * (given.dim == 1)
    edits += rewrite.replace(target.source, lists[0].node, data) if edits else []
    edits += imports + rewrite.add_argument(target.source, call.node, passed)
    steps = [
        (target.file, edits),
        signatures.add_parameter(forward, f"{indices}=None"),
        signatures.start_with(forward, *picks, if_given=indices),
    ]
    note = "Pass the samples' indices too. Those are split, and each replica picks its own entries."
    return target.fix("unsafe", f"{note} The data must have one entry for each sample.", steps)


def stack(target: Target, given: Input) -> Fix:
    own = parameter_uses(given.path, given.name)
    note = "Stack the samples before the call."
    if len(own) == 1 and own[0].call and samples.stacked_into_a_batch(own[0]):
        steps = [(own[0].file, rewrite.replace(own[0].file.source, own[0].call, given.name))]
        steps += ((c.file, _stacked(c, node)) for c, node in callers.every_passing(given))
        return target.fix("unsafe", f"{note} {callers.UNSEEN}", steps)
    members = [m for value in given.given if type(value) is Items for m in value.members]
    if len(members) != 1 or not all(map(_has_a_fixed_shape, forced_leaves(members[0]))):
        raise NoFixError("nothing shows that the samples are tensors of one shape")
    if type(members[0]) is not Tensor or not all(map(_suits_a_tensor, given.uses)):
        raise NoFixError("forward needs a list")
    callers.require_a_value(given)
    edits = _stacked(given.call.site, given.node)
    return Fix("unsafe", f"{note} They must all have one shape.", tuple(edits))


def _stacked(call: Site, node: ast.expr) -> list[Edit]:
    function, imports = spelling.spell(call, "torch.stack")
    return imports + rewrite.pass_to(call.file.source, node, function)


def _has_a_fixed_shape(sample: object) -> bool:
    made = sample.made.node if type(sample) is Tensor and sample.made and sample.rows else None
    if not isinstance(made, ast.Call) or syntax.last_name(made.func) not in _FACTORIES:
        return False
    return not any(map(syntax.identifiers, made.args))


def pack_inside(target: Target, given: Input) -> Fix:
    """Callers pass the padded tensor and the lengths, and forward packs its own share."""
    forward, name = given.path.entry, given.name
    callers.require_a_value(given)
    returned = (tensor for _, value in given.path.facts.returns for tensor in tensors_in(value))
    if any(tensor.subject is given.subject for tensor in returned):
        raise NoFixError("forward returns a PackedSequence too, which cannot be gathered")
    if any(use.field for use in given.uses):
        raise NoFixError("forward reads its packed rows, whose order depends on the split")
    inside = Site(forward.file, forward.node, forward)
    lengths = signatures.free_name(inside, "lengths", f"{name}_lengths")
    pack, imports = spelling.spell(inside, PACK)
    packing = f"{pack}({name}, {lengths}.cpu(), batch_first=True, enforce_sorted=False)"
    steps = [
        (forward.file, imports),
        signatures.replace_parameter(forward, name, [name, lengths]),
        signatures.start_with(forward, f"{name} = {packing}"),
    ]
    for call, node in callers.every_passing(given):
        if callers.keyword_of(call, node):
            raise NoFixError(f"{line_of(call)} passes it by keyword")
        steps.append((call.file, _left_padded(target, call, node) or _unpacked(call, node)))
    note = f"Pass it padded, with its lengths, and pack it in forward. {callers.UNSEEN}"
    return target.fix("unsafe", note, steps)


def _unpacked(call: Site, node: ast.expr) -> list[Edit]:
    unpack, imports = spelling.spell(call, UNPACK_SEQUENCE)
    return imports + rewrite.surround(call.file.source, node, f"*{unpack}(", ", batch_first=True)")


def _left_padded(target: Target, call: Site, node: ast.expr) -> list[Edit]:
    """Takes out a packing that is made for this call alone."""
    source, statement, made = call.file.source, binding(call, node), source_of(call, node)
    packings = (p for facts in target.scripts for p in facts.of(PACK) if p.site.node is made)
    packing = next(packings, None)
    if packing is None or packing.constant("batch_first") is not True:
        return []
    padded, lengths = packing.operand("input"), packing.operand("lengths")
    if not (padded and lengths and type(lengths[1]) is Tensor):
        return []
    edits = rewrite.replace(
        source, node, f"{source.segment(padded[0])}, {source.segment(lengths[0])}"
    )
    if made is node:
        return edits
    if not (isinstance(node, ast.Name) and isinstance(statement, ast.Assign)):
        return []
    is_just_before = statement.end_lineno == call.node.lineno - 1
    if is_just_before and len(variable_mentions(call, node.id)) == 2:
        return edits + rewrite.remove_statement(source, statement)
    return []
