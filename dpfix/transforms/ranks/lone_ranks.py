"""Has every rank join a collective, or a decision to stop, that one rank was alone in."""

import ast
from itertools import pairwise

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.gpus import uses_gpus
from dpfix.analysis.queries.ranks.guards import local_parents
from dpfix.analysis.queries.ranks.jobs import Job
from dpfix.analysis.queries.ranks.sources import all_ranks_agree
from dpfix.analysis.queries.ranks.stops import LoneStop
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite
from dpfix.transforms.ranks import rank_code
from dpfix.transforms.target import Target

_UNEVEN = ("gather", "gather_object", "scatter", "scatter_object_list")
"""One rank passes these a list that the others must leave out."""


def out_of_the_test(target: Target, job: Job, site: Site, test: Site) -> Fix | None:
    """Moves a collective from the start or the end of `if rank == 0:`, or splits that around it."""
    source, statement, choice = (
        target.source,
        rank_code.statement_at(site),
        rank_code.statement_at(test),
    )
    call = site.node
    if not (isinstance(call, ast.Call) and isinstance(choice, ast.If)):
        return None
    package, _, name = target.file.dotted(call.func).rpartition(".")
    if package != "torch.distributed" or name in _UNEVEN or not _can_leave(site, choice):
        return None
    if not all_ranks_agree(job, site.at(choice)):
        return None
    arguments = source.segment(call).removeprefix(source.segment(call.func))
    lines, edits = rank_code.with_all_ranks(job, site.at(choice), f"{name}{arguments}")
    if statement is choice.body[0]:
        edits += rewrite.insert_before(source, choice, *lines)
        edits += rewrite.remove_statement(source, statement)
    else:
        if statement is not choice.body[-1]:
            lines.append(f"if {source.segment(choice.test)}:")
        indent = rewrite.indentation(source, choice)
        span = rewrite.line_span(source, statement)[0], source.span(statement)[1]
        edits.append(Edit(*span, "\n".join(indent + line for line in lines)))
    note = "Have every rank make the call. The others must hold what it sends."
    return Fix("unsafe", note, tuple(edits))


def _can_leave(call: Site, choice: ast.If) -> bool:
    """Whether a call is one line of a plain `if`, and needs nothing that the block has computed."""
    source, statement = call.file.source, rank_code.statement_at(call)
    if not (isinstance(statement, ast.Expr) and statement.value is call.node):
        return False
    if statement not in choice.body or len(choice.body) == 1:
        return False
    if choice.orelse or rank_code.is_an_elif(source, choice):
        return False
    earlier = (node for s in choice.body[: choice.body.index(statement)] for node in ast.walk(s))
    made = {syntax.last_name(n) for n in earlier if isinstance(getattr(n, "ctx", None), ast.Store)}
    return rewrite.stands_alone(source, statement) and all(
        node.lineno == node.end_lineno and made.isdisjoint(syntax.identifiers(node))
        for node in (statement, choice.test)
    )


def shared_decision(target: Target, job: Job, stop: LoneStop) -> Fix | None:
    """Rank 0 decides whether to stop, and broadcasts that."""
    source, choice = target.source, rank_code.statement_at(stop.test)
    if not isinstance(choice, ast.If) or rank_code.is_an_elif(source, choice) or 1 in stop.deciding:
        return None
    # NCCL sends objects by way of the current GPU.
    if uses_gpus(job) and not job.facts.has("torch.cuda.set_device"):
        return None
    place = stop.site.at(choice)
    if not all_ranks_agree(job, place):
        return None
    name = "decision"
    while name in target.file.bindings or target.file.mentions(name):
        name += "_"
    lines, imports = rank_code.with_all_ranks(job, place, f"broadcast_object_list({name})")
    is_whole = stop.cause is not stop.test or (
        choice.body == [stop.site.node] and not choice.orelse
    )
    if is_whole and choice.test.lineno == choice.test.end_lineno:
        asking = f"{name} = [bool({source.segment(choice.test)})]"
        edits = rewrite.insert_before(source, choice, asking, *lines)
        edits += rewrite.replace(source, choice.test, f"{name}[0]")
    elif not is_whole and _can_be_put_off(stop.site, choice):
        step = rewrite.indentation_step(source, choice)
        leave = [f"if {name}[0]:", step + source.segment(stop.site.node)]
        edits = rewrite.insert_before(source, choice, f"{name} = [False]")
        edits += rewrite.replace(source, stop.site.node, f"{name}[0] = True")
        edits += rank_code.lines_after(source, choice, [*lines, *leave])
    else:
        return None
    note = "Have rank 0 decide, and tell the others. Its numbers alone then end the training."
    return Fix("unsafe", note, (*imports, *edits))


def _can_be_put_off(stop: Site, choice: ast.If) -> bool:
    """Whether nothing in the `if` follows the stop, which needs no value of one rank's."""
    chain = local_parents(stop)
    if choice not in chain or (isinstance(stop.node, ast.Return) and stop.node.value):
        return False
    inside = chain[chain.index(choice) :]
    return stop.node.lineno == stop.node.end_lineno and all(
        isinstance(parent, ast.If | ast.With)
        and child in (*parent.body[-1:], *getattr(parent, "orelse", [])[-1:])
        for parent, child in pairwise(inside)
    )
