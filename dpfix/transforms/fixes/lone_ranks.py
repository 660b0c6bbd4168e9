"""Has every rank join a collective, or a decision to stop, that one rank was alone in."""

import ast
from itertools import pairwise

from dpfix.analysis import (
    Job,
    LoneStop,
    Site,
    all_ranks_agree,
    guards_on_the_way,
    local_parents,
    syntax,
    uses_gpus,
)
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.fixes import ranks, rewrite
from dpfix.transforms.target import Target


def out_of_the_test(target: Target, job: Job, site: Site, test: Site) -> Fix | None:
    """Moves a collective from the start or the end of `if rank == 0:`, or splits that around it."""
    source, statement, choice = target.source, ranks.statement_at(site), ranks.statement_at(test)
    if not (isinstance(choice, ast.If) and statement in choice.body) or choice.orelse:
        return None
    call = getattr(statement, "value", None)
    if (
        call is not site.node
        or not isinstance(statement, ast.Expr)
        or not isinstance(call, ast.Call)
    ):
        return None
    if not target.file.dotted(call.func).startswith("torch.distributed.") or ranks.is_an_elif(
        source, choice
    ):
        return None
    at = choice.body.index(statement)
    before, after = choice.body[:at], choice.body[at + 1 :]
    # The other ranks lack what the block has computed.
    made = {
        syntax.last_name(n)
        for s in before
        for n in ast.walk(s)
        if isinstance(getattr(n, "ctx", None), ast.Store)
    }
    if made & syntax.identifiers(call) or (after and made & syntax.identifiers(choice.test)):
        return None
    if statement.lineno != statement.end_lineno or not rewrite.stands_alone(source, statement):
        return None
    if not ((before or after) and all_ranks_agree(job, guards_on_the_way(site.at(choice)))):
        return None
    name = syntax.last_name(call.func)
    arguments = source.segment(call).removeprefix(source.segment(call.func))
    lines, imports = ranks.with_all_ranks(job, site.at(choice), f"{name}{arguments}")
    if not before:
        edits = [
            *rewrite.insert_before(source, choice, *lines),
            *rewrite.remove_statement(source, statement),
        ]
    else:
        if after and choice.test.lineno != choice.test.end_lineno:
            return None
        lines += [f"if {source.segment(choice.test)}:"] * bool(after)
        indent = rewrite.indentation(source, choice)
        span = rewrite.line_span(source, statement)[0], source.span(statement)[1]
        edits = [Edit(*span, "\n".join(indent + line for line in lines))]
    note = "Have every rank make the call. The others must hold what it sends."
    return Fix("unsafe", note, (*imports, *edits))


def shared_decision(target: Target, job: Job, stop: LoneStop) -> Fix | None:
    """Rank 0 decides whether to stop, and broadcasts that."""
    source, choice = target.source, ranks.statement_at(stop.test)
    if not isinstance(choice, ast.If) or ranks.is_an_elif(source, choice) or 1 in stop.deciding:
        return None
    # NCCL sends objects by way of the current GPU.
    if uses_gpus(job) and not job.facts.has("torch.cuda.set_device"):
        return None
    place = stop.site.at(choice)
    if not all_ranks_agree(job, guards_on_the_way(place)):
        return None
    name = "decision"
    while name in target.file.bindings or target.file.mentions(name):
        name += "_"
    lines, imports = ranks.with_all_ranks(job, place, f"broadcast_object_list({name})")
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
        edits += ranks.lines_after(source, choice, [*lines, *leave])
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
