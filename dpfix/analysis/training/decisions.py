"""The choices that all ranks have to make alike, or they would drift apart or wait for ever."""

import ast
from collections.abc import Iterator

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Function
from dpfix.analysis.training.batches import is_over_data
from dpfix.analysis.training.shares import Shares

_VARYING = (
    *("time.", "datetime.", "random.", "numpy.random.", "torch.rand", "glob."),
    *("os.path.exists", "os.path.isfile", "os.path.isdir", "os.listdir"),
)
_ASK_THE_DISK = ("exists", "is_file")
_JUMPS = (ast.Break, ast.Continue, ast.Return)
_STEER_TRAINING = ("step", "load_state_dict", "exit", "quit", "requires_grad_")


class Decisions:
    def __init__(self, shares: Shares, meetings: list[Site], backwards: list[Site]) -> None:
        """`meetings` are where the ranks wait for each other. They then have the same value."""
        self._shares = shares
        self._flow = shares.flow
        self._settled = {site.node for site in meetings} - shares.roots
        self._meeting = self._leading_to([*meetings, *backwards])
        self._training = self._leading_to(backwards)

    def tests(self) -> Iterator[tuple[Site, bool]]:
        """Each with whether it looks at the rank's own share of the batch."""
        for site in self._flow.code.sites:
            node = site.node
            if isinstance(node, ast.If | ast.While) and self._matters(site, node):
                sources = self._sources(site.at(node.test))
                if any(source.node in self._shares.roots for source in sources):
                    if not self._is_about_form(site.at(node.test)):
                        yield site.at(node.test), True
                elif any(map(self._varies, sources)):
                    yield site.at(node.test), False

    def metrics(self) -> Iterator[Site]:
        """What a scheduler such as ReduceLROnPlateau acts on."""
        for site, call in self._flow.code.calls("step"):
            made = self._flow.identities(site.at(getattr(call.func, "value", call)))
            names = (syntax.last_name(getattr(source.node, "func", None)) for source in made)
            if call.args and not self._flow.code.callees(site, call):
                if "ReduceLROnPlateau" in names or (
                    any(map(self._varies, self._flow.feeding(site.at(call.args[0]))))
                    and "scale" not in ast.unparse(call.func).lower()
                ):
                    yield site.at(call.args[0])

    def _is_about_form(self, test: Site) -> bool:
        return self._shares.is_from_the_batch(test) and not self._shares.goes_by_values(test)

    def _leading_to(self, sites: list[Site]) -> set[ast.AST]:
        """The nodes that hold one of the sites, or a call that may get to one."""
        code = self._flow.code
        found: set[ast.AST] = set()
        entered: set[Function] = set()
        queue = list(sites)
        for site in queue:
            found.update((site.node, *code.parents(site.node)))
            if site.function and site.function not in entered:
                entered.add(site.function)
                queue += (at for at, _ in code.callers(site.function))
        return found

    def _matters(self, site: Site, node: ast.If | ast.While) -> bool:
        code = self._flow.code
        if code.is_for_data(site) or code.is_in_a_layer(site):
            return False
        if any(statement in self._meeting for statement in (*node.body, *node.orelse)):
            return True
        # Evaluation's own loops end alike wherever they end.
        loop = next((p for p in code.around(node) if isinstance(p, ast.For | ast.While)), None)
        if (loop or (site.function.node if site.function else None)) not in self._training:
            return False
        inner = (part for statement in (*node.body, *node.orelse) for part in ast.walk(statement))
        return any(map(_steers_training, inner))

    def _sources(self, test: Site) -> list[Site]:
        """What feeds it, and what feeds the tests under which those values were assigned."""
        found: dict[ast.AST, Site] = {}
        queue = [test]
        for start in queue:
            feeding = self._flow.feeding(start, self._ends_here)
            for site in (s for s in feeding if s.node not in found and s.node not in self._settled):
                found[site.node] = site
                if isinstance(self._flow.code.parent(site.node), ast.Assign | ast.AugAssign):
                    tests = (
                        p.test for p in self._flow.code.around(site.node) if isinstance(p, ast.If)
                    )
                    queue += (site.at(node) for node in tests if node not in found)
        return list(found.values())

    def _ends_here(self, site: Site) -> bool:
        is_a_length = syntax.last_name(getattr(site.node, "func", None)) in ("len", "range")
        is_known = site.node in self._settled or site.node in self._shares.roots
        return (
            is_known
            or bool(self._flow.loop_of(site))
            or (is_a_length and not self._shares.is_rows(site))
        )

    def _varies(self, site: Site) -> bool:
        node = site.node
        if isinstance(node, ast.Call):
            is_of_the_disk = syntax.last_name(node.func) in _ASK_THE_DISK
            is_evaluated = any(f.name == "forward" for f in self._flow.entered_by(site, node))
            return (
                is_of_the_disk or is_evaluated or site.file.dotted(node.func).startswith(_VARYING)
            )
        if isinstance(node, ast.Name) and site.function and not syntax.is_self(node):
            # Nothing is known of what a callable object or a callback is given.
            is_given = node.id in site.function.parameter_names
            if is_given and not self._flow.code.callers(site.function):
                return True
        return is_over_data(self._flow, site)


def _steers_training(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name = syntax.last_name(node.func)
        return name in _STEER_TRAINING or hints.looks_like_learning_rate(name)
    is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
    return isinstance(node, _JUMPS) or (
        is_stored and hints.looks_like_learning_rate(syntax.last_name(node))
    )
