"""Where the batches come from that a program trains on."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Function
from dpfix.analysis.training.flow import Flow

_AROUND_A_LOADER = {"enumerate", "tqdm", "iter", "track", "progress_bar", "islice", "shard"}
_DRAW_INDICES = {"randint", "choice", "randperm", "permutation", "sample", "multinomial"}


@dataclass
class Batches:
    """Those of one backward pass."""

    loop: Site
    """The innermost loop in which each round has a batch of its own."""
    roots: set[ast.AST] = field(default_factory=set)
    """The variables and expressions by which a batch enters that loop."""
    iterables: list[Site] = field(default_factory=list)
    expressions: list[Site] = field(default_factory=list)
    """Each gives one batch, or its indices."""
    only_if: ast.expr | None = None
    """For a loop that also evaluates: the test that tells training."""


def batches_of(flow: Flow, backward: Site, loss: Site) -> list[Batches]:
    """Several, where the step is called from several loops."""
    feeding = flow.feeding(loss)
    found = {}
    for loops in _loops_around(flow, backward, frozenset()):
        candidates = [b for loop in loops if (b := _from_loader(flow, loop, feeding))]
        candidates.sort(key=lambda b: not all(is_a_loader(flow, s) for s in b.iterables))
        by_hand = (_by_hand(flow, loop, feeding) for loop in loops)
        if batches := next(iter(candidates), None) or next(filter(None, by_hand), None):
            batches.only_if = _training_test(flow, backward, batches.loop)
            found[batches.loop.node] = batches
    return list(found.values())


def is_a_loader(flow: Flow, site: Site) -> bool:
    made = (s.node for s in flow.identities(site))
    return any(syntax.last_name(getattr(node, "func", None)) == "DataLoader" for node in made)


def is_over_data(flow: Flow, variable: Site) -> bool:
    """Whether a loop's variable is more than a counter, or one of a few written values."""
    loop = flow.loop_of(variable)
    if loop is None or not isinstance(getattr(variable.node, "ctx", None), ast.Store):
        return False
    is_counted = syntax.last_name(getattr(loop.iter, "func", None)) == "enumerate"
    if is_counted and variable.node is getattr(loop.target, "elts", [None])[0]:
        return False
    return any(_may_give_batches(flow, s) for s in _unwrapped(flow, variable.at(loop.iter)))


def _loops_around(flow: Flow, site: Site, running: frozenset[object]) -> Iterator[list[Site]]:
    """For each way to get here, the loops that are running, innermost first."""
    own = [site.at(p) for p in flow.code.around(site.node) if isinstance(p, ast.For | ast.While)]
    function = site.function
    if function is None or function in running or len(running) > 5:
        yield own
        return
    callers = [at for at, _ in flow.code.callers(function)]
    if function.outer and not callers:  # A closure that an optimizer calls.
        callers = [flow.code.site(site.file, function.node)]
        callers[0].function = function.outer
    if not callers:
        yield own
    for caller in callers:
        yield from (own + outer for outer in _loops_around(flow, caller, running | {function}))


def _from_loader(flow: Flow, loop: Site, feeding: list[Site]) -> Batches | None:
    found = Batches(loop)
    for site in feeding:
        node = site.node
        if flow.loop_of(site) is loop.node and is_over_data(flow, site):
            assert isinstance(loop.node, ast.For)
            names = (n for n in ast.walk(loop.node.target) if isinstance(n, ast.Name))
            found.roots.update(name for name in names if is_over_data(flow, site.at(name)))
            found.iterables = _unwrapped(flow, loop.at(loop.node.iter))
            return found
    for site in feeding:
        node = site.node
        if isinstance(node, ast.Call) and _is_next(node) and loop.node in flow.code.around(node):
            iterator = node.args[0] if node.args else getattr(node.func, "value", node)
            made = [s for at in flow.identities(site.at(iterator)) for s in _unwrapped(flow, at)]
            if made and all(_may_give_batches(flow, s) for s in made):
                found.roots.add(node)
                found.iterables += made
    return found if found.roots else None


def _is_next(call: ast.Call) -> bool:
    return syntax.last_name(call.func) in ("next", "__next__")


def _unwrapped(flow: Flow, site: Site, depth: int = 5) -> list[Site]:
    """`loader` in `enumerate(tqdm(loader))`, also where a variable holds the progress bar."""
    node = site.node
    if isinstance(node, ast.Call) and node.args and depth:
        name, first = syntax.last_name(node.func), site.at(node.args[0])
        if name == "zip":
            zipped = (s for arg in node.args for s in _unwrapped(flow, site.at(arg), depth - 1))
            return [s for s in zipped if _may_give_batches(flow, s)] or [site]
        is_generator = any(map(_yields, flow.code.callees(site, node)))
        if name in _AROUND_A_LOADER or (is_generator and is_a_loader(flow, first)):
            return _unwrapped(flow, first, depth - 1)
    held = flow.definitions(site) if isinstance(node, ast.Name) and depth else []
    inner = [
        _unwrapped(flow, value, depth - 1) for value in held if value.function is site.function
    ]
    if inner and all(
        found[0].node is not value.node for found, value in zip(inner, held, strict=False)
    ):
        return [s for found in inner for s in found]
    return [site]


def _yields(function: Function) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function.node))


def _is_around_a_loader(flow: Flow, made: Site) -> bool:
    """A prefetcher, `itertools.cycle`, or an object that makes a loader of its own."""
    call = made.node
    if not isinstance(call, ast.Call) or syntax.last_name(call.func) in ("len", "range"):
        return False
    iterables = (cls for cls in flow.modules(made) if "__iter__" in cls.methods)
    is_given = any(is_a_loader(flow, made.at(first)) for first in call.args[:1])
    return is_given or any(cls.calls("DataLoader") for cls in iterables)


def _may_give_batches(flow: Flow, site: Site) -> bool:
    if is_a_loader(flow, site) or any(_is_around_a_loader(flow, s) for s in flow.identities(site)):
        return True
    made = [s.node for s in flow.identities(site)]
    if any(isinstance(node, ast.List | ast.Tuple | ast.Constant) for node in made):
        return False
    names = (syntax.last_name(getattr(node, "func", node)) for node in (site.node, *made))
    holder = getattr(site.node, "value", None) if isinstance(site.node, ast.Subscript) else None
    return any(map(hints.looks_like_batches, (*names, syntax.last_name(holder))))


def _by_hand(flow: Flow, loop: Site, feeding: list[Site]) -> Batches | None:
    """`x[start:end]`, drawn indices, or a function that gives the next batch."""
    inside = [site for site in feeding if loop.node in flow.code.around(site.node)]
    found = [site for site in inside if _gives_a_batch(flow, site, loop, inside)]
    nodes = {site.node for site in found}
    # Of `rows = order[i:j]` and `x[rows]`, only the first is shared out.
    first = [s for s in found if nodes.isdisjoint(f.node for f in flow.feeding(s)[1:])]
    return Batches(loop, {site.node for site in first}, expressions=first) if first else None


def _gives_a_batch(flow: Flow, site: Site, loop: Site, inside: list[Site]) -> bool:
    node = site.node
    if isinstance(node, ast.Subscript):
        rows = getattr(node.slice, "elts", [node.slice])[0]
        if not (isinstance(rows, ast.Slice) and rows.lower and rows.upper):
            return False
        sources = [s.node for s in flow.identities(site.at(node.value))]
        is_stored = not any(loop.node in flow.code.around(source) for source in sources)
        return is_stored and any(map(flow.loop_of, flow.feeding(site.at(rows.lower))))
    if not isinstance(node, ast.Call):
        return False
    name = syntax.last_name(node.func)
    if name in _DRAW_INDICES and site.file.dotted(node.func):
        indices = (s.at(s.node.slice) for s in inside if isinstance(s.node, ast.Subscript))
        return any(node is made.node for index in indices for made in flow.identities(index))
    return hints.looks_like_batch_maker(name)


def _training_test(flow: Flow, backward: Site, loop: Site) -> ast.expr | None:
    """`phase == "train"` around the backward pass, where the loop leaves `phase` as it is."""
    if loop.node not in flow.code.around(backward.node):
        return None
    assigned = {
        syntax.last_name(node)
        for node in ast.walk(loop.node)
        if isinstance(getattr(node, "ctx", None), ast.Store)
    }
    child: ast.AST = backward.node
    for parent in flow.code.around(backward.node):
        if parent is loop.node:
            break
        if isinstance(parent, ast.If) and child in parent.body:
            has_other_pass = any(syntax.calls_in(other, "backward") for other in parent.orelse)
            is_fixed = assigned.isdisjoint(syntax.identifiers(parent.test))
            if is_fixed and not has_other_pass and not syntax.calls_in(parent.test):
                if len(syntax.calls_in(parent, "backward")) == len(
                    syntax.calls_in(loop.node, "backward")
                ):
                    return parent.test
        child = parent
    return None


def carried_state(flow: Flow, batches: Batches) -> Site | None:
    """A call that is given what it returned for the batch before, as in truncated BPTT."""
    for site in flow.code.sites:
        call, statement = site.node, flow.code.parent(site.node)
        if isinstance(call, ast.Call) and isinstance(statement, ast.Assign):
            loops = [p for p in flow.code.around(call) if isinstance(p, ast.For | ast.While)]
            results = {
                t.id for t in getattr(statement.targets[0], "elts", ()) if isinstance(t, ast.Name)
            }
            given = (a for a in call.args if isinstance(a, ast.Name) and a.id in results)
            if loops[:1] == [batches.loop.node]:
                for argument in given:
                    earlier = flow.feeding(site.at(argument), lambda s: s.node in batches.roots)
                    if any(call is s.node or (s.caller and call is s.caller.node) for s in earlier):
                        return site
    return None
