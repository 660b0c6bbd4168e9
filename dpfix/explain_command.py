"""`dpfix explain`."""

import sys
from typing import Annotated

import typer

from dpfix import options, transforms
from dpfix.report.explain import render_index, render_rule
from dpfix.report.style import Style

app = options.new_app()


@app.command(context_settings=options.HELP)
def explain(
    code: Annotated[
        str | None, typer.Argument(metavar="CODE", help="A rule's code or name.")
    ] = None,
) -> None:
    """Describe a rule: what it finds, why that breaks, and how safe its fix is."""
    rules = transforms.all_rules().values()
    style = Style.of(sys.stdout)
    if code is None:
        sys.stdout.write(render_index(rules, style))
        return
    rule = next((r for r in rules if code.lower() in (r.code.lower(), r.name.lower())), None)
    if rule is None:
        print(f"dpfix: unknown rule {code!r}; `dpfix explain` lists them", file=sys.stderr)
        raise typer.Exit(2)
    sys.stdout.write(render_rule(rule, style))
