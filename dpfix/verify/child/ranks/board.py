"""The folder through which the ranks tell the process that started them how they are."""

from __future__ import annotations

import os
import pickle
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpfix.verify.rank_logs import RankLog

PULSE_SECONDS = 0.25


@dataclass(frozen=True)
class Pulse:
    process: int
    ranks: int
    waits: str = ""
    """Where the rank waits for the others, as in "at train.py:7, in barrier"."""
    stuck: bool = False
    """It has done so for too long, or for a rank that is gone."""
    ended: bool = False


class Board:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def post(self, rank: int, message: Pulse | RankLog) -> None:
        name = f"{type(message).__name__}-{rank}"
        with suppress(FileNotFoundError):  # The run is over, and its folder gone.
            (self.folder / f"new-{name}").write_bytes(pickle.dumps(message, protocol=4))
            os.replace(self.folder / f"new-{name}", self.folder / name)

    def pulses(self) -> list[Pulse]:
        """Empty until every rank has one."""
        first = self._read("Pulse", 1)
        return self._read("Pulse", first[0].ranks) if first else []

    def logs(self) -> list[RankLog]:
        """Each rank's latest. One that has not ended is given a moment to post it."""
        if not all(pulse.ended for pulse in self.pulses()):
            time.sleep(2 * PULSE_SECONDS)
        return self._read("RankLog", len(self.pulses()))

    def hang(self) -> str:
        """Says where each rank is, if none can go on."""
        pulses = self.pulses()
        if not any(p.stuck for p in pulses) or not all(p.stuck or p.ended for p in pulses):
            return ""
        places = (
            f"rank {rank} waits {pulse.waits}" if pulse.stuck else f"rank {rank} has ended"
            for rank, pulse in enumerate(pulses)
        )
        return f"the ranks hang: {'; '.join(places)}"

    def _read(self, kind: str, ranks: int) -> list[Any]:
        try:
            return [pickle.loads((self.folder / f"{kind}-{r}").read_bytes()) for r in range(ranks)]
        except FileNotFoundError:
            return []
