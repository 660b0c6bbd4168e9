"""The value graph of a DistributedDataParallel job, with the calls that its run has seen."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import UNKNOWN, Routine, Site
from dpfix.analysis.graph.calls import positional_names
from dpfix.analysis.graph.value_graph import Sources, ValueGraph
from dpfix.analysis.graph.variables import Edge
from dpfix.analysis.libraries.distributed.processes import SPAWNED_RANK
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Function
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.runs.rank_run import ENTERED


def graph_of(job: DdpJob) -> ValueGraph:
    """In it, a value `is_launched` if it is the rank that `spawn` gives a worker."""
    return job.program.remember(("graph", job), lambda: _JobGraph(job))


class _JobGraph(ValueGraph):
    def __init__(self, job: DdpJob) -> None:
        super().__init__(job.program)
        self._job = job
        self._calls: dict[object, list[Event]] = defaultdict(list)
        """By the function, and by the call's node."""
        for call in job.facts.of(ENTERED):
            for key in (getattr(call.receiver, "function", None), call.node):
                self._calls[key].append(call)

    def mentions(self, name: str) -> Iterator[tuple[Site, syntax.Mention]]:
        return self._job.mentions(name)

    def methods_named(self, name: str) -> Iterator[Function]:
        classes = (cls for file in self._job.files_with(f"def {name}(") for cls in file.classes)
        return (cls.methods[name] for cls in classes if name in cls.methods)

    def callees(self, site: Site, call: ast.Call) -> list[Function]:
        func = call.func
        values = [event.receiver for event in self._calls[call]] or [self.declared(site, func)]
        if values == [UNKNOWN] and isinstance(func, ast.Attribute) and syntax.is_self(func.value):
            return list(self.methods_named(func.attr))
        return list(dict.fromkeys(value.function for value in values if type(value) is Routine))

    def add_arguments(self, home: Site, function: Function, name: str, found: Sources) -> None:
        """Take them from the run, which has also matched the `args` of `spawn` with a worker's."""
        calls = self._calls[function]
        found.is_open |= not calls
        for call in [call for call in calls if call.site is home.caller] or calls:
            given = dict(zip(positional_names(function), call.arguments.positional, strict=False))
            node, value = (given | call.arguments.named).get(name, (None, UNKNOWN))
            if value is SPAWNED_RANK:
                found.is_launched = True
            elif node and not isinstance(node, ast.Starred):
                found.edges.append(Edge(call.site.at(node)))
            elif not (node or call.arguments.open_ended) and name in function.defaults:
                found.edges.append(Edge(Site(function.file, function.defaults[name])))
            else:
                found.is_open = True
