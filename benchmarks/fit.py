"""A full fine-tune of GPT-2 in the Trainer, under fit and without: python -m benchmarks.fit"""

import contextlib
import os
import sys
from collections.abc import Iterator

from benchmarks.gpt2_in_trainer import OURS, PLAIN, THEIRS, in_a_new_process
from benchmarks.measure import MiB, print_table

WEIGHTS = 124_439_808 * 4
WAYS = [(PLAIN, ""), (THEIRS, ""), (OURS, "512MiB"), (OURS, "16GiB")]


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """The child processes too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)


if __name__ == "__main__":
    with printing_to_stderr():
        runs = [in_a_new_process(way, budget, 5, 256, budget == "512MiB") for way, budget in WAYS]
    rows = [
        [
            f"{way} {budget}".strip(),
            *(
                f"{mib:.0f}" if mib else ""
                for mib in (max(run.peaks[1:]), run.peaks[0], run.private_peak, run.private_peak_saving)
            ),
            f"{run.step_seconds:.1f}",
            f"{run.step_seconds / runs[0].step_seconds:.2f}×",
            f"{run.moved_bytes / WEIGHTS:.1f}×" if budget else "",
            "yes" if (run.losses, run.digest) == (runs[0].losses, runs[0].digest) else "no",
        ]
        for (way, budget), run in zip(WAYS, runs, strict=True)
    ]
    header = [
        "Way",
        "Growth MiB",
        "In the first step",
        "Private",
        "Private, saving",
        "Seconds",
        "Time",
        "Moved",
        "Bit-equal",
    ]
    print_table(f"GPT-2, whose weights take {WEIGHTS / MiB:.0f} MiB, on batches of 4 × 256", header, rows)
