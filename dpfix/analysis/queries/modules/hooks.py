"""The forward hooks that replicas run."""

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.domain.values import Routine, Site
from dpfix.analysis.libraries.distributed.parallel import wraps_in
from dpfix.analysis.program import Program
from dpfix.analysis.project.scopes import File, Function
from dpfix.analysis.queries.wrappers.wrapping import wrapping


def replicated_hooks(
    program: Program, file: File, paths: list[Summary]
) -> list[tuple[Site, Function]]:
    """Find where a file registers each hook, and the hook's code."""
    if not any(map(file.mentions, ("register_forward_hook", "register_forward_pre_hook"))):
        return []
    runs = [
        *(program.blueprint(path.cls).facts for path in paths),
        *(path.facts for path in paths),
        *filter(wraps_in, wrapping(program, file).scripts),
    ]
    found = (hook for facts in runs for hook in facts.receivers(Routine, Happening.HOOK))
    return [(site, hook.function) for site, hook in found]
