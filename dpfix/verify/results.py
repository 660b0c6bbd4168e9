"""What a run gives its user: the lines that it prints, and the files that it leaves."""

from __future__ import annotations

from dataclasses import dataclass, field

from dpfix.verify.records import Contents

STREAMS = {1: "stdout", 2: "stderr"}
MILESTONES = EPOCH_END, EVALUATION, SAVE = "the last batch of an epoch", "an evaluation", "a save"
RANDOM_STATE, LONG_BYTES, CUT_OFF = "a random state", "bytes with digest ", "cut off, with digest "
"""What stands for such a value of a file. The digest after `CUT_OFF` is the whole file's."""


@dataclass(frozen=True)
class TextLine:
    text: str
    is_setup: bool = False
    """It came before the first call of a model, so it is no result of one."""
    location: str = ""
    step: int = 0
    """How many steps had been taken, if that is known."""


@dataclass
class WrittenFile:
    lines: list[TextLine] = field(default_factory=list)
    """The content of a text, or of a log in some other form."""
    values: Contents = field(default_factory=dict)
    """The content of a checkpoint, an array or an image."""
    digest: str = ""
    """The hash of a file that could be read as neither."""
    time: int = 0


@dataclass
class Results:
    printed: list[list[TextLine]] = field(default_factory=list)
    """By rank."""
    left: dict[str, str] = field(default_factory=dict)
    """The real path of each file that the run wrote, by the name that the user knows."""
    removed: set[str] = field(default_factory=set)
    left_by_rank: list[set[str]] = field(default_factory=list)
    """What each rank wrote, if the ranks had separate files."""
    files: dict[str, WrittenFile] = field(default_factory=dict)
    """The content of the files that are left. Only a recorded run's are read."""
    writers: dict[str, str] = field(default_factory=dict)
    """The line that last wrote to each, where Python did."""
    setup: dict[str, bytes] = field(default_factory=dict)
    """How a written file started at the first call of a model."""
    reached: set[str] = field(default_factory=set)
    """Which of `MILESTONES` the run got to."""


def transcript_name(part: str, rank: int) -> str:
    """Return the name of the file for a rank's "stdout", "stderr" or "marks"."""
    return f"{part}-{rank}"
