"""What dpfix and its child process tell each other, through files in the run's folder."""

from __future__ import annotations

import math
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from dpfix.observations import Observations, Spot
from dpfix.verify.isolation.protection import Protection
from dpfix.verify.rank_logs import RankLog
from dpfix.verify.records import DrawLog, DrawSite, Output, Recording, Sketch
from dpfix.verify.results import Results
from dpfix.verify.usage import Usage

GpuKind = Literal["auto", "real", "virtual-gpu", "virtual-cpu"]
Role = Literal["run", "trial", "record-split", "record-whole", "read-files"]
"""A `trial` only runs the code. The `record` roles keep its numbers, on N GPUs or on one device.

`read-files` runs none of it, and reads what a recorded run has written.
"""
Status = Literal["passed", "failed", "untested"]
Line = tuple[str, int]
"""A real path, and a line in it."""
Position = tuple[int, int, int, int]
"""A node's position, as `ast` gives it."""

_INSTALLED = {"site-packages", "dist-packages"}
JOB_FILE, REPORT_FILE, PROGRESS_FILE, QUESTION_FILE = "job", "report", "progress", "question"
LOG_FILE = "log"

_Self = TypeVar("_Self", bound="_Message")


def users_hash_seed() -> str:
    seed = os.environ.get("PYTHONHASHSEED", "")
    return seed if seed.isdigit() else ""


class _Message:
    def save(self, path: Path) -> None:
        draft = path.with_suffix(".new")  # Another process may be watching for the file.
        draft.write_bytes(pickle.dumps(self, protocol=4))
        os.replace(draft, path)

    @classmethod
    def load(cls: type[_Self], path: Path) -> _Self:
        message: _Self = pickle.loads(path.read_bytes())
        return message


@dataclass(frozen=True)
class Controls:
    """The settings that cancel what any data parallelism changes: draws and batch norm."""

    batch_dims: dict[str, frozenset[int]] = field(default_factory=dict)
    """For each kind of draw, further dims whose size follows the split."""
    drawn_per_sample: frozenset[str] = frozenset()
    """The kinds of draw whose number follows the split."""
    varied_draws: frozenset[str] = frozenset()
    """The kinds of draw that give each row a value of its own, by its place in the whole batch."""
    free_batch_norms: frozenset[str] = frozenset()
    """The layers that keep their own statistics."""
    autocast: bool = False
    sites_per_sample: frozenset[DrawSite] = frozenset()
    """Among ranks, the lines whose number of draws follows the split."""
    frees_all_batch_norms: bool = False
    interleaved: bool = False
    """The ranks take turns at a batch's rows, as DistributedSampler has them do."""


@dataclass(frozen=True)
class Reference:
    """What a recording must know of the one that it will be compared with."""

    parameters: dict[str, Sketch]
    first_outputs: dict[str, Output]
    models: frozenset[str] = frozenset()
    """The classes of those that it called."""
    draws: DrawLog = field(default_factory=DrawLog)


@dataclass(frozen=True)
class BareModels:
    """For a reference that may have no wrapper: the models whose calls count all the same."""

    batch_dims: dict[str, int] = field(default_factory=dict)
    """By class."""
    steps: int = 0
    """Bare calls include evaluation, so a job's limit on calls waits for this many steps."""


@dataclass(frozen=True)
class Overrun:
    """The limits that end a run which passes both, such as one that waits for a low loss."""

    calls: int
    steps: int


@dataclass(frozen=True)
class Recipe:
    """How to record a run."""

    folder: str
    """Where the reference leaves its weights and batch statistics for the runs that follow it."""
    controls: Controls = field(default_factory=Controls)
    reference: Reference | None = None
    """None in the reference itself."""
    bare: BareModels = field(default_factory=BareModels)
    calls: int | None = None
    """Stops after this many recorded calls."""
    steps: int | None = None
    """In a job that goes by step, stops after this many."""
    overrun: Overrun | None = None
    traced_call: int | None = None
    traced_step: int | None = None
    skewed_clock: bool = False
    """Whatever the script makes of the time differs from that in any other run."""
    one_hash_seed: bool = False
    """All ranks order their sets alike, which real ones do not."""


@dataclass(frozen=True)
class Mismatch:
    """Two tensors on different devices met."""

    stack: tuple[Line, ...]
    """Innermost first."""
    origin: Line
    """Where the stray one was put on its device."""


@dataclass
class Inspection:
    """What an instrumented run saw. It goes on after each device mismatch."""

    observations: Observations = field(default_factory=Observations)
    ran: dict[str, dict[Position, bool]] = field(default_factory=dict)
    """For each file, whether each expression was evaluated."""
    reached: set[Spot] = field(default_factory=set)
    unreached: set[Spot] = field(default_factory=set)
    mismatches: set[Mismatch] = field(default_factory=set)
    bypasses: set[Line] = field(default_factory=set)
    """The lines by which training reached a wrapped model's layer past its wrapper."""


@dataclass(frozen=True)
class Rank:
    number: int
    folder: str
    """The folder of the process that started the ranks."""


@dataclass(frozen=True)
class Job(_Message):
    """One run of the script, as the child process is asked for it."""

    script: str
    args: list[str] = field(default_factory=list)
    gpus: int = 2
    gpu_kind: GpuKind = "auto"
    role: Role = "run"
    steps: int | None = None
    model: str | None = None
    inputs: list[str] = field(default_factory=list)
    as_module: bool = False
    """`script` is a module's name, as after `python -m`."""
    patched: dict[str, bytes] = field(default_factory=dict)
    """Bytes to use in place of a file's own, by real path."""
    recipe: Recipe | None = None
    unwrapped: bool = False
    """`nn.DataParallel(model)` gives the model itself."""
    inspected: str = ""
    """The project's folder, if the trial is to make an `Inspection` of it."""
    seconds: float = math.inf
    """Ends the run sooner than `--timeout` would."""
    title: str = ""
    """What the progress line calls this run."""
    workspace: str = ""
    """The folder that all runs of one `verify` share. With it, the script's writes go aside."""
    protection: Protection = "overlay"
    project: str = ""
    """The folder that holds the script's own files."""
    hash_seed: str = field(default_factory=users_hash_seed)
    """The one that the user has set, which real ranks would share."""
    separate_files: bool = False
    """Each rank has a scratch tree of its own, which shows what it alone writes."""
    files: dict[str, str] = field(default_factory=dict)
    """For `read-files`, where each file now is, by its name."""
    by_step: bool = False
    """Any model counts, wrapped or not, and `steps` is a limit on backward passes."""
    torchrun: bool = False
    """The script runs once for each GPU, as the ranks of one process group."""
    rank: Rank | None = None
    """Set in each rank's own job."""
    has_restarted: bool = False
    """The rank's process has run another Python before, and is set up already."""

    @property
    def limit(self) -> int | None:
        return (self.recipe and self.recipe.steps) or self.steps


@dataclass
class Report(_Message):
    status: Status
    error: str = ""
    location: str = ""
    traceback: str = ""
    gpu_kind: GpuKind | None = None
    stopped: bool = False
    """The run reached the job's limit before the script's end."""
    usage: Usage = field(default_factory=Usage)
    warnings: list[str] = field(default_factory=list)
    imported: list[str] = field(default_factory=list)
    state_keys: dict[str, list[str]] = field(default_factory=dict)
    without_gradient: list[str] | None = None
    """None if there was no backward pass."""
    recording: Recording = field(default_factory=Recording)
    inspection: Inspection = field(default_factory=Inspection)
    ranks: list[Report] = field(default_factory=list)
    """Each rank's own, if all of them passed."""
    logs: list[RankLog] = field(default_factory=list)
    """For a job that goes by step, one for each process."""
    starts_ranks: bool = False
    """The script starts its own, as with `mp.spawn`."""
    results: Results = field(default_factory=Results)

    @property
    def recordings(self) -> list[Recording]:
        """One recording for each process that trained."""
        return [report.recording for report in self.ranks or [self]]


def rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}"


def is_within(path: Path, project: Path) -> bool:
    """Return whether a path is in the project, and not in a package installed there."""
    return path.is_relative_to(project) and _INSTALLED.isdisjoint(path.relative_to(project).parts)


def describe_gpus(count: int, kind: GpuKind) -> str:
    gpus = "GPU" if count == 1 else "GPUs"
    if kind == "real":
        return f"{count} real {gpus}"
    backing = "one real GPU" if kind == "virtual-gpu" else "the CPU"
    return f"{count} virtual {gpus}, backed by {backing}"


def without_wrappers(key: str) -> str:
    """Return a `state_dict` key as it would be with no DataParallel anywhere."""
    *owners, name = key.split(".")
    return ".".join([*(owner for owner in owners if owner != "module"), name])
