"""Chooses the runs that decide the verdict, by what the script is migrated to."""

from dpfix.transforms.diagnostic import Destination
from dpfix.verify.patching import OwnFiles, Patcher
from dpfix.verify.protocol import Job
from dpfix.verify.verdict.pairs import Launch
from dpfix.verify.verdict.rank_trip import RankTrip
from dpfix.verify.verdict.result import Verdict
from dpfix.verify.verdict.round_trip import round_trip
from dpfix.verify.verdict.trip import Files


def verdict_for(
    to: Destination | None, job: Job, launch: Launch, own: OwnFiles, revision: Files | None
) -> Verdict:
    patcher = Patcher(own)
    if to is Destination.DDP:
        verdict = RankTrip(job, launch, patcher, revision).decide()
    else:
        verdict = round_trip(job, launch, patcher, revision, adds_wrappers=to is not None)
        if verdict.after and verdict.after.status == "passed" and not verdict.after.usage.calls:
            verdict.reason = patcher.refusal or verdict.reason
    verdict.findings = patcher.remaining
    return verdict
