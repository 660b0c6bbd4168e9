"""What dpfix and its child process tell each other. Both travel as JSON files."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

GpuKind = Literal["auto", "real", "virtual-gpu", "virtual-cpu"]
Role = Literal["run", "trial", "record-split", "record-whole"]
"""A `trial` only runs the code. The `record` roles keep its numbers, on N GPUs or on one device."""
Status = Literal["passed", "failed", "untested"]


@dataclass(frozen=True)
class Job:
    script: str
    args: list[str] = field(default_factory=list)
    gpus: int = 2
    gpu_kind: GpuKind = "auto"
    role: Role = "run"
    steps: int | None = None
    model: str | None = None
    inputs: list[str] = field(default_factory=list)
    patched: dict[str, str] = field(default_factory=dict)
    """Bytes to use in place of a file's own, decoded as Latin-1, by real path."""
    report_path: str = ""

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> Job:
        return cls(**json.loads(path.read_text()))


@dataclass(frozen=True)
class Sample:
    """Enough of a tensor to compare it with another."""

    shape: list[int]
    values: list[float]
    mean_size: float
    """The mean absolute value, which covers the elements that `values` leaves out."""


@dataclass
class CallRecord:
    model: str
    outputs: dict[str, Sample]
    half_precision: bool
    depends_on_split: str
    """Why the numbers may rightly change when the batch is split, or ""."""
    gradients: dict[str, Sample | None] | None = None
    """Each parameter's gradient after the backward pass that followed, if one did."""


@dataclass
class Report:
    status: Status
    error: str = ""
    location: str = ""
    traceback: str = ""
    gpu_kind: GpuKind | None = None
    completed_calls: int = 0
    unsplit_calls: int = 0
    """Those with a batch of one, which only the first GPU sees."""
    imported: list[str] = field(default_factory=list)
    state_keys: dict[str, list[str]] = field(default_factory=dict)
    without_gradient: list[str] | None = None
    """None if there was no backward pass."""
    records: list[CallRecord] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> Report:
        fields = json.loads(path.read_text())
        for record in fields["records"]:
            record["outputs"] = _samples(record["outputs"])
            record["gradients"] = record["gradients"] and _samples(record["gradients"])
        return cls(**{**fields, "records": [CallRecord(**record) for record in fields["records"]]})


def _samples(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: fields and Sample(**fields) for name, fields in stored.items()}


def describe_gpus(count: int, kind: GpuKind) -> str:
    gpus = "GPU" if count == 1 else "GPUs"
    if kind == "real":
        return f"{count} real {gpus}"
    backing = "one real GPU" if kind == "virtual-gpu" else "the CPU"
    return f"{count} virtual {gpus}, backed by {backing}"


def without_wrappers(key: str) -> str:
    """A `state_dict` key as it would be with no DataParallel anywhere."""
    *owners, name = key.split(".")
    return ".".join([*(owner for owner in owners if owner != "module"), name])
