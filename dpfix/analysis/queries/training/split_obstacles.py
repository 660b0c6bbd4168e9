"""What speaks against splitting a training call, apart from the faults that rules report."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.values import UNKNOWN, Loader, Module, Plain, Site, options, tensors_in
from dpfix.analysis.graph.calls import arguments_in, named_arguments
from dpfix.analysis.graph.control import innermost_loop
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.tensors.devices import defaults_to_gpu
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.devices.placement import may_place_itself, spans_devices
from dpfix.analysis.queries.training.batch_origins import argument_history
from dpfix.analysis.queries.training.trained_models import TrainedModel, TrainingCall
from dpfix.analysis.queries.wrappers.wrapping import contents

_SPLIT_CLEANLY = ("torchvision.models.", "timm.")
_GRAPH_LIBRARIES = ("torch_geometric.", "dgl.", "torch_scatter.")
_HOOKS = [
    f"register_{kind}_hook" for kind in ("forward", "forward_pre", "backward", "full_backward")
]
_SEQUENCE_LAYERS = frozenset(
    [
        *torch_api.RECURRENT,
        *("MultiheadAttention", "Transformer", "TransformerEncoder", "TransformerDecoder"),
    ]
)


@dataclass(frozen=True, slots=True)
class SplitObstacle:
    site: Site
    reason: str
    advice: str = ""
    """What to do by hand. Without it, this is only a doubt, and a wrap may well be right."""


def split_obstacles(program: Program, trained: TrainedModel) -> list[SplitObstacle]:
    def find() -> list[SplitObstacle]:
        return [
            obstacle
            for call in trained.calls
            for obstacle in (*_in_model(program, call), *_in_arguments(program, call))
        ]

    return program.remember(("obstacles", trained), find)


def _in_model(program: Program, call: TrainingCall) -> Iterator[SplitObstacle]:
    model, site = call.model, call.site
    parts = [part for part in contents(program, model) if type(part) is Module]
    for part in parts:
        if _library_name(part).startswith(_GRAPH_LIBRARIES):
            yield SplitObstacle(
                site,
                "it works on a graph, whose edges a split would cut",
                "Use the graph library's own way to train on several GPUs.",
            )
    classes = {cls for part in parts if part.cls for cls in program.lineage(part.cls).classes}
    for cls in sorted(classes, key=lambda cls: (cls.file.path, cls.node.lineno)):
        for split in cls.calls("data_parallel", "parallel_apply")[:1]:
            yield SplitObstacle(
                site,
                f"`{cls.name}` has its own way to split a batch, on line {split.lineno}",
                "Turn that on, or remove it and run dpfix again. Do not use both.",
            )
    path = program.forward(model.cls) if model.cls else None
    if path and spans_devices(program, path):
        yield SplitObstacle(
            site, "its layers are on several devices", "Put the model on one GPU first."
        )
    if _stays_on_the_cpu(program, call):
        yield SplitObstacle(
            site,
            "it is never moved to a GPU",
            "Move the model and its batches to a GPU, and run dpfix again.",
        )
    yield from (SplitObstacle(site, doubt) for doubt in _doubts(call, parts, path is not None))


def _doubts(call: TrainingCall, parts: list[Module], has_forward: bool) -> Iterator[str]:
    model, facts = call.model, call.run.facts
    if not (has_forward or model.layer or _library_name(model).startswith(_SPLIT_CLEANLY)):
        yield "dpfix cannot read its forward"
    if any(".detection." in _library_name(part) for part in parts):
        yield "a detection model takes a list of images, which is not split by sample"
    if any(part.layer.startswith("Lazy") for part in parts):
        yield "a lazy layer cannot be copied to other GPUs before its first call"
    if any(model in options(event.arguments.first) for event in facts.of("torch.compile")):
        yield "a copy of a compiled model still runs the original"
    if any(_may_be_on(call, hook, parts) for hook in call.run.calls_named(*_HOOKS)):
        yield "a hook runs once on each GPU, and sees only that GPU's rows"
    kinds = {part.layer for part in parts}
    if "BatchNorm1d" in kinds and "Conv1d" not in kinds and not _drops_the_last_batch(call):
        yield (
            "BatchNorm1d fails if a short last batch leaves a GPU with one row, "
            "which `drop_last=True` prevents"
        )
    layers = (part.built for part in parts if part.layer in _SEQUENCE_LAYERS)
    if not model.cls and any(
        not built or built.constant("batch_first") is not True for built in layers
    ):
        yield "a sequence layer may not have its batch in dim 0"
    elif not model.cls and model.layer in torch_api.RECURRENT:
        yield "a recurrent layer returns its state with the batch in dim 1"


def _may_be_on(call: TrainingCall, hook: Site, parts: list[Module]) -> bool:
    """Whether a hook may be on these layers, and not on another model's."""
    receiver = getattr(getattr(hook.node, "func", None), "value", None)
    owners = options(call.run.value_at(hook, receiver) if receiver else UNKNOWN)
    return any(type(o) is not Module or o in parts or o.within in parts for o in owners)


def _drops_the_last_batch(call: TrainingCall) -> bool:
    """Whether the call's loader has `drop_last`. For noise, any loader of the run counts."""
    given = (argument_history(call.run, call.site, node) for node in arguments_in(call.event.node))
    own = [loader.built for history in given for loader in history.loaders]
    loaders = own or call.run.facts.of("torch.utils.data.DataLoader")
    return any(loader.constant("drop_last") is True for loader in loaders)


def _library_name(module: Module) -> str:
    """Return a name such as `torchvision.models.resnet18` for what that has built."""
    site = module.site
    if module.cls or module.layer or not (site and isinstance(site.node, ast.Call)):
        return ""
    return site.file.dotted(site.node.func)


def _stays_on_the_cpu(program: Program, call: TrainingCall) -> bool:
    model = call.model
    if model.made_by is not call.run or model.escaped or model.registered:
        return False
    if model.placed:
        return False
    return not (defaults_to_gpu(program, call.site.file) or may_place_itself(program, model))


def _in_arguments(program: Program, call: TrainingCall) -> Iterator[SplitObstacle]:
    site, source = call.site, call.site.file.source
    histories = {n: argument_history(call.run, site, n) for n in arguments_in(call.event.node)}
    for node, history in histories.items():
        if site.node in history.calls:
            yield SplitObstacle(
                site,
                f"`{syntax.one_line(source, node)}` carries state from one call to the next",
                "If each row is a sequence of its own, wrap the model by hand and run dpfix "
                "again, to split the state as well. If the rows are steps of one sequence, "
                "there is no batch to split.",
            )
    loaders = [loader for history in histories.values() for loader in history.loaders]
    if not any(history.varies for history in histories.values()):
        yield SplitObstacle(
            site,
            "every step gets the same input, so there is no batch to split",
            "Its rows may depend on each other, as a graph's nodes do. Train on mini-batches, "
            "and run dpfix again.",
        )
    elif loaders and all(map(_gives_one_sample, loaders)):
        yield SplitObstacle(
            site,
            "its loader gives one sample at a time, so there is no batch to split",
            "Raise `batch_size`, and run dpfix again.",
        )
    elif not (loaders or any(history.has_rows for history in histories.values())):
        yield SplitObstacle(site, "nothing shows that dim 0 of its input is a batch")
    for node, history in histories.items():
        if history.loaders and any(map(_moves_dim_0, history.calls)):
            shown = syntax.one_line(source, node)
            yield SplitObstacle(site, f"`{shown}` is transposed, so dim 0 may not be its batch")
    for node in _tensor_arguments(program, call):
        if node in histories and not histories[node].varies and _is_made_once(call, node):
            shown = syntax.one_line(source, node)
            yield SplitObstacle(site, f"`{shown}` is the same in every step, but would be split")


def _moves_dim_0(call: ast.AST) -> bool:
    if not isinstance(call, ast.Call):
        return False
    listed = [dim for node in call.args for dim in getattr(node, "elts", [node])]
    name = syntax.last_name(call.func)
    dims = [dim for dim in map(syntax.literal, listed) if dim is not ...]
    if name == "permute":
        return dims[:1] != [0]
    return name == "t" or (name in ("transpose", "swapaxes", "movedim") and 0 in dims)


def _gives_one_sample(loader: Loader) -> bool:
    built = loader.built
    return not built.operand("batch_sampler") and built.constant("batch_size", 1) == 1


def _is_made_once(call: TrainingCall, node: ast.expr) -> bool:
    """Whether an argument is made without regard to the batch, unlike `zeros(len(x), 4)`."""
    made = argument_history(call.run, call.site, node).calls
    loop = innermost_loop(call.site)
    sized = (c for c in made if isinstance(c, ast.Call) and loop and c in syntax.calls_in(loop))
    return not any(
        syntax.size_query(n)[0] for c in sized for n in ast.walk(c) if isinstance(n, ast.expr)
    )


def _tensor_arguments(program: Program, call: TrainingCall) -> Iterator[ast.expr]:
    yield from (node for node, value in call.event.arguments.all() if tensors_in(value))
    path = program.forward(call.model.cls) if call.model.cls else None
    for name, node, value in named_arguments(call.event, path.entry) if path else ():
        subject = path.facts.arguments.get(name) if path else None
        if subject and subject.on_device and type(value) is not Plain:
            yield node
