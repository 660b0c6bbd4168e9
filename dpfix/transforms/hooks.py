"""The forward hooks that replicas run."""

from dpfix.analysis import Function, Happening, Routine, Site, wraps_in
from dpfix.transforms.target import Target

_REGISTERING = ("register_forward_hook", "register_forward_pre_hook")


def replicated_hooks(target: Target) -> list[tuple[Site, Function]]:
    """Where each is registered, and its code. Only a file that registers one has any."""
    if not any(map(target.file.mentions, _REGISTERING)):
        return []
    runs = [
        *(target.program.blueprint(path.cls).facts for path in target.replicated_paths),
        *(path.facts for path in target.replicated_paths),
        *(script for script in target.scripts if wraps_in(script)),
    ]
    found = (hook for facts in runs for hook in facts.receivers(Routine, Happening.HOOK))
    return [(site, hook.function) for site, hook in found]
