"""What scripts do with the scalars that come back from a wrapper with one value for each GPU."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

from dpfix.analysis.domain.conditions import exclude_each_other
from dpfix.analysis.domain.events import Event, Happening, Operand
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    Gathered,
    Items,
    Loader,
    Module,
    Site,
    Wrapper,
    constant_of,
    tensors_in,
)
from dpfix.analysis.graph.terms import (
    COMBINING,
    DERIVED,
    EITHER,
    MAX_STEPS,
    MEMBERS,
    Term,
    TermScope,
)
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.tensors.steps import INDEX, OPERATORS, ROW
from dpfix.analysis.program import Program
from dpfix.analysis.queries.batches.layouts import argument_layouts, has_time_major_input
from dpfix.analysis.queries.batches.reductions import (
    KEEP_THE_VALUE,
    Reduction,
    loss_reduction,
    reduction_of,
)
from dpfix.analysis.queries.batches.single_numbers import BACKWARD, needs_for_a_number
from dpfix.analysis.queries.wrappers.wrapping import (
    batch_rows,
    called_paths,
    device_ids,
    split_dim,
    uses_one_gpu,
)

_BROADCASTING = COMBINING | {"compare", "python sum"}
_KEEP_THE_LENGTH = (KEEP_THE_VALUE | torch_api.ELEMENTWISE | {"scale", "isfinite", "squeeze"}) - {
    *("item", "python float", "python int")
}
_LINEAR = KEEP_THE_VALUE | {"add", "sub", "mul", "div", "python sum", "scale", EITHER, MEMBERS}
_REDUCE = ("torch.mean", "torch.sum", "torch.max", "torch.min", "builtins.sum")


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

    @property
    def is_always_a_tensor(self) -> bool:
        """Whether forward never gives None or a number here, as it may without labels."""
        term = self.share
        while term.function == EITHER and not getattr(term.value, "otherwise", ""):
            term = term.operands[0]
        return self.reduction.kind != "unknown" and not getattr(term.value, "otherwise", "")

    @cached_property
    def uneven_batch(self) -> int | None:
        """The size of a batch that is known not to divide evenly. An odd one suits few machines."""
        assert type(self.call.receiver) is Wrapper
        ids = (device_ids(self.call.receiver) or (None, None))[1]
        gpus = len(ids.members) if type(ids) is Items and ids.exact and ids.members else 2
        rows = batch_rows(self.call)
        sizes = [rows, *_last_batches(self.share.scope.facts, rows)] if rows else []
        uneven = next((size for size in sizes if size and size % -(-size // gpus)), None)
        return uneven if uneven and self.has_samples_first else None

    @property
    def has_samples_first(self) -> bool:
        """Whether dim 0 of the call's tensors is the batch, and is the one that is split."""
        program, wrapper = self.share.scope.program, self.call.receiver
        assert type(wrapper) is Wrapper
        layouts = (argument_layouts(program, path) for path in called_paths(program, wrapper))
        return split_dim(wrapper) == 0 and not any(map(has_time_major_input, layouts))


def _last_batches(facts: Facts, rows: int) -> Iterator[int]:
    for event in facts.of("torch.utils.data.DataLoader"):
        if type(event.result) is Loader and event.constant("batch_size") == rows:
            if event.constant("drop_last", False) is False:
                yield from (t.rows % rows for t in tensors_in(event["dataset"]) if t.rows)


@dataclass(frozen=True, slots=True)
class OutputEntry:
    """The expression by which an output first enters a computation."""

    output: Output
    site: Site


@dataclass(frozen=True, slots=True)
class PerGpuUse:
    site: Site
    operand: Site
    entries: list[OutputEntry]
    purpose: str
    """What needs one number here, or the reduction that is applied."""
    event: Event


@dataclass(eq=False)
class PerGpu:
    """One script's run."""

    scope: TermScope
    _outputs: dict[object, Output] = field(default_factory=dict)
    _entries: dict[tuple[Term, ast.AST], list[OutputEntry]] = field(default_factory=dict)

    @cached_property
    def reductions(self) -> list[PerGpuUse]:
        """Where the values of the GPUs are merged, or taken apart."""
        found = []
        for event in self.scope.facts.of(*_REDUCE, INDEX, ROW):
            for operand in event.arguments.all()[:1]:
                if type(operand[1]) is not Items:
                    found.append(self._use(event, operand, event.function))
        return [use for use in found if use.entries]

    @cached_property
    def as_numbers(self) -> list[PerGpuUse]:
        """Where one number is needed, and there are several."""
        uses = [self._use(*found) for found in needs_for_a_number(self.scope.facts)]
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

    def trains(self, reduction: PerGpuUse) -> bool:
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

    def is_weighted(self, reduction: PerGpuUse) -> bool:
        """Whether the GPUs' values are scaled first, as in `(loss * counts).sum()`."""
        queue = self.scope.term(reduction.event.result).operands[:1]
        for term in queue:
            if term.function in ("mul", "div"):
                if all(constant_of(factor.value) is ... for factor in term.operands):
                    return True
            if term.function in _LINEAR and len(queue) < MAX_STEPS:
                queue += term.operands
        return False

    def factors(self, reduction: PerGpuUse) -> Iterator[tuple[str, Term]]:
        """What the result is then multiplied or divided by, with `mul` or `div`."""
        result = self.scope.term(reduction.event.result)
        for event in self.scope.facts.of("operator.div", "operator.mul", "torch.div", "torch.mul"):
            terms = [self.scope.term(value) for _, value in event.arguments.all()]
            others = [term for term in terms if result not in term.history()]
            if len(others) < len(terms):
                yield from ((event.function, other) for other in others)

    def _is_for_one_gpu(self, use: PerGpuUse) -> bool:
        """Whether the other side of a test reduces the value, or wraps the model."""
        outputs = {entry.output for entry in use.entries}
        sites = [r.site for r in self.reductions if any(e.output in outputs for e in r.entries)]
        sites += (o.call.receiver.site for o in outputs if type(o.call.receiver) is Wrapper)
        return any(exclude_each_other(use.site.branch, site.branch) for site in sites)

    def _broadcasts(self) -> Iterator[PerGpuUse]:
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
                in_forward = [output.share, *output.share.operands]
                is_known = any(t.rank or getattr(t.value, "axis", None) for t in in_forward)
                if not output.is_scalar and (is_known or presumed):
                    return True
            elif step.function in _KEEP_THE_LENGTH | _BROADCASTING | {
                "matmul",
                "mm",
                "t",
                DERIVED,
                EITHER,
            }:
                queue += step.operands
        return False

    def _use(self, event: Event, operand: Operand, purpose: str) -> PerGpuUse:
        site = event.site.at(operand[0])
        entries = self._entering(self.scope.term(operand[1]), site, MAX_STEPS)
        return PerGpuUse(event.site, site, entries, purpose, event)

    def _output(self, term: Term) -> Output | None:
        gathered = term.gathered
        if gathered is None or type(wrapper := gathered.call.receiver) is not Wrapper:
            return None
        if uses_one_gpu(wrapper) or batch_rows(gathered.call) == 1:
            return None
        output = Output(gathered, self.scope.term(gathered.share))
        return self._outputs.setdefault((gathered.call, gathered.position), output)

    def _entering(self, term: Term, site: Site, steps: int) -> list[OutputEntry]:
        """The outputs that make the value at `site` as long as they are."""
        if (term, site.node) not in self._entries:
            self._entries[term, site.node] = []  # A list may hold its own sum.
            found = self._find_entries(term, site, steps - 1) if steps else []
            self._entries[term, site.node] = list(dict.fromkeys(found))
        return self._entries[term, site.node]

    def _find_entries(self, term: Term, site: Site, steps: int) -> list[OutputEntry]:
        if term.gathered:
            output = self._output(term)
            return [OutputEntry(output, site)] if output else []
        if term.function in (EITHER, MEMBERS):
            sides = {side: self._entering(side, site, steps) for side in term.operands}
            # `if n_gpu > 1: loss = loss.mean()` reduces it on the path that needs it.
            reduced = {
                self._output(earlier)
                for side, entries in sides.items()
                if len(sides) > 1 and not entries
                for earlier in side.history()
            }
            return [e for entries in sides.values() for e in entries if e.output not in reduced]
        if term.call is None or term.function not in _KEEP_THE_LENGTH | _BROADCASTING:
            return []
        if term.function == "python sum":
            is_of_several = type(term.operands[0].value) is Items
            return self._entering(term.operands[0], term.call.site, steps) if is_of_several else []
        inputs = term.inputs if term.function in _BROADCASTING else term.inputs[:1]
        at = term.call.site.at
        return [e for node, t in inputs if node for e in self._entering(t, at(node), steps)]


def per_gpu(program: Program, scripts: list[Facts]) -> list[PerGpu]:
    return [
        program.remember(
            ("per GPU", facts), partial(PerGpu, TermScope(program, facts, is_script=True))
        )
        for facts in scripts
        if facts.has(Happening.WRAPPED_CALL)
    ]
