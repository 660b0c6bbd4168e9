"""What scripts do with the scalars that come back from a wrapper with one value for each GPU."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from string import Formatter

from dpfix.analysis.domain.conditions import exclude_each_other
from dpfix.analysis.domain.events import Event, Happening, Operand
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    Gathered,
    Items,
    Lazy,
    Loader,
    Module,
    Plain,
    Site,
    Tensor,
    Wrapper,
    constant_of,
    leaves,
    tensors_in,
)
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.steps import COMPARISON, FORMAT, INDEX, OPERATORS, ROW
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.computation import DERIVED, EITHER, MAX_STEPS, MEMBERS, Scope, Term
from dpfix.analysis.queries.reductions import (
    KEEP_THE_VALUE,
    Reduction,
    loss_reduction,
    reduction_of,
)
from dpfix.analysis.queries.wrapping import batch_rows, device_ids, uses_one_gpu

BACKWARD = "torch.Tensor.backward"
_ARITHMETIC = {"add", "sub", "mul", "div", "other", "pow", "compare", "python sum"}
_KEEP_THE_LENGTH = (KEEP_THE_VALUE | torch_api.ELEMENTWISE | {"scale", "isfinite", "squeeze"}) - {
    *("item", "python float", "python int")
}
_LINEAR = KEEP_THE_VALUE | {"add", "sub", "mul", "div", "python sum", "scale", EITHER, MEMBERS}
_NEED_A_NUMBER = ("torch.Tensor.item", "builtins.float", "builtins.int", "builtins.round")
_REDUCE = ("torch.mean", "torch.sum", "torch.max", "torch.min", "builtins.sum")
_PERCENT_FIELD = re.compile(r"%[-+ #\d.]*([a-zA-Z%])")


@dataclass(eq=False)
class Output:
    """One result of one wrapped call."""

    gathered: Gathered
    share: Term

    @property
    def call(self) -> Event:
        return self.gathered.call

    @property
    def key(self) -> object:
        """The same for every run through the call."""
        return self.call.site.node, self.gathered.position

    @cached_property
    def reduction(self) -> Reduction:
        model = getattr(self.call.receiver, "inner", None)
        if type(model) is Module and model.layer.endswith("Loss") and model.built:
            return loss_reduction(model.built, self.share)
        return reduction_of(self.share)

    @property
    def is_scalar(self) -> bool:
        return self.share.rank == 0 or self.reduction.kind not in ("unknown", "constant")

    @cached_property
    def uneven_batch(self) -> int | None:
        """The size of a batch that is known not to divide evenly. An odd one suits few machines."""
        assert type(self.call.receiver) is Wrapper
        ids = (device_ids(self.call.receiver) or (None, None))[1]
        gpus = len(ids.members) if type(ids) is Items and ids.exact and ids.members else 2
        rows = batch_rows(self.call)
        sizes = [rows, *_last_batches(self.share.scope.facts, rows)] if rows else []
        return next((size for size in sizes if size and size % -(-size // gpus)), None)


def _last_batches(facts: Facts, rows: int) -> Iterator[int]:
    for event in facts.of("torch.utils.data.DataLoader"):
        if type(event.result) is Loader and event.constant("batch_size") == rows:
            if event.constant("drop_last", False) is False:
                yield from (t.rows % rows for t in tensors_in(event["dataset"]) if t.rows)


@dataclass(frozen=True, slots=True)
class Entry:
    """The expression by which an output first enters a computation."""

    output: Output
    site: Site


@dataclass(frozen=True, slots=True)
class Use:
    site: Site
    operand: Site
    entries: list[Entry]
    purpose: str
    """What needs one number here, or the reduction that is applied."""
    event: Event


@dataclass(eq=False)
class PerGpu:
    """One script's run."""

    scope: Scope
    _outputs: dict[object, Output] = field(default_factory=dict)
    _entries: dict[tuple[Term, ast.AST], list[Entry]] = field(default_factory=dict)

    @cached_property
    def reductions(self) -> list[Use]:
        """Where the values of the GPUs are merged, or taken apart."""
        found = []
        for event in self.scope.facts.of(*_REDUCE, INDEX, ROW):
            for operand in event.arguments.all()[:1]:
                if type(operand[1]) is not Items:
                    found.append(self._use(event, operand, event.function))
        return [use for use in found if use.entries]

    @cached_property
    def as_numbers(self) -> list[Use]:
        """Where one number is needed, and there are several."""
        uses = [self._use(*found) for found in _needs_for_a_number(self.scope.facts)]
        uses += self._broadcasts()
        # A result of unknown shape may be that of a single sample, unless it is a loss.
        losses = {e.output for use in uses if use.purpose == "`backward`" for e in use.entries}
        losses |= {e.output for use in self.reductions if self.trains(use) for e in use.entries}
        return [
            use
            for use in uses
            if any(e.output.is_scalar or e.output in losses for e in use.entries)
            and not self._is_for_one_gpu(use)
        ]

    def trains(self, reduction: Use) -> bool:
        return self.scope.term(reduction.event.result) in self._trained

    @cached_property
    def _trained(self) -> set[Term]:
        """The terms that are a part of a loss."""
        queue = [self.scope.term(event.receiver) for event in self.scope.facts.of(BACKWARD)]
        found = set(queue)
        for term in queue:
            fresh = set(term.operands) - found if term.function in _LINEAR else set()
            found |= fresh
            queue += fresh
        return found

    def is_weighted(self, reduction: Use) -> bool:
        """`(loss * counts).sum()`: the values were multiplied by some other tensor."""
        queue = self.scope.term(reduction.event.result).operands[:1]
        for term in queue:
            if term.function in ("mul", "div"):
                if not any(type(factor.value) in (Plain, Lazy) for factor in term.operands):
                    return True
                if term.call and any(
                    _may_count_gpus(node) for node, _ in term.call.arguments.all()
                ):
                    return True
            if term.function in _LINEAR and len(queue) < MAX_STEPS:
                queue += term.operands
        return False

    def is_rescaled(self, reduction: Use) -> bool:
        """`loss.sum() / len(gpus)` or `loss.mean() / count.mean()` may well be right."""
        result = self.scope.term(reduction.event.result)
        summed = reduction.purpose == "sum"
        for event in self.scope.facts.of("operator.div", "operator.mul", "torch.div", "torch.mul"):
            terms = [self.scope.term(value) for _, value in event.arguments.all()]
            others = [term for term in terms if result not in term.history()]
            if len(others) < len(terms) and (
                any(t.gathered for other in others for t in other.history())
                or (summed and event.function == "div")
                or any(map(_may_count_gpus, (node for node, _ in event.arguments.all())))
            ):
                return True
        return False

    def _is_for_one_gpu(self, use: Use) -> bool:
        """The other side of a test reduces it, or wraps the model."""
        outputs = {entry.output for entry in use.entries}
        sites = [r.site for r in self.reductions if any(e.output in outputs for e in r.entries)]
        sites += (o.call.receiver.site for o in outputs if type(o.call.receiver) is Wrapper)
        return any(exclude_each_other(use.site.branch, site.branch) for site in sites)

    def _broadcasts(self) -> Iterator[Use]:
        for event in self.scope.facts.of(*OPERATORS.values()):
            first, second = event.arguments.positional
            for operand, (_, other) in ((first, second), (second, first)):
                use = self._use(event, operand, "this broadcast")
                if use.entries and all(entry.output.is_scalar for entry in use.entries):
                    is_constant = all(e.output.reduction.kind == "constant" for e in use.entries)
                    if self._has_rows(self.scope.term(other), presumed=is_constant):
                        yield use

    def _has_rows(self, term: Term, *, presumed: bool) -> bool:
        """Whether a tensor is computed from an output for each sample, and is no scalar."""
        queue = [term]
        for step in queue:
            if len(queue) > MAX_STEPS or step.rank == 0:
                continue
            if output := self._output(step):
                shares = (t.value for t in output.share.history() if type(t.value) is Tensor)
                inner = list(zip(range(2), shares, strict=False))
                is_known = any(share.axis or share.rank for _, share in inner)
                if not output.is_scalar and (is_known or presumed):
                    return True
            elif step.function in _KEEP_THE_LENGTH | _ARITHMETIC | {
                "matmul",
                "mm",
                "t",
                DERIVED,
                EITHER,
            }:
                queue += step.operands
        return False

    def _use(self, event: Event, operand: Operand, purpose: str) -> Use:
        site = event.site.at(operand[0])
        entries = self._entering(self.scope.term(operand[1]), site, MAX_STEPS)
        return Use(event.site, site, entries, purpose, event)

    def _output(self, term: Term) -> Output | None:
        gathered = term.gathered
        if gathered is None or type(wrapper := gathered.call.receiver) is not Wrapper:
            return None
        if uses_one_gpu(wrapper) or batch_rows(gathered.call) == 1:
            return None
        output = Output(gathered, self.scope.term(gathered.share))
        return self._outputs.setdefault((gathered.call, gathered.position), output)

    def _entering(self, term: Term, site: Site, steps: int) -> list[Entry]:
        """The outputs that make the value at `site` as long as they are."""
        if (term, site.node) not in self._entries:
            found = self._find_entries(term, site, steps - 1) if steps else []
            self._entries[term, site.node] = list(dict.fromkeys(found))
        return self._entries[term, site.node]

    def _find_entries(self, term: Term, site: Site, steps: int) -> list[Entry]:
        if term.gathered:
            output = self._output(term)
            return [Entry(output, site)] if output else []
        if term.function in (EITHER, MEMBERS):
            sides = {side: self._entering(side, site, steps) for side in term.operands}
            # `if n_gpu > 1: loss = loss.mean()` reduces it on the path that needs it.
            reduced = {
                self._output(earlier)
                for side, entries in sides.items()
                if term.function == EITHER and len(sides) > 1 and not entries
                for earlier in side.history()
            }
            return [e for entries in sides.values() for e in entries if e.output not in reduced]
        if term.call is None or term.function not in _KEEP_THE_LENGTH | _ARITHMETIC:
            return []
        if term.function == "python sum":
            is_of_several = type(term.operands[0].value) is Items
            return self._entering(term.operands[0], term.call.site, steps) if is_of_several else []
        inputs = term.inputs if term.function in _ARITHMETIC else term.inputs[:1]
        at = term.call.site.at
        return [e for node, t in inputs if node for e in self._entering(t, at(node), steps)]


def per_gpu(program: Program, scripts: list[Facts]) -> list[PerGpu]:
    return [
        program.remember(("per GPU", facts), lambda: PerGpu(Scope(program, facts, is_script=True)))  # noqa: B023
        for facts in scripts
        if facts.has(Happening.WRAPPED_CALL)
    ]


def _may_count_gpus(node: ast.expr) -> bool:
    names = syntax.identifiers(node)
    return "len" in names or any(map(looks_like_gpu_count, names))


def looks_like_gpu_count(name: str) -> bool:
    return any(word in name.lower() for word in ("gpu", "device", "world"))


def _needs_for_a_number(facts: Facts) -> Iterator[tuple[Event, Operand, str]]:
    for event in facts.of(BACKWARD):
        if isinstance(event.node.func, ast.Attribute) and _has_no_gradient(event.node, 0):
            yield event, (event.node.func.value, event.receiver), "`backward`"
    for event in facts.of("torch.autograd.backward"):
        if event.arguments.positional and _has_no_gradient(event.node, 1):
            yield event, event.arguments.positional[0], "`backward`"
    on_numbers = [name for name in facts.events if name.startswith("math.")]
    for event in facts.of(*_NEED_A_NUMBER, *on_numbers):
        if type(event.receiver) is Tensor and isinstance(event.node.func, ast.Attribute):
            yield event, (event.node.func.value, event.receiver), "`item`"
        elif event.arguments.positional:
            yield event, event.arguments.positional[0], f"`{event.function}`"
    for event in facts.of(COMPARISON, "torch.isnan", "torch.isinf", "torch.isfinite"):
        if event.site.node in facts.tests:
            yield from ((event, operand, "this test") for operand in event.arguments.positional)
    for event in facts.of(FORMAT):
        yield from ((event, operand, "this format") for operand in _numeric_fields(event))


def _has_no_gradient(call: ast.Call, position: int) -> bool:
    keywords = {keyword.arg for keyword in call.keywords}
    return len(call.args) <= position and keywords.isdisjoint(("gradient", "grad_tensors", None))


def _numeric_fields(event: Event) -> Iterator[Operand]:
    """The fields of a format that a tensor with several values does not suit."""
    node, template = event.site.node, constant_of(event.result)
    values = event.receiver.members if type(event.receiver) is Items else []
    if not (
        isinstance(template, str)
        and any(isinstance(v, Tensor | Gathered) for v in leaves(event.receiver))
    ):
        return
    nodes: list[ast.expr] = []
    numeric: list[bool] = []
    if isinstance(node, ast.JoinedStr):
        fields = [part for part in node.values if isinstance(part, ast.FormattedValue)]
        nodes = [part.value for part in fields]
        numeric = [part.format_spec is not None and part.conversion == -1 for part in fields]
    elif isinstance(node, ast.Call):
        nodes = [*node.args, *(keyword.value for keyword in node.keywords)]
        names = [*map(str, range(len(node.args))), *(keyword.arg for keyword in node.keywords)]
        numeric = [name in _fields_with_a_spec(template) for name in names]
    elif isinstance(parent := syntax.parents_of(event.site.file.source, node)[-1], ast.BinOp):
        nodes, values = (
            getattr(parent.right, "elts", [parent.right]),
            getattr(values[0], "members", values),
        )
        numeric = [kind not in "sra" for kind in _PERCENT_FIELD.findall(template) if kind != "%"]
    if len(nodes) == len(values) == len(numeric):
        yield from ((n, v) for n, v, wanted in zip(nodes, values, numeric, strict=True) if wanted)


def _fields_with_a_spec(template: str) -> set[str]:
    try:
        fields = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
    except ValueError:
        return set()
    numbered = enumerate(fields)
    return {name or str(n) for n, (name, spec, conversion) in numbered if spec and not conversion}
