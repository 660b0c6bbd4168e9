"""Values and decisions that may differ from rank to rank: entropy, the clock, and rounding."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dpfix.analysis.domain.values import Site
from dpfix.analysis.libraries.registry import within
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.migration.code import Code

_ENTROPY = {
    *within("uuid", "uuid1 uuid4"),
    *within("secrets", "token_hex token_bytes token_urlsafe randbits randbelow choice"),
    *("os.urandom", "os.getpid", "wandb.util.generate_id"),
}
_GENERATORS = {
    *within("numpy.random", "default_rng RandomState SeedSequence PCG64 MT19937"),
    "random.Random",
}
_TIMERS = {*within("time", "time time_ns perf_counter monotonic"), "timeit.default_timer"}
_DATES = {
    *within("datetime", "datetime.now datetime.utcnow datetime.today date.today"),
    *within("time", "localtime gmtime ctime asctime strftime"),
}
_SHOWING = ("print", "write", "info", "debug", "warning", "set_description", "add_text")
_SIZES = ("size", "shape", "len", "dim", "ndim", "numel")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_EXITS = ("exit", "quit", "_exit")


def unrepeatable_values(code: Code) -> Iterator[Site]:
    """The calls whose results every rank has to take from rank 0."""
    for site, call in code.calls():
        if code.runs_in_forward(site) or code.extends(site, "logging"):
            continue
        dotted, parent = site.file.dotted(call.func), code.parent(call)
        if dotted in _TIMERS:  # A duration is only shown, or tested.
            is_a_value = not isinstance(parent, ast.stmt | ast.Compare | ast.Tuple | ast.BinOp)
            is_a_value |= isinstance(getattr(parent, "op", None), ast.Mod | ast.Mult)
        else:
            is_now = dotted in _DATES and (len(call.args) < 2 or not dotted.startswith("time."))
            is_a_value = is_now or _has_entropy(site, call) or _reads_a_queue(code, site, call)
        if is_a_value and not any(map(_only_shows, code.around(call))):
            yield site


def has_unrepeatable_data(code: Code) -> bool:
    """Whether a loader's workers may draw random numbers that no seed reaches."""
    return any(
        site.file.dotted(call.func).startswith("albumentations.")
        or (_has_entropy(site, call) and code.is_for_data(site) and site.function is not None)
        for site, call in code.calls()
        if not (site.function and site.function.name == "__init__" and _has_entropy(site, call))
    )


def _has_entropy(site: Site, call: ast.Call) -> bool:
    dotted = site.file.dotted(call.func)
    seed = syntax.argument(call, 0, "seed")
    may_be_none = syntax.literal(seed) is None or isinstance(seed, ast.Attribute)
    return dotted in _ENTROPY or (dotted in _GENERATORS and may_be_none)


def _reads_a_queue(code: Code, site: Site, call: ast.Call) -> bool:
    """Workers fill one in any order."""
    if not (isinstance(call.func, ast.Attribute) and call.func.attr == "get") or call.args:
        return False
    made = [s for s in code.definitions(site.at(call.func.value)) if isinstance(s.node, ast.Call)]
    names = (s.file.dotted(s.node.func) for s in made if isinstance(s.node, ast.Call))
    return any(name.endswith("multiprocessing.Queue") for name in names)


def _only_shows(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and syntax.last_name(node.func) in _SHOWING


def decisions(code: Code, model_calls: list[Site], meetings: list[Site]) -> Iterator[Site]:
    """The tests of a time or of a model's result by which one rank could miss the others.

    `meetings` are the places at which ranks wait for each other.
    """
    timers = (s for s, call in code.calls() if s.file.dotted(call.func) in _TIMERS | _DATES)
    timed, computed = _Dependents(code, timers), _Dependents(code, model_calls)
    meeting = code.leading_to(site.function for site in meetings)
    nodes = {site.node for site in meetings}

    def meets(site: Site, node: ast.AST) -> bool:
        calls = syntax.calls_in(node)
        return any(c in nodes or meeting.intersection(code.entered_by(site, c)) for c in calls)

    def leaves(site: Site, statement: ast.AST) -> bool:
        if isinstance(statement, ast.Break | ast.Continue):
            loops = (p for p in code.around(statement) if isinstance(p, ast.For | ast.While))
            return meets(site, next(loops, statement))
        call = statement.value if isinstance(statement, ast.Expr) else None
        is_an_exit = syntax.last_name(getattr(call, "func", None)) in _EXITS
        return is_an_exit or (isinstance(statement, ast.Return) and site.function in meeting)

    for site in code.sites:
        node = site.node
        if not isinstance(node, ast.If | ast.While) or code.runs_in_forward(site):
            continue
        ordered = (c for c in ast.walk(node.test) if isinstance(c, ast.Compare))
        compared = [c for c in ordered if isinstance(c.ops[0], _ORDERINGS)]
        is_timed = timed.reach(site, node.test)
        if is_timed or any(computed.reach(site, comparison) for comparison in compared):
            inner = list(syntax.statements(node))
            parts = meets(site, node) or any(leaves(site, statement) for statement in inner)
            if parts or _keeps_the_best(node, inner) or (is_timed and _sets_a_flag(inner)):
                yield site.at(node.test)


def _keeps_the_best(branch: ast.If | ast.While, inner: list[ast.AST]) -> bool:
    """As an early stopper does, in `if loss < self.best: self.best = loss`."""
    stored = (target for statement in inner for target in syntax.stores(statement))
    kept = {target.attr for target in stored if isinstance(target, ast.Attribute)}
    return not kept.isdisjoint(syntax.identifiers(branch.test))


def _sets_a_flag(inner: list[ast.AST]) -> bool:
    return any(type(syntax.literal(getattr(s, "value", None))) is bool for s in inner)


class _Dependents:
    """The variables, attributes and functions whose values may follow from some calls."""

    def __init__(self, code: Code, sources: Iterable[Site]) -> None:
        self._code, self._sources = code, {site.node for site in sources}
        self._found: set[object] = set()
        users = defaultdict(list)
        for site in code.sites if self._sources else ():
            for at, value, key in self._flows(site):
                for read in self._reads(at, value):
                    users[read].append(key)
        queue: list[object] = [*self._sources]
        for read in queue:
            if read not in self._found:
                self._found.add(read)
                queue += users[read]

    def reach(self, site: Site, node: ast.AST) -> bool:
        return not self._found.isdisjoint(self._reads(site, node))

    def _reads(self, site: Site, expression: ast.AST) -> Iterator[object]:
        queue = [expression]
        for node in queue:
            if syntax.last_name(getattr(node, "func", node)) not in _SIZES:
                yield self._key(site, node) or node
                yield from self._code.callees(site, node) if isinstance(node, ast.Call) else ()
                queue += ast.iter_child_nodes(node)

    def _key(self, site: Site, node: ast.AST) -> object:
        if isinstance(node, ast.Name):
            is_local = site.function and node.id in site.function.local_names
            return site.function if is_local else site.file, node.id
        return node.attr if isinstance(node, ast.Attribute) else None

    def _flows(self, site: Site) -> Iterator[tuple[Site, ast.AST, object]]:
        node = site.node
        if self._code.runs_in_forward(site):
            return
        if isinstance(node, ast.Return) and node.value and site.function:
            yield site, node.value, site.function
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
            for target in syntax.stores(node):
                holder = target.value if isinstance(target, ast.Subscript) else target
                if key := self._key(site, holder):
                    yield site, node.value, key
        elif isinstance(node, ast.Call):
            yield from self._passed(site, node)

    def _passed(self, site: Site, call: ast.Call) -> Iterator[tuple[Site, ast.AST, object]]:
        code, func = self._code, call.func
        if isinstance(func, ast.Attribute) and func.attr in ("append", "extend") and call.args:
            if key := self._key(site, func.value):
                yield site, call.args[0], key
        made = (s for s in code.definitions(site.at(func)) if isinstance(s.node, ast.Call))
        classes = (c for s in made for c in code.classes_named(s, getattr(s.node, "func", func)))
        called = (code.program.lineage(cls).method("__call__") for cls in classes)
        for function in (*code.callees(site, call), *filter(None, called)):
            names = function.parameter_names[function.is_method :]
            named = ((keyword.arg, keyword.value) for keyword in call.keywords)
            for name, value in (*zip(names, call.args, strict=False), *named):
                yield site, value, (function, name)
