"""What `verify` found."""

from dataclasses import dataclass, field

from dpfix.engine.findings import Finding
from dpfix.verify.protocol import Report, Status
from dpfix.verify.revision import Revision
from dpfix.verify.verdict.compare import Comparison, Difference
from dpfix.verify.verdict.keys import KeyChanges
from dpfix.verify.verdict.pairs import BatchNormGap


@dataclass
class Verdict:
    """What is None was not reached."""

    status: Status = "untested"
    reason: str = ""
    patched: dict[str, bytes] = field(default_factory=dict)
    before: Report | None = None
    after: Report | None = None
    comparison: Comparison | None = None
    difference: Difference | None = None
    """The first, with the place where the runs part."""
    batch_norm: BatchNormGap | None = None
    instance_norms: list[str] = field(default_factory=list)
    """Those that keep running statistics, which each GPU does for its own samples."""
    draws_random_numbers: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    keys: KeyChanges | None = None
    findings: list[Finding] = field(default_factory=list)
    """What reading the patched code still finds."""
    revision: Revision | None = None
    of_ranks: bool = False
    """The patched code ran as one process for each GPU."""
