"""Chooses the strategy of a verification, by what the script is migrated to."""

from functools import partial

from dpfix.transforms.diagnostic import Destination
from dpfix.verify.patching import Patcher
from dpfix.verify.protocol import Job
from dpfix.verify.verdict.driver import decide
from dpfix.verify.verdict.program import Files, Launch
from dpfix.verify.verdict.ranks import Ranks
from dpfix.verify.verdict.replicas import Replicas
from dpfix.verify.verdict.verdict import Verdict


def verdict_for(
    to: Destination | None, job: Job, launch: Launch, patcher: Patcher, revision: Files | None
) -> Verdict:
    if to is Destination.DDP:
        verdict = decide(job, launch, patcher, partial(Ranks, patcher=patcher), revision)
    else:
        replicas = partial(Replicas, adds_wrappers=to is not None)
        verdict = decide(job, launch, patcher, replicas, revision)
        if verdict.after and verdict.after.status == "passed" and not verdict.after.usage.calls:
            verdict.reason = patcher.refusal or verdict.reason
    verdict.findings = patcher.remaining
    return verdict
