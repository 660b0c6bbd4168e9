"""Gives each replica its own share of an argument that has one entry for each sample."""

import ast

from dpfix.analysis.domain.values import Items, Plain, Site, Tensor, forced_leaves, tensors_in
from dpfix.analysis.graph.aliases import reads_of
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.rnn import PACK, UNPACK_SEQUENCE
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches import samples
from dpfix.analysis.queries.batches.argument_sources import source_of, variable_mentions
from dpfix.analysis.queries.batches.argument_uses import Use, parameter_uses
from dpfix.analysis.queries.batches.inputs import Fault, Input, inputs_of, is_python_data
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite, signatures, spelling
from dpfix.transforms.edits.attempts import NoFixError, line_of
from dpfix.transforms.splitting import callers
from dpfix.transforms.target import Target

_TAKE_A_TENSOR = ("len", "max", "min", "as_tensor", "pack_padded_sequence")
_FACTORIES = torch_api.FACTORIES | torch_api.RANDOM_FACTORIES


def split_data(target: Target, given: Input) -> Fix:
    """Pass lengths and sizes as a tensor, and have forward pick any other data by index."""
    if not given.is_per_sample:
        raise NoFixError("nothing shows that it has one entry for each sample")
    if samples.picked_by(given.uses):
        raise NoFixError("forward can pick its entries, but this call passes no indices")
    if _becomes_a_tensor(given):
        note = "Pass it as a tensor. Forward then gets its entries as tensors on the GPU."
        return Fix("unsafe", note, tuple(_as_tensor(given)))
    return _by_index(target, given)


def _becomes_a_tensor(given: Input) -> bool:
    """Return whether it is lengths or an array, and a tensor would serve all of its uses."""
    is_lengths = any(map(samples.is_packing_lengths, given.uses))
    kinds = {value.kind if type(value) is Plain else "" for value in given.given}
    is_array = given.fault is Fault.PYTHON_DATA and kinds == {"array"}
    suits = all(_suits_a_tensor(use) or _only_gives_sizes(use) for use in given.uses)
    return given.dim == 0 and (is_lengths or is_array) and suits


def _only_gives_sizes(use: Use) -> bool:
    """Return whether `lengths[i]`, or `n` in `for row, n in zip(rows, lengths)`, is only a size."""
    if use.index is not None:
        entry = use.mention.outward()
        return not entry.is_store and _is_a_size(entry)
    is_paired = use.passed_to in ("zip", "enumerate") and use.mention.parent is use.call
    looped = use.mention.outward() if is_paired else use.mention
    loop = looped.parent
    if not isinstance(loop, ast.For | ast.comprehension) or loop.iter is not looped.node:
        return False
    variable = loop.target
    if use.call and is_paired:
        position = use.call.args.index(use.mention.node) + (use.passed_to == "enumerate")
        parts = syntax.unpacked_parts(variable)
        variable = parts[position] if position < len(parts) else variable
    names = syntax.identifiers(variable)
    reads = (read for name in names for read in reads_of(use.file, looped.function, name))
    return all(map(_is_a_size, reads))


def _is_a_size(entry: syntax.Mention) -> bool:
    """Return whether a number is a size or a position, for which a tensor with no dims serves."""
    while isinstance(entry.parent, ast.BinOp):
        entry = entry.outward()
    if isinstance(entry.parent, ast.Tuple):
        return isinstance(entry.parents[-2], ast.Subscript)
    is_converted = syntax.last_name(getattr(entry.parent, "func", None)) in ("range", "int")
    return is_converted or isinstance(entry.parent, ast.Slice)


def _as_tensor(given: Input) -> list[Edit]:
    """Take out a `.numpy()` that is only there for this call, or else convert the argument."""
    source, made = given.site.file.source, given.node
    if isinstance(made, ast.Name) and len(variable_mentions(given.site, made.id)) == 2:
        made = source_of(given.site, made)
    if isinstance(made, ast.IfExp) and syntax.literal(made.orelse) is None:
        made = made.body
    if isinstance(made, ast.Call) and isinstance(made.func, ast.Attribute):
        tensor = made.func.value
        if made.func.attr == "numpy" and source.text[source.span(tensor)[1]] == ".":
            return rewrite.remove_suffix(source, tensor, made)
    callers.require_a_value(given)
    return _passed_to(given.site, given.node, "torch.as_tensor")


def _suits_a_tensor(use: Use) -> bool:
    return signatures.is_none_test(use.mention) or use.passed_to in _TAKE_A_TENSOR


def _suits_stacked_samples(use: Use) -> bool:
    if use.index is not None:
        return not use.outward().mention.is_store
    is_looped_over = isinstance(use.mention.parent, ast.For | ast.comprehension)
    return is_looped_over or use.passed_to in ("zip", "enumerate") or _suits_a_tensor(use)


def _by_index(target: Target, given: Input) -> Fix:
    """Pass one tensor of indices for all the call's lists, which therefore share this fix."""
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
    data, edits = callers.named(call.site, lists[0].node, lists[0].name, "inputs")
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
    """Stack a list of samples before the call, if forward does so itself or they have one shape."""
    own = parameter_uses(given.path, given.name)
    note = "Stack the samples before the call."
    if len(own) == 1 and own[0].call and samples.stacked_into_a_batch(own[0]):
        steps = [(own[0].file, rewrite.replace(own[0].file.source, own[0].call, given.name))]
        steps += (
            (c.file, _passed_to(c, n, "torch.stack")) for c, n in callers.every_passing(given)
        )
        return target.fix("unsafe", f"{note} {callers.UNSEEN}", steps)
    members = [m for value in given.given if type(value) is Items for m in value.members]
    if len(members) != 1 or not all(map(_has_a_fixed_shape, forced_leaves(members[0]))):
        raise NoFixError("nothing shows that the samples are tensors of one shape")
    if type(members[0]) is not Tensor or not all(map(_suits_stacked_samples, given.uses)):
        raise NoFixError("forward needs a list")
    callers.require_a_value(given)
    edits = _passed_to(given.call.site, given.node, "torch.stack")
    return Fix("unsafe", f"{note} They must all have one shape.", tuple(edits))


def _passed_to(call: Site, node: ast.expr, dotted: str) -> list[Edit]:
    function, imports = spelling.spell(call, dotted)
    return imports + rewrite.pass_to(call.file.source, node, function)


def _has_a_fixed_shape(sample: object) -> bool:
    made = sample.made.node if type(sample) is Tensor and sample.made and sample.rows else None
    if not isinstance(made, ast.Call) or syntax.last_name(made.func) not in _FACTORIES:
        return False
    return not any(map(syntax.identifiers, made.args))


def pack_inside(target: Target, given: Input) -> Fix:
    """Have callers pass the padded tensor and the lengths, and forward pack its own share."""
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
        unpack, imports = spelling.spell(call, UNPACK_SEQUENCE)
        edits = rewrite.surround(call.file.source, node, f"*{unpack}(", ", batch_first=True)")
        steps.append((call.file, imports + edits))
    note = f"Pass it padded, with its lengths, and pack it in forward. {callers.UNSEEN}"
    return target.fix("unsafe", note, steps)
