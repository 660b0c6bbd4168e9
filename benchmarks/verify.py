"""Measures the CPU time of `verify` and `verify --repair`, against one `dpfix run` of each script.

python benchmarks/verify.py [FOLDER...]
"""

import argparse
import resource
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

CORPUS = Path(__file__).parent.parent / "corpus"


def cpu_seconds(script: Path, *command: str) -> float:
    """Of dpfix and all its children, on a fresh copy of the script."""
    with TemporaryDirectory() as folder:
        shutil.copy(script, folder)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(
            [sys.executable, "-m", "dpfix", *command, "--gpu-kind=virtual-cpu", script.name],
            cwd=folder,
            capture_output=True,
            check=False,
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[CORPUS / "fix-unsafe"])
    folders = parser.parse_args().folders

    card = CORPUS / "fix" / "card.py"
    rounds = [(cpu_seconds(card, "run"), cpu_seconds(card, "verify")) for _ in range(5)]
    run, verify = map(statistics.median, zip(*rounds, strict=True))
    print(f"{card.name}: run {run:.2f} s, verify {verify:.2f} s, ratio {verify / run:.2f}")

    ratios = []
    for script in (script for folder in folders for script in sorted(folder.glob("*.py"))):
        run, repair = cpu_seconds(script, "run"), cpu_seconds(script, "verify", "--repair")
        ratios.append(repair / run)
        print(f"{script.name}: run {run:.2f} s, --repair {repair:.2f} s", flush=True)
    print(
        f"--repair over run, in {len(ratios)} scripts: "
        f"median {statistics.median(ratios):.2f}, highest {max(ratios):.2f}"
    )


if __name__ == "__main__":
    main()
