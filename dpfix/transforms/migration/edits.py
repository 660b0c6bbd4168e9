"""The edits that share a program's batches among ranks. Nearly all wrap one expression."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from dpfix.analysis import File, Site, TrainingProgram, syntax
from dpfix.source.edits import Edit, join_touching
from dpfix.transforms.fixes import rewrite

_AROUND_THE_CALLEE = {
    "write": "on_main",
    "read": "from_main",
    "log file": "log_file",
    "tracker": "tracker",
    "download": "main_first",
}
_FOR_SPANS = {
    "sum": ("whole",),
    "sum if scalar": ("whole", ", if_scalar=True"),
    "mean": ("whole_mean",),
    "counted loss": ("counted",),
    "partners": ("partners",),
    "gathered": ("gathered",),
}


class Editor:
    def __init__(self, training: TrainingProgram, helper: str) -> None:
        self._training = training
        self._helper = helper
        self._wraps: dict[ast.AST, tuple[Site, str, str]] = {}
        self._others: dict[File, list[Edit]] = defaultdict(list)
        self.stuck: list[Site] = []
        """What needs an edit, and stands where none can be made."""

    def edits(self) -> dict[File, list[Edit]]:
        self._share_batches()
        self._guard_files()
        self._choose_gpus()
        for site, is_of_the_share in self._training.tests:
            self._wrap(site, "anywhere" if is_of_the_share else "agree")
        for site in self._training.metrics:
            self._wrap(site, "agree")
        files = dict.fromkeys([*(site.file for site, _, _ in self._wraps.values()), *self._others])
        return {file: join_touching(self._in_order(file)) for file in files}

    def _share_batches(self) -> None:
        training = self._training
        for loss, is_sum in training.losses:
            self._wrap(loss, "synced", ", summed=True" * is_sum)
        for batches in training.batches:
            test = batches.only_if
            when = f", {batches.loop.file.source.segment(test)}" if test else ""
            for site in batches.iterables:
                self._wrap(site, "shard", when * (site.function is batches.loop.function))
            for site in batches.expressions:
                self._wrap(site, "share")
        for span in training.spans:
            self._wrap(span.site, *_FOR_SPANS[span.kind])
        for site in training.batch_sizes:
            # Evaluation calls a layer too, with whole batches.
            self._wrap(site, "own_rows" if training.code.is_in_a_layer(site) else "per_rank")
        for reading in training.readings:
            self._wrap(reading.site, "total" if reading.is_sum else "mean")

    def _guard_files(self) -> None:
        for site, call, use in self._training.files:
            if self._is_helpers(call):
                continue
            if use not in _AROUND_THE_CALLEE:
                self._replace(site.at(call.func), use)
            else:
                self._wrap(site.at(call.func), _AROUND_THE_CALLEE[use])

    def _choose_gpus(self) -> None:
        code = self._training.code
        for site in self._training.gpus:
            self._wrap(site, "own_gpu")
        for site, call in code.calls("device_count"):
            if site.file.dotted(call.func) == "torch.cuda.device_count":
                self._replace(site.at(call.func), "device_count")
        for site, call in code.calls(*code.wrapper_names, "data_parallel"):
            position = 2 if syntax.last_name(call.func) == "data_parallel" else 1
            if given := syntax.argument(call, position, "device_ids"):
                self._wrap(site.at(given), "device_ids")
            elif call.args or call.keywords:
                argument = f"device_ids={self._helper}.device_ids()"
                self._others[site.file] += rewrite.add_argument(site.file.source, call, argument)
        for site in self._training.visibility:
            self._unless_active(site)

    def _unless_active(self, site: Site) -> None:
        source, statement = site.file.source, site.node
        assert isinstance(statement, ast.stmt)
        guard = f"if not {self._helper}.ACTIVE:"
        parent = self._training.code.parent(statement)
        if isinstance(parent, ast.If) and f"if {ast.unparse(parent.test)}:" == guard:
            return
        if not rewrite.stands_alone(source, statement):
            self.stuck.append(site)
            return
        start, indent = source.span(statement)[0], rewrite.indentation(source, statement)
        step = rewrite.indentation_step(source, statement)
        self._others[site.file].append(Edit(start, start, f"{guard}\n{indent}{step}"))

    def _wrap(self, site: Site, function: str, more: str = "") -> None:
        node = site.node
        parent = self._training.code.parent(node)
        if self._is_helpers(node) or (
            self._is_helpers(parent) and node in getattr(parent, "args", ())
        ):
            return  # Another script's migration has done it.
        if isinstance(node, ast.expr) and self._can_edit(site, node):
            self._wraps.setdefault(node, (site, f"{self._helper}.{function}(", f"{more})"))

    def _replace(self, site: Site, function: str) -> None:
        if isinstance(site.node, ast.expr) and self._can_edit(site, site.node):
            new = f"{self._helper}.{function}"
            self._others[site.file] += rewrite.replace(site.file.source, site.node, new)

    def _can_edit(self, site: Site, node: ast.expr) -> bool:
        is_in_a_string = syntax.f_string_around(site.file.source, node) is not None
        if is_in_a_string and not syntax.is_in_place(site.file.source, node):
            self.stuck.append(site)
            return False
        return True

    def _is_helpers(self, node: ast.AST | None) -> bool:
        owner = getattr(getattr(node, "func", None), "value", None)
        return isinstance(owner, ast.Name) and owner.id == self._helper

    def _in_order(self, file: File) -> Iterator[Edit]:
        """Insertions at one offset keep their order: inner wraps close first, and open last."""
        spans = [
            _around(site, before, after)
            for site, before, after in self._wraps.values()
            if site.file is file
        ]
        spans.sort(key=lambda span: span[1] - span[0])
        yield from (Edit(end, end, after) for _, end, _, after in spans)
        yield from (Edit(start, start, before) for start, _, before, _ in reversed(spans))
        yield from dict.fromkeys(self._others[file])


def _around(site: Site, before: str, after: str) -> tuple[int, int, str, str]:
    source = site.file.source
    start, end = source.span(site.node)
    is_bare = isinstance(site.node, ast.Tuple | ast.GeneratorExp) and source.text[start] != "("
    if is_bare:
        return start, end, f"{before}(", f"){after}"
    # The parentheses of `(a + b).backward()` can serve as the call's.
    if source.text[start - 1 : start] == "(" and source.text.startswith(").backward", end):
        if not source.text[source.line_starts[site.node.lineno - 1] : start - 1].strip():
            return start - 1, end, before[:-1], after[:-1]
    return start, end, before, after
