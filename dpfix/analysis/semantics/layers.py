"""Constructing and calling modules."""

import ast
from dataclasses import replace

from dpfix.analysis import naming, syntax, torch_api
from dpfix.analysis.evidence import Subject
from dpfix.analysis.facts import Operand, Recurrence
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.joins import join_all
from dpfix.analysis.scopes import Class
from dpfix.analysis.semantics import containers
from dpfix.analysis.semantics.functions import bind
from dpfix.analysis.semantics.mixing import combine, new_origin, opaque, prove
from dpfix.analysis.semantics.replication import call_forward
from dpfix.analysis.values import (
    UNKNOWN,
    Items,
    Lazy,
    Module,
    Place,
    Tensor,
    Value,
    force,
    leaves,
    options,
    tensors_in,
)


def construct_layer(frame: Frame, name: str, arguments: Arguments) -> Module:
    """`nn.<name>(...)`."""
    module = Module(
        frame.site(arguments.node), layer=name, arguments=arguments.all(), made_by=frame.run
    )
    configure(frame, module, name, arguments)
    return _made(frame, module, arguments)


def configure(frame: Frame, module: Module, name: str, arguments: Arguments) -> None:
    """The effect of a torch layer's constructor, which a subclass may call too."""
    call = arguments.node
    module.weight = torch_api.WEIGHTS.get(name)
    if name in torch_api.AFFINE_NORMS:
        switch = syntax.keyword(call, "affine") or syntax.keyword(call, "elementwise_affine")
        plain = len(call.args) <= torch_api.AFFINE_NORMS[name] + 1 and not arguments.open_ended
        module.weight = "weight" if plain and syntax.literal(switch, True) is True else None
    elif name in torch_api.MODULE_CONTAINERS:
        module.children = _members(frame, name, arguments)
        for member in module.children.members:
            register(frame, member, direct=False)
    elif name.startswith("InstanceNorm"):
        module.has_state = any(syntax.literal(k.value) is not False for k in call.keywords)
    elif not module.weight and not module.cls:
        weights = (arguments.value(0, "weight"), arguments.value(99, "pos_weight"))
        holds_tensor = name in torch_api.WEIGHTED_LOSSES and any(
            tensors_in(force(weight)) for weight in weights
        )
        module.has_state = holds_tensor or bool(torch_api.STATEFUL_LAYERS.match(name))


def _members(frame: Frame, name: str, arguments: Arguments) -> Items:
    first = arguments.value()
    is_mapping = type(first) is Items and first.kind == "dict"
    if name == "Sequential" and not is_mapping:
        members = [value for _, value in arguments.positional]
        members += [containers.element(frame, node, value) for node, value in arguments.spread]
        return Items("list", members, exact=not arguments.open_ended)
    if type(first) is Items:
        return Items("list", list(first.members), first.exact, list(first.keys))
    if arguments.positional:
        return Items("list", [containers.element(frame, arguments.node, first)])
    return Items("list", [])


def construct_module(frame: Frame, cls: Class, arguments: Arguments) -> Module:
    """An instance of one of the project's modules. All of them share one constructor run."""
    module = Module(frame.site(arguments.node), cls, arguments=arguments.all(), made_by=frame.run)
    initialiser = frame.run.program.lineage(cls).method("__init__")
    if initialiser and not frame.run.in_replica:
        bound = bind(frame, initialiser, arguments, module)
        frame.run.facts.calls.setdefault(initialiser, []).append(bound)
    return _made(frame, module, arguments)


def construct_foreign(frame: Frame, arguments: Arguments, *, certain: bool) -> Module:
    site = frame.site(arguments.node)
    return Module(site, certain=certain, arguments=arguments.all(), made_by=frame.run)


def _made(frame: Frame, module: Module, arguments: Arguments) -> Module:
    if (
        frame.run.in_replica
        and not module.layer.endswith("Loss")
        and _has_new_weights(frame, module)
    ):
        frame.run.facts.layers_made.append(module)
        for member in leaves(module.children or UNKNOWN):
            # From now on it is moved with its container.
            if type(member) is Module and member.made_by is frame.run:
                member.origin = None
        if "device" not in arguments.named:
            module.origin = new_origin(frame, "layer", arguments.node)
    return module


def _has_new_weights(frame: Frame, module: Module) -> bool:
    """A Sequential may only group layers that exist already."""
    if module.children is None:
        return frame.run.program.has_state(module)
    return any(member in frame.run.facts.layers_made for member in leaves(module.children))


def register(frame: Frame, value: Value, *, direct: bool) -> None:
    if not frame.run.in_replica:
        frame.run.facts.registered.append((value, direct))
        for option in options(value):
            if type(option) is Module and option.made_by is frame.run:
                option.registered = True


def call_module(frame: Frame, module: Module, arguments: Arguments) -> Value:
    run = frame.run
    if not run.in_replica:
        run.facts.bare_calls.append((frame.site(arguments.node), module))
        if module.cls and not run.is_script:
            return UNKNOWN
    elif module.origin:
        return _call_fresh_layer(frame, module, arguments)
    if module.cls:
        if forward := run.program.entry(module.cls):
            return call_forward(frame, module, forward, arguments)
        module = run.program.blueprint(module.cls).module
    if not run.in_replica:
        return _call_in_setup(frame, module, arguments)
    if module.layer == "Sequential":
        return _call_sequence(frame, module, arguments)
    if module.layer and module.layer != "Module":
        return _call_layer(frame, module, arguments)
    return call_unknown_module(frame, arguments, weights=module.certain)


def _call_in_setup(frame: Frame, module: Module, arguments: Arguments) -> Value:
    if module.layer.endswith("Loss"):
        result = combine(frame, arguments.node, arguments.all()) or Tensor(Place.UNKNOWN)
        return replace(result, rank=_loss_rank(module))
    return (
        Tensor(Place.UNKNOWN)
        if module.weight and module.layer not in torch_api.TUPLE_LAYERS
        else UNKNOWN
    )


def _loss_rank(module: Module) -> int | None:
    call = module.site.node if module.site else None
    keywords = {keyword.arg for keyword in call.keywords} if isinstance(call, ast.Call) else {None}
    if isinstance(call, ast.Call) and keywords.isdisjoint({None, "reduce"}):
        reduction = syntax.literal(syntax.keyword(call, "reduction"), "mean")
        return 0 if reduction in ("mean", "sum", "batchmean") else None
    return None


def _call_fresh_layer(frame: Frame, module: Module, arguments: Arguments) -> Value:
    """A layer that forward has just built is on the CPU, like any new tensor."""
    assert module.origin
    weights = Tensor(Place.CPU, origins=(module.origin,))
    operands = [(arguments.node.func, weights), *arguments.all()]
    if module.weight and module.layer not in torch_api.RECURRENT:
        for tensor in tensors_in(arguments.value()):
            prove(frame, tensor)
    result = combine(frame, arguments.node, operands) or weights
    return replace(
        result,
        subject=None if module.weight and module.layer not in torch_api.TUPLE_LAYERS else Subject(),
    )


def _call_sequence(frame: Frame, module: Module, arguments: Arguments) -> Value:
    if not arguments.positional or not module.children or not module.children.members:
        return call_unknown_module(frame, arguments, weights=True)
    node, value = arguments.positional[0]
    members = module.children.members
    if (
        type(value) is Tensor
        and value.place is Place.MODEL
        and not (value.subject or value.origins)
    ):
        # Torch's own layers cannot change anything that is known about this value.
        if all(
            type(m) is Module and m.layer and m.layer not in torch_api.TUPLE_LAYERS for m in members
        ):
            frame.run.weight_uses += 1
            combine(frame, arguments.node, [(node, value)], weights=True)
            keeps = all(
                torch_api.KEEPS_LEADING_DIMS.search(getattr(m, "layer", "")) for m in members
            )
            return Tensor(Place.MODEL, leading=value.leading if keeps else None)
    for member in members:
        step = Arguments(arguments.node, [(node, value)], {})
        value = join_all(
            call_module(frame, option, step)
            if type(option) is Module
            else call_unknown_module(frame, step, weights=True)
            for option in options(force(member))[:4]
        )
    return value


def _call_layer(frame: Frame, module: Module, arguments: Arguments) -> Value:
    name, call = module.layer, arguments.node
    operands = arguments.all()
    is_loss = name.endswith("Loss")
    if name == "Identity":
        return arguments.value()
    if name == "CTCLoss":
        operands = operands[:1]
    required = operands[: 2 if is_loss else 3 if name == "MultiheadAttention" else 1]
    for _, value in required:
        # A recurrent layer also takes a PackedSequence.
        if type(value) is Tensor and value.subject:
            if name not in torch_api.RECURRENT or value.subject.array_like:
                prove(frame, value)
    fresh = module.made_by is frame.run
    if is_loss and fresh:
        operands = [*operands, *module.arguments]
    result = combine(
        frame,
        call,
        operands,
        required=[node for node, _ in required],
        weights=module.has_state and not (is_loss and fresh),
    )
    if result is None:
        return Tensor(Place.UNKNOWN)
    first = arguments.value(0, "input")
    result.subject = None
    if type(first) is Tensor and torch_api.KEEPS_LEADING_DIMS.search(name):
        result.leading = first.leading
    if is_loss:
        result.rank = _loss_rank(module)
    if torch_api.ATTENTION.match(name):
        _attend(frame, module, arguments, first)
    if name in torch_api.RECURRENT:
        return _recur(frame, module, arguments, first)
    return (
        Items("tuple", [result, result], exact=True) if name in torch_api.TUPLE_LAYERS else result
    )


def _batch_first(module: Module) -> object:
    """True, False, or `...` where the constructor's call does not show it."""
    if module.layer in ("TransformerEncoder", "TransformerDecoder"):
        inner = module.arguments[0][1] if module.arguments else None
        return _batch_first(inner) if type(inner) is Module and inner.layer else ...
    made = module.site.node if module.site else None
    if not isinstance(made, ast.Call) or not all(keyword.arg for keyword in made.keywords):
        return ...
    position = 4 if module.layer in torch_api.RECURRENT else 99
    return syntax.literal(
        syntax.argument(made, position, "batch_first"), False if len(made.args) < 7 else ...
    )


def _attend(frame: Frame, module: Module, arguments: Arguments, sequence: Value) -> None:
    facts = frame.run.facts
    facts.recurrences.append(
        Recurrence(frame.site(arguments.node), _batch_first(module), sequence, None)
    )
    masks = [arguments.named.get(name) for name in ("mask", "src_mask", "tgt_mask", "attn_mask")]
    if module.layer.startswith("TransformerEncoder"):
        masks.append(arguments.get(1, ""))
    facts.unbatched += [mask[1] for mask in masks if mask]


def _recur(frame: Frame, module: Module, arguments: Arguments, sequence: Value) -> Value:
    batch_first = _batch_first(module)
    state = arguments.get(1, "hx")
    frame.run.facts.recurrences.append(
        Recurrence(frame.site(arguments.node), batch_first, sequence, state[1] if state else None)
    )
    output = Tensor(Place.MODEL)
    if type(sequence) is Tensor:
        output.tag = "packed" if sequence.tag == "packed" else ""
        output.subject, output.leading = sequence.subject, sequence.leading
    hidden = Tensor(Place.MODEL, tag="hidden")
    last = Items("tuple", [hidden, hidden], exact=True) if module.layer == "LSTM" else hidden
    return Items("tuple", [output, last], exact=True)


def call_unknown_module(frame: Frame, arguments: Arguments, *, weights: bool) -> Value:
    """A module that cannot be read computes on one device, whatever else it does."""
    operands: list[Operand] = [
        (node, value)
        for node, value in arguments.all()
        if not naming.LENGTHS.search(syntax.last_name(node))
        and not any(
            keyword.value is node and naming.LENGTHS.search(keyword.arg or "")
            for keyword in arguments.node.keywords
        )
        and (type(value) is not Lazy or tensors_in(force(value)))
    ]
    result = combine(frame, arguments.node, operands, weights=weights)
    if result is None or result.origins:
        return opaque(frame, [*arguments.all(), *arguments.spread])
    subject = Subject()
    return Tensor(result.place, subject, (*result.roots, subject))
