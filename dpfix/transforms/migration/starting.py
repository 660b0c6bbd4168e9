"""Chooses where a script starts its ranks: after its settings, and before it does anything."""

import ast

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.analysis.queries.migration.code import Code, is_main
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite

_SETTINGS = ("os.environ", "os.putenv", "sys.path")
_IMPORTS = (ast.Import, ast.ImportFrom)
_DRAWING = ("torch", "numpy", "random")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def start_edit(code: Code, edited: list[Site], line: str) -> Edit:
    """Insert the line that starts the ranks.

    Python may have to restart there, so what comes before must be harmless to repeat.
    """
    script, source = code.script, code.script.source
    activity = _Activity(code, edited)
    body = source.tree.body
    first = next((s for s in body if activity.acts(s)), body[-1])
    if isinstance(first, ast.If) and is_main(first) and rewrite.stands_alone(source, first.body[0]):
        body = first.body
        first = next((s for s in body if activity.acts(s)), body[-1])
    earlier = body[: body.index(first)]
    last = next((s for s in reversed(earlier) if _prepares(script, s)), None)
    if last is None and earlier and ast.get_docstring(source.tree) and body is source.tree.body:
        last = body[0]
    if last is None:
        start = source.line_starts[syntax.first_line(body[0]) - 1]
        indent = rewrite.indentation(source, body[0])
        return Edit(start, start, f"{indent}{line}\n")
    indent = rewrite.indentation(source, last)
    gap = [""] * isinstance(last, _IMPORTS)
    return rewrite.insert_after(source, last, [*gap, indent + line])[0]


def _prepares(script: File, statement: ast.stmt) -> bool:
    """Return whether a statement imports something, or sets the environment or `sys.path`."""
    if isinstance(statement, _DEFINITIONS):
        return False
    named = (script.dotted(n) for n in ast.walk(statement) if isinstance(n, ast.expr))
    is_a_setting = any(name in _SETTINGS for name in named)
    return is_a_setting or any(isinstance(node, _IMPORTS) for node in ast.walk(statement))


class _Activity:
    """Finds the top-level statements that print, draw numbers or need the helper."""

    def __init__(self, code: Code, edited: list[Site]) -> None:
        self._code = code
        sites = [*edited, *(site for site, _ in code.calls("print"))]
        functions = code.leading_to(site.function for site in sites)
        calls = (
            s for s, call in code.within(None) if functions.intersection(code.entered_by(s, call))
        )
        at_the_top = [
            s for s in (*sites, *calls) if s.function is None and not self._is_deferred(s)
        ]
        self._files = {site.file.path for site in at_the_top}
        self._files.update(code.helpers)
        self._statements = {p for site in at_the_top for p in (site.node, *code.parents(site.node))}

    def _is_deferred(self, site: Site) -> bool:
        """Recognise a decorator such as hydra's, which acts only when its function is called."""
        parent = self._code.parent(site.node)
        return site.node in getattr(parent, "decorator_list", ())

    def acts(self, statement: ast.stmt) -> bool:
        code, script = self._code, self._code.script
        if statement in self._statements:
            return True
        if isinstance(statement, _DEFINITIONS):
            return False
        imports = code.program.imports
        for module in (name for node in ast.walk(statement) for name in _modules(node)):
            if path := imports.resolve(script.path, module):
                if not self._files.isdisjoint({path, *imports.needed_by(path)} - {script.path}):
                    return True
        site = Site(script, statement)
        return any(
            script.dotted(call.func).partition(".")[0] in _DRAWING or code.entered_by(site, call)
            for call in syntax.calls_in(statement)
        )


def _modules(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        package = "." * node.level + (node.module or "")
        dot = "." * bool(node.module)
        return [package, *(f"{package}{dot}{alias.name}" for alias in node.names)]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
